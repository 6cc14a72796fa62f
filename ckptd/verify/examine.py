"""Reads one candidate and reports what it finds. `ckptd.history` compares that with other checkpoints."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ckptd.discover.members import relist
from ckptd.formats.defects import Defect, io_finding
from ckptd.formats.roles import join
from ckptd.formats.tensors import Record, parts_of
from ckptd.formats.window import open_to_read
from ckptd.layouts.describe import Described, describe
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.weights import ASSEMBLED
from ckptd.model.findings import ABSENT, Finding, FindingCode, State
from ckptd.model.health import WeightStatistics
from ckptd.model.records import READER_VERSION, Nonfinite, VerifyRequest, VerifyResult, unreadable
from ckptd.model.structs import replace
from ckptd.verify.executor import Executor, in_threads
from ckptd.verify.nonfinite import is_certain, packed_names
from ckptd.verify.page_cache import drop_from_cache
from ckptd.verify.signature import signature_of
from ckptd.verify.sweep import Progress, Sweep, SweepFailed, sweep
from ckptd.verify.training import training_of
from ckptd.verify.weight_statistics import NamedTensor, peaks_of, take_sample

_MOST_LISTED = 500


def examine(
    request: VerifyRequest,
    executor: Executor = in_threads,
    progress: Progress = lambda _: None,
    described: Described | None = None,
) -> VerifyResult:
    """Read a checkpoint and return the result. It counts as corrupt only if two reads agree.

    `described` spares parsing it, if the caller has just done so.
    """
    reading = _examine_once(request, executor, progress, described)
    if any(finding.state is State.CORRUPT for finding in reading.findings):
        # The network or the page cache may have caused one bad read.
        drop_from_cache(request.candidate, {finding.file for finding in reading.findings})
        again = _examine_once(request, executor, lambda _: progress(0))
        agree = again.findings == reading.findings and again.digests == reading.digests
        if not agree and any(finding.state is State.CORRUPT for finding in again.findings):
            return unreadable(again.description, FindingCode.IO_ERROR, "gave different bytes on two reads")
        reading = again
    if not request.loose:
        with suppress(OSError):  # then the reading has a finding that says so, or the listing has changed
            reading = replace(reading, signature=signature_of(request.candidate))
    if relist(request.candidate).members != request.candidate.members:
        return unreadable(reading.description, FindingCode.CHANGED, "changed while it was being read")
    return replace(reading, version=READER_VERSION)


def _examine_once(
    request: VerifyRequest, executor: Executor, progress: Progress, described: Described | None = None
) -> VerifyResult:
    described = described or describe(request.candidate, request.loose)
    parsed, description = described.parsed, described.description
    reading = VerifyResult(description, tuple(parsed.findings), (parsed.first_check,))
    damage = {finding.code for finding in parsed.findings if finding.state}
    if request.despite_missing:
        damage -= ABSENT
    if damage:
        return reading
    tensors = list(tensors_to_scan(described))
    try:
        # A failure here is no verdict. The full reading meets the same fault, and reports it.
        sample = None if request.loose else take_sample(tensors)
        training = training_of(described, sample)
    except (Defect, OSError):
        sample = training = None
    reading = replace(reading, figures=WeightStatistics(sample), training=training)
    if not request.every_byte or not (description.has_weights or request.loose):
        return reading
    if relist(request.candidate).members != request.candidate.members:
        return reading  # its structure may not fit the listed sizes, and the caller reports the change

    run = request.candidate.run
    sizes = {run / member.name: member.size for member in parsed.files.values()}
    records = [record for contents in parsed.contents.values() for record in contents.records]
    to_scan = [tensor for tensor in tensors if not (tensor.is_moment and request.only_weights)]
    whole = set(sizes)
    if request.only_weights:
        parts = (
            part
            for weight_set in described.weights
            for tensor in weight_set.tensors.values()
            for part in parts_of(tensor)
        )
        records = list(dict.fromkeys(part.record for part in parts))
        # Where there is no CRC, only the digest of the whole file can show damage to its weights.
        whole = {record.path for record in records if record.crc is None}
    try:
        swept = sweep(
            sizes,
            records,
            [part for tensor in to_scan for part in parts_of(tensor.tensor)],
            executor,
            progress,
            whole,
        )
    except SweepFailed as failure:
        file = str(failure.path.relative_to(run))
        finding = (
            io_finding(file, failure.cause)
            if isinstance(failure.cause, OSError)
            else failure.cause.finding(file)
        )
        return replace(reading, findings=(*reading.findings, finding))

    digests = {str(path.relative_to(run)): digest for path, digest in swept.digests.items()}
    findings = [*reading.findings, *crc_findings(swept.bad_records, run)]
    recorded_digests = {parsed.in_run(file): digest for file, digest in parsed.digests.items()}
    for since, expected in (("written", recorded_digests), ("verified", request.expected)):
        findings += digest_findings(digests, expected, since, findings)
    if not request.only_weights:
        findings += _sha256_findings(parsed, request.expected, progress)
    checks = [parsed.first_check]
    if any(record.crc is not None for record in records):
        checks.append("crc")
    if request.expected or recorded_digests or parsed.sha256:
        checks.append("digest")
    if to_scan:
        checks.append("finite")
    nonfinite = list_nonfinite(to_scan, swept)
    figures = WeightStatistics(sample, peaks_of(to_scan, swept.peaks))
    return VerifyResult(
        description,
        tuple(findings),
        tuple(checks),
        nonfinite,
        digests,
        time.time(),
        figures=figures,
        training=training,
    )


def digest_findings(
    digests: Mapping[str, str], expected: Mapping[str, str], since: str, known: Sequence[Finding]
) -> list[Finding]:
    """Return a finding for each file that has another digest than expected, and no finding yet."""
    return [
        Finding(FindingCode.DIGEST, file, f"its bytes have changed since it was {since}", State.CORRUPT)
        for file, digest in expected.items()
        if digests.get(file, digest) != digest and all(finding.file != file for finding in known)
    ]


def _sha256_findings(
    parsed: ParsedCheckpoint, known: Mapping[str, str], progress: Progress
) -> Iterator[Finding]:
    """Yield a finding for each file whose SHA-256 is not the one that the trainer recorded.

    SHA-256 cannot be computed in parallel blocks, so it takes a pass of its own. Files in `known` are
    skipped, since ckptd's own digest checks them from then on.
    """
    for file, wanted in parsed.sha256.items():
        name = parsed.in_run(file)
        if file not in parsed.files or name in known:
            continue
        import hashlib  # here, since it loads OpenSSL and few trainers need it

        hasher = hashlib.sha256()
        try:
            with open(parsed.path(file), "rb", opener=open_to_read) as stream:
                while chunk := stream.read(1 << 20):
                    hasher.update(chunk)
                    progress(0)
        except OSError as error:
            yield io_finding(name, error)
        else:
            if hasher.hexdigest() != wanted.lower():
                yield Finding(
                    FindingCode.DIGEST,
                    name,
                    "its SHA-256 is not the one that the trainer recorded",
                    State.CORRUPT,
                )


def tensors_to_scan(described: Described) -> Iterator[NamedTensor]:
    """Yield the tensors that are to be scanned for NaN and Inf."""
    parsed = described.parsed
    # What was assembled is made of the optimizer's master weights, which are scanned with its moments.
    for weights in (weight_set for weight_set in described.weights if weight_set.key != ASSEMBLED):
        packed = packed_names(weights.tensors)
        # Not the file's own name, which holds the step: names must match from one save to the next.
        prefix = "" if not parsed.candidate.is_folder and weights.key in weights.file else weights.key
        for name, tensor in weights.tensors.items():
            if name not in packed:
                yield NamedTensor(join(prefix, name), parsed.in_run(weights.file), tensor, False)
    for file, roles in parsed.roles.items():
        for name, tensor in roles.moments.items():
            yield NamedTensor(name, parsed.in_run(file), tensor, True)


def list_nonfinite(to_scan: list[NamedTensor], swept: Sweep) -> tuple[Nonfinite, ...]:
    """List the tensors with NaN or Inf, the certain ones first. A long list ends with a total."""
    if not swept.nonfinite:
        return ()
    found = []
    for name, file, tensor, is_moment in to_scan:
        counts = [swept.nonfinite[part] for part in parts_of(tensor) if part in swept.nonfinite]
        if not counts:
            continue
        nan, inf = sum(nan for nan, _ in counts), sum(inf for _, inf in counts)
        certain = True if is_moment else is_certain(name, tensor, nan)
        if certain is not None:
            found.append(Nonfinite(name, file, nan, inf, certain))
    found.sort(key=lambda nonfinite: not nonfinite.certain)
    if rest := found[_MOST_LISTED:]:
        nan, inf = sum(nonfinite.nan for nonfinite in rest), sum(nonfinite.inf for nonfinite in rest)
        found[_MOST_LISTED:] = [
            Nonfinite(f"{len(rest)} more tensors", rest[0].file, nan, inf, rest[0].certain)
        ]
    return tuple(found)


def crc_findings(bad: list[Record], run: Path) -> Iterator[Finding]:
    by_file: dict[Path, list[Record]] = {}
    for record in bad:
        by_file.setdefault(record.path, []).append(record)
    for path, records in by_file.items():
        file = str(path.relative_to(run))
        if all(record.crc == 0 for record in records):
            message = "has storages without a CRC: placeholders from skip_data, or data patched in later"
            yield Finding(FindingCode.PLACEHOLDER, file, message, State.UNREADABLE)
        else:
            others = f" and {len(records) - 1} more" if len(records) > 1 else ""
            yield Finding(
                FindingCode.CRC, file, f"the CRC fails for {records[0].name}{others}", State.CORRUPT
            )
