"""Checks a save whose files lie on several nodes, without bringing their tensors together.

Each node reads every byte of its own files, and makes an *outline* of each: what it has found, and the file
without the values of its tensors. Sparse files made from the outlines parse just as the real ones do.
"""

import os
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ckptd.formats import limits
from ckptd.formats.dcp import read_lone_shard
from ckptd.formats.defects import Defect, Malformed, OverLimit, Truncated
from ckptd.formats.detect import read_contents
from ckptd.formats.tensors import Contents, Tensor, parts_of
from ckptd.formats.values import tensors_under
from ckptd.formats.window import opened, read_at
from ckptd.layouts.describe import Described
from ckptd.layouts.inventory import attributes_of_file
from ckptd.model.files import Member, path_in
from ckptd.model.findings import Finding
from ckptd.model.records import READER_VERSION, VerifyResult
from ckptd.model.structs import replace
from ckptd.names.kinds import is_tensor_file, is_text_record
from ckptd.verify.examine import crc_findings, digest_findings, list_nonfinite, tensors_to_scan
from ckptd.verify.executor import in_threads
from ckptd.verify.signature import sample_hashes, signature_from
from ckptd.verify.sweep import Progress, Sweep, SweepFailed, sweep
from ckptd.verify.weight_statistics import NamedTensor

MOST_BYTES = 256 << 20  # of one file, beside its tensors
# A tensor up to this size may be a counter or a score, and keeps its values.
_SMALL_TENSOR_BYTES = 256
# Of a file with no tensors that ckptd can read, each end keeps this much.
_END_BYTES = 64 << 10

_Range = tuple[int, int]


class NonfiniteRange(NamedTuple):
    """A tensor with NaN or Inf, by where it lies in its file. Its name may be known only to another node."""

    start: int
    span: int
    nan: int
    inf: int


class Outline(Struct, frozen=True):
    """One file as its node has found it."""

    member: Member
    mode: int
    digest: str
    samples: dict[int, bytes]  # for the save's signature
    ranges: tuple[_Range, ...]
    content: bytes  # that of the ranges, compressed
    has_crcs: bool
    nonfinite: tuple[NonfiniteRange, ...]
    findings: tuple[Finding, ...]


def outline_of(run: Path, member: Member, even_if_torn: bool, progress: Progress) -> Outline | None:
    """Read a file, or return None at once if it may still be growing. Raises a `Defect` or OSError."""
    path, contents, findings = path_in(run, member.name), None, list[Finding]()
    is_shard = member.name.endswith(".distcp")
    try:
        if not _is_read_whole(member.name):
            contents = read_lone_shard(path) if is_shard else read_contents(path)
    except Defect as defect:
        # Elsewhere, a file that does not parse may be of the trainer's own kind. Its layout decides that.
        if is_shard or (is_tensor_file(member.name) and isinstance(defect, Truncated | Malformed)):
            if not even_if_torn:
                return None
            findings += [defect.finding(member.name)] if is_shard else []
    if os.stat(path).st_size != member.size:
        return None
    records = contents.records if contents else []
    tensors = list(tensors_under(contents.tree, [limits.PATHS])) if contents else []
    try:
        swept = sweep({path: member.size}, records, tensors, in_threads, progress)
    except SweepFailed as failure:
        raise failure.cause from None
    ranges = tuple(_kept_ranges(member, contents, tensors))
    if sum(end - start for start, end in ranges) > MOST_BYTES:
        raise OverLimit(f"has more than {MOST_BYTES >> 20} MiB that are no tensors")
    with opened(path) as fd:
        content = zlib.compress(b"".join(read_at(fd, start, end - start) for start, end in ranges), 1)
    return Outline(
        member=member._replace(inode=0),
        mode=attributes_of_file(path, path.parent).mode,
        digest=swept.digests[path],
        samples=sample_hashes(path, member.size),
        ranges=ranges,
        content=content,
        has_crcs=any(record.crc is not None for record in records),
        nonfinite=tuple(sorted({NonfiniteRange(*_place(t), *n) for t, n in swept.nonfinite.items()})),
        findings=(*findings, *(replace(f, file=member.name) for f in crc_findings(swept.bad_records, path))),
    )


def _is_read_whole(name: str) -> bool:
    return is_text_record(name) or name.endswith(".metadata")


def _place(tensor: Tensor) -> _Range:
    return tensor.record.offset + tensor.start, tensor.span


def _kept_ranges(member: Member, contents: Contents | None, tensors: Sequence[Tensor]) -> Iterator[_Range]:
    is_opaque = not contents or (contents.has_opaque_weights and not tensors)
    if is_opaque and member.size > 2 * _END_BYTES and not _is_read_whole(member.name):
        yield from ((0, _END_BYTES), (member.size - _END_BYTES, member.size))
        return
    small = {tensor.record for tensor in tensors if tensor.record.size <= _SMALL_TENSOR_BYTES}
    large = {tensor.record for tensor in tensors} - small
    at = 0
    for start, size in sorted((record.offset, record.deflated_size or record.size) for record in large):
        if start > at:
            yield at, start
        at = max(at, start + size)
    yield at, member.size


def write_sparse(outline: Outline, path: Path) -> None:
    """Write the file with holes where its tensors were. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    content, at = memoryview(zlib.decompress(outline.content)), 0
    with path.open("xb") as file:
        file.truncate(outline.member.size)
        for start, end in outline.ranges:
            file.seek(start)
            at += file.write(content[at : at + end - start])
    os.utime(path, ns=(outline.member.mtime_ns, outline.member.mtime_ns))


def examine_outlines(described: Described, outlines: Mapping[str, Outline]) -> VerifyResult:
    """Return the reading of a save of sparse files, as `examine` would of the real ones.

    It lacks the figures of the weights, since those need their values.
    """
    parsed, description = described.parsed, described.description
    findings = [*(finding for outline in outlines.values() for finding in outline.findings), *parsed.findings]
    signature = signature_from(parsed.candidate, {name: o.samples for name, o in outlines.items()})
    reading = VerifyResult(
        description, tuple(findings), (parsed.first_check,), signature=signature, version=READER_VERSION
    )
    if any(finding.state for finding in findings) or not description.has_weights:
        return reading
    digests = {name: outline.digest for name, outline in outlines.items()}
    recorded = {parsed.in_run(file): digest for file, digest in parsed.digests.items()}
    tensors, swept = list(tensors_to_scan(described)), Sweep()
    found = {parsed.candidate.run / name: outline.nonfinite for name, outline in outlines.items()}
    for tensor in tensors if any(found.values()) else ():
        swept.nonfinite |= _counts_in(tensor, found)
    has_crcs = any(outline.has_crcs for outline in outlines.values())
    checks = {"crc": has_crcs, "digest": recorded, "finite": tensors}
    return replace(
        reading,
        findings=(*findings, *digest_findings(digests, recorded, "written", findings)),
        checks=(parsed.first_check, *(name for name, has_run in checks.items() if has_run)),
        nonfinite=list_nonfinite(tensors, swept),
        digests=digests,
        verified_at=time.time(),
    )


def _counts_in(
    named: NamedTensor, found: Mapping[Path, Sequence[NonfiniteRange]]
) -> dict[Tensor, tuple[int, int]]:
    """Return the NaN and Inf of its parts. A layout may have cut padding out of the tensor that was read."""
    inside: dict[tuple[Path, NonfiniteRange], list[Tensor]] = defaultdict(list)
    for part in parts_of(named.tensor):
        start, span = _place(part)
        around = (r for r in found.get(part.record.path, ()) if r.start <= start <= r.start + r.span - span)
        with suppress(ValueError):
            inside[part.record.path, min(around, key=lambda other: other.span)].append(part)
    return {
        parts[0]: (read.nan, read.inf)
        for (_, read), parts in inside.items()
        if (read.nan + read.inf) * parts[0].dtype.size > read.span - sum(part.span for part in parts)
    }
