"""`ckptd verify`: every byte of a tree, a checkpoint or a lone file."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ckptd.catalog.index import correct_index_if_bad
from ckptd.catalog.run import Run
from ckptd.commands.one_checkpoint import stands_alone
from ckptd.discover.members import list_candidate, lone_candidate
from ckptd.engine.reader import Reader
from ckptd.formats.defects import io_finding
from ckptd.history.evidence import Evidence
from ckptd.history.series import holds_no_model, judge_series
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.files import DEFAULT_SERIES, CheckpointName, Naming, path_in
from ckptd.model.findings import FindingCode, State
from ckptd.model.records import Manifest, VerifyRequest, WriteOrder
from ckptd.model.structs import replace
from ckptd.model.tasks import Verify
from ckptd.names.kinds import is_named_temporary, is_temporary, is_tensor_file
from ckptd.names.parser import model_of
from ckptd.planner.reads import request_for, verify_task
from ckptd.resume.open_files import writer_of
from ckptd.resume.target import Target
from ckptd.store.state import entries_of
from ckptd.verify.digest import digest_of_file

_RAW_DATA = (".bin", ".pkl", ".tar")


def verify(target: Target, reader: Reader) -> Iterator[Checkpoint]:
    """Read all that the target stands for, and yield each checkpoint with its verdict."""
    if target.key and (target.path.is_dir() or target.path.parent == target.runs[0].path):
        yield from _verify_run(target.runs[0], reader, target.key)
    elif stands_alone(target):
        yield verify_alone(lone_request(target), reader)
    else:
        for folder in sorted(target.catalog.listings):
            if run := target.catalog.runs.get(folder):
                yield from _verify_run(run, reader, None)
            yield from _verify_loose_files(folder, run, reader)
        target.check_listable()


def lone_request(target: Target, only_weights: bool = False) -> VerifyRequest:
    """Return how to read the path by itself. If it is part of a checkpoint, that one's digests apply."""
    path = target.path
    candidate = lone_candidate(path)
    expected, is_one_file = {}, len(candidate.entries) == 1 and not candidate.is_folder
    if target.key:
        run = target.runs[0]
        whole = request_for(run.snapshot().candidates[target.key])
        expected = {
            os.path.relpath(run.path / file, path.parent): digest for file, digest in whole.expected.items()
        }
        candidate = replace(candidate, declared=whole.candidate.declared if run.path == path.parent else None)
    return VerifyRequest(
        candidate, True, expected, despite_missing=is_one_file, loose=True, only_weights=only_weights
    )


def verify_alone(request: VerifyRequest, reader: Reader) -> Checkpoint:
    candidate = request.candidate
    reading = reader.perform(Verify(candidate=candidate, request=request)).reading
    assert reading
    if request.despite_missing and reading.verified_at and not candidate.entries[0].endswith(".json"):
        # A file that is named alone may be an optimizer's, or one shard of many.
        findings = tuple(finding for finding in reading.findings if finding.code != FindingCode.MISSING)
        reading = replace(
            reading, findings=findings, description=replace(reading.description, has_weights=True)
        )
    since = min(candidate.changed, time.time())
    manifest = Manifest(
        candidate.key, candidate.name.series, candidate.members, since, WriteOrder(0), reading
    )
    series = Series(candidate.name.series, judge_series([Evidence(candidate, manifest)], time.time()))
    if holds_no_model(series):
        return replace(series.checkpoints[0], state=State.UNVERIFIED, findings=())
    return _as_it_is_now(series.checkpoints[0])


def _verify_run(run: Run, reader: Reader, only: str | None) -> Iterator[Checkpoint]:
    wanted = [save for key, save in run.snapshot().candidates.items() if only in (None, key)]
    for checkpoint in (save for save in wanted if not save.share):
        reader.read(run, verify_task(checkpoint))
    correct_index_if_bad(run, wanted)
    snapshot = reader.probe(run)
    # Whether an Inf is new shows only beside the checkpoints before it.
    if only is None or (
        only in snapshot.checkpoints and snapshot.checkpoints[only].state is State.UNVERIFIED
    ):
        snapshot = reader.verify(run)
    run.try_flush()
    for series in snapshot.series:
        for save in (save for save in series.available if only in (None, save.key)):
            yield _verify_share(save, reader) if save.share else _as_it_is_now(save)
    if only in snapshot.candidates.keys() - snapshot.checkpoints.keys():
        yield verify_alone(VerifyRequest(snapshot.candidates[only].candidate, loose=True), reader)


def _verify_share(save: Checkpoint, reader: Reader) -> Checkpoint:
    """Return the verdict on its whole save, provided that this node's files are as they were then."""
    from ckptd.verify.examine import digest_findings  # not at start-up, since it loads NumPy

    assert save.share
    findings = []
    with reader.progress_bar(save.path, save.size) as progress:
        for name, digest in save.share.digests.items():
            try:
                found = digest_of_file(path_in(save.candidate.run, name), progress)
                findings += digest_findings({name: found}, {name: digest}, "verified", ())
            except OSError as error:
                findings.append(io_finding(name, error))
    remark = replace(save.findings[0], state=None)
    state = (findings[0].state if findings else None) or save.as_whole.state
    return replace(save, state=state, findings=(remark, *findings, *save.as_whole.findings))


def _verify_loose_files(folder: Path, run: Run | None, reader: Reader) -> Iterator[Checkpoint]:
    """Verify final bundles and other weights that belong to no series."""
    taken = {entry for candidate in run.listing.candidates for entry in candidate.entries} if run else set()
    groups: dict[str, list[str]] = defaultdict(list)
    try:
        names = entries_of(folder)
    except OSError:
        return
    for name in names:
        is_weights = is_tensor_file(name.removesuffix(".index.json")) and not name.endswith(
            (".distcp", ".metadata")
        )
        is_own_file = os.path.isfile(folder / name) and not (run and os.path.islink(folder / name))
        if (
            is_weights
            and is_own_file
            and name not in taken
            and not (is_temporary(name) or is_named_temporary(name))
        ):
            groups[model_of(name)].append(name)
    for key, group in groups.items():
        candidate = list_candidate(folder, key, CheckpointName(DEFAULT_SERIES, Naming.FIXED), tuple(group))
        checkpoint = verify_alone(VerifyRequest(candidate), reader)
        is_raw = key.endswith(_RAW_DATA) and FindingCode.UNKNOWN_FORMAT in checkpoint.verdict_codes
        if checkpoint.state is not State.UNVERIFIED and not is_raw:
            yield checkpoint


def _as_it_is_now(checkpoint: Checkpoint) -> Checkpoint:
    """Return it as `incomplete`, and not as `writing`, unless a process can be seen writing it."""
    if checkpoint.state not in (State.WRITING, State.INCOMPLETE):
        return checkpoint
    return replace(checkpoint, state=State.WRITING if writer_of(checkpoint.candidate) else State.INCOMPLETE)
