"""`ckptd verify`: every byte of a tree, a checkpoint or a lone file."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ckptd.client.finding import Target
from ckptd.client.reader import Reader, record
from ckptd.client.writers import writer_of
from ckptd.history.evidence import Evidence
from ckptd.history.series import holds_no_model, judge_series
from ckptd.layouts.members import list_candidate
from ckptd.layouts.names import DEFAULT_SERIES, is_temporary, is_tensor_file, parse_name
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.files import Candidate, CheckpointName, Naming
from ckptd.model.findings import FindingCode, State
from ckptd.model.records import Manifest, VerifyRequest, WriteOrder
from ckptd.store.state import entries_of
from ckptd.survey.run import Run

_PART_OF_A_MODEL = re.compile(r"(.+?)(?:-\d+-of-\d+)?(\.safetensors|\.bin)(?:\.index\.json)?")
_RAW_DATA = (".bin", ".pkl", ".tar")


@dataclass(frozen=True)
class Checked:
    candidate: Candidate
    checkpoint: Checkpoint

    @property
    def path(self) -> Path:
        return self.candidate.run / self.checkpoint.path


def check(found: Target, reader: Reader) -> Iterator[Checked]:
    if found.key and (found.path.is_dir() or found.path.parent == found.runs[0].path):
        yield from _check_run(found.runs[0], reader, found.key)
    elif not found.path.is_dir() or (not found.runs and is_one_model(found.path)):
        yield check_alone(found, reader)
    else:
        for folder in sorted(found.tree.listings):
            run = found.tree.runs.get(folder)
            yield from _check_run(run, reader, None) if run else ()
            yield from _check_loose_files(folder, run, reader)
        found.check_listable()


def is_one_model(folder: Path) -> bool:
    """A folder under no name that marks a save, whose files belong together all the same."""
    signs = ("config.json", "adapter_config.json", ".metadata", "trainer_state.json")
    names = entries_of(folder)
    return any(name in signs or name.endswith((".distcp", "_states.pt", ".index.json")) for name in names)


def check_alone(found: Target, reader: Reader, only_weights: bool = False) -> Checked:
    """The path by itself. If it is part of a save, the digests known for that save still apply."""
    path = found.path
    parsed = parse_name(path.name, path.is_dir())
    name = (
        replace(parsed.name, naming=Naming.FIXED) if parsed else CheckpointName(DEFAULT_SERIES, Naming.FIXED)
    )
    save = list_candidate(path.parent, path.name, name, _with_its_shards(path))
    expected, is_one_file = {}, len(save.entries) == 1 and not save.is_folder
    if found.key:
        run = found.runs[0]
        known = run.request(found.key).expected
        expected = {
            os.path.relpath(run.path / member, path.parent): digest for member, digest in known.items()
        }
        save = replace(save, declared=run.candidates[found.key].declared if run.path == path.parent else None)
    return _judged(
        VerifyRequest(
            save, True, expected, despite_missing=is_one_file, loose=True, only_weights=only_weights
        ),
        reader,
    )


def _with_its_shards(path: Path) -> tuple[str, ...]:
    if not path.name.endswith(".index.json"):
        return (path.name,)
    return tuple(name for name in entries_of(path.parent) if _model_of(name) == _model_of(path.name))


def _model_of(name: str) -> str:
    match = _PART_OF_A_MODEL.fullmatch(name)
    return match[1] + match[2] if match else name


def _judged(request: VerifyRequest, reader: Reader) -> Checked:
    save, reading = request.candidate, reader.examine(request)
    if request.despite_missing and reading.verified_at and not save.entries[0].endswith(".json"):
        # A file that is named alone may be an optimizer's, or one shard of many.
        findings = tuple(each for each in reading.findings if each.code != FindingCode.MISSING)
        reading = replace(
            reading, findings=findings, description=replace(reading.description, has_weights=True)
        )
    manifest = Manifest(
        save.key, save.name.series, save.members, min(save.changed, time.time()), WriteOrder(0), reading
    )
    judged = judge_series([Evidence(save, manifest)], time.time())
    checkpoint = judged[0]
    if holds_no_model(Series("", judged)):
        checkpoint = replace(checkpoint, state=State.UNVERIFIED, findings=())
    return _as_it_is_now(save, checkpoint)


def _check_run(run: Run, reader: Reader, only: str | None) -> Iterator[Checked]:
    keys = [key for key in run.candidates if only in (None, key)]
    for key in keys:
        reader.read(run, key)
    reader.probe(run)
    # Whether an Inf is new shows only beside the saves before it.
    if only in run.checkpoints and run.checkpoints[only].state is State.UNVERIFIED:
        reader.complete(run)
    checkpoints = run.checkpoints
    record(run)
    for key, checkpoint in checkpoints.items():
        if key in run.candidates and only in (None, key):
            yield _as_it_is_now(run.candidates[key], checkpoint)
    if only and only not in checkpoints:
        yield _judged(VerifyRequest(run.candidates[only], loose=True), reader)


def _check_loose_files(folder: Path, run: Run | None, reader: Reader) -> Iterator[Checked]:
    """Final bundles and other weights that belong to no series."""
    taken = {entry for save in run.listing.candidates for entry in save.entries} if run else set()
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
        if is_weights and is_own_file and name not in taken and not is_temporary(name):
            groups[_model_of(name)].append(name)
    for key, group in groups.items():
        save = list_candidate(folder, key, CheckpointName(DEFAULT_SERIES, Naming.FIXED), tuple(group))
        checked = _judged(VerifyRequest(save), reader)
        is_raw = key.endswith(_RAW_DATA) and any(
            each.code == FindingCode.UNKNOWN_FORMAT for each in checked.checkpoint.findings
        )
        if checked.checkpoint.state is not State.UNVERIFIED and not is_raw:
            yield checked


def _as_it_is_now(save: Candidate, checkpoint: Checkpoint) -> Checked:
    """The question is whether it is whole now, so only a writer that can be seen excuses it."""
    if checkpoint.state in (State.WRITING, State.INCOMPLETE):
        checkpoint = replace(checkpoint, state=State.WRITING if writer_of(save) else State.INCOMPLETE)
    return Checked(save, checkpoint)
