"""Which copies a run should have: exports, guarded saves and archived weights."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ckptd.daemon.crew import Job, lane_for
from ckptd.daemon.ward import Ward
from ckptd.export.publishing import finished_export
from ckptd.history.selection import anchors_of, best, newest_good, resume_order
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.files import Naming
from ckptd.model.findings import State
from ckptd.model.tasks import Receipt
from ckptd.store.guard import guard_folder
from ckptd.store.state import entries_of

_RETRY_S = 600.0


@dataclass
class Wishes:
    """Each job with the bytes that it will add to the run's filesystem."""

    jobs: list[tuple[Job, int]] = field(default_factory=list)
    # Folders of ours, each with the key of the save whose holds cover it.
    unwanted: dict[Path, str | None] = field(default_factory=dict)
    exports: dict[Path, str | None] = field(default_factory=dict)


def wishes_of(ward: Ward, root: Path) -> Wishes:
    wishes = Wishes()
    if ward.role == "owner" and not ward.run.memory.records.error:
        _guard(ward, wishes)
        _export(ward, wishes)
        wishes.jobs += [(job, 0) for job in _archive(ward, root)]
        wanted = {job.id for job, _ in wishes.jobs}
        for attempt in ward.failed.keys() - wanted:
            del ward.failed[attempt], ward.obstacles[attempt]

        wishes.jobs = [
            pair for pair in wishes.jobs if time.time() > ward.failed.get(pair[0].id, 0) + _RETRY_S
        ]
    return wishes


def _export(ward: Ward, wishes: Wishes) -> None:
    run, mode = ward.run, ward.policy.export
    present = {run.state.exports / name for name in entries_of(run.state.exports)}
    unwanted: dict[Path, str | None] = dict.fromkeys(present)
    for series in ward.series:
        newest = newest_good(series)
        has_backlog = any(each.state is State.UNVERIFIED for each in series.checkpoints)
        chosen = {each.key for each in (newest, best(series, run.view.metrics)) if each and mode != "none"}
        for checkpoint in series.checkpoints:
            description, key = checkpoint.description, checkpoint.key
            is_wanted = key in chosen or (mode == "all" and checkpoint.usable and bool(ward.reasons[key]))
            is_wanted = is_wanted and not description.safetensors and description.export_bytes is not None
            if checkpoint.location is Location.QUARANTINE or not (is_wanted or present):
                continue
            folder = run.export_folder(key)
            if folder in present:
                wishes.exports[folder] = unwanted[folder] = key
            if is_wanted or checkpoint.holds or (mode == "all" and checkpoint.usable):
                unwanted.pop(folder, None)
            # While older saves wait to be verified, the best so far is seldom the best.
            is_premature = has_backlog and mode != "all" and checkpoint is not newest
            if is_wanted and not is_premature and not (folder in present and finished_export(folder)):
                save = run.candidates[key]
                arguments = save, run.state.path, folder
                job = Job("export", save, lane_for(save.size), arguments, (2, -checkpoint.written))
                wishes.jobs.append((job, description.export_bytes or 0))
                wishes.exports.pop(folder, None)
    wishes.unwanted |= unwanted


def _worth_guarding(series: Series) -> list[Checkpoint]:
    own = [each for each in resume_order(series) if each.usable and each.location is not Location.GUARD]
    line = [each for each in own if each.resumable] or own
    firm = next((each for each in line if each.settled), None)
    return [each for each in own if each is line[0] or each is firm or each.has_fixed_name]


def _guard(ward: Ward, wishes: Wishes) -> None:
    run = ward.run
    done = {copy.folder: copy for copy in run.memory.records.copies}
    relied_on = {each.key for series in ward.series for each in anchors_of(series)} if done else set()
    wanted: dict[Path, Checkpoint] = {}
    for series in ward.series if ward.policy.guard else ():
        own = {
            guard_folder(run.state, c.key, known): c
            for c in _worth_guarding(series)
            if (known := run.identity(c.key))
        }
        wanted |= own
        for folder, copy in done.items():
            if copy.record.name.series != series.name or folder in own or copy.candidate.key in relied_on:
                continue
            # A copy goes only once its successor is there: for a fixed name, a later copy of that name.
            is_of_a_name = copy.record.name.naming is Naming.FIXED and copy.record.key in run.candidates
            successors = [
                path for path, each in own.items() if not is_of_a_name or each.key == copy.record.key
            ]
            if successors and all(path in done for path in successors):
                wishes.unwanted[folder] = copy.candidate.key
    if not ward.policy.guard:
        wishes.unwanted |= {
            f: copy.candidate.key for f, copy in done.items() if copy.candidate.key not in relied_on
        }
    for name in entries_of(run.state.guard):
        folder = run.state.guard / name
        if folder not in done and folder not in wanted and "record.json" not in entries_of(folder):
            wishes.unwanted[folder] = None
    for folder, checkpoint in wanted.items():
        if folder not in done:
            save = run.candidates[checkpoint.key]
            size = save.size if checkpoint.has_fixed_name else 0  # the others are linked
            arguments = save, run.state.path, run.memory.manifests[save.key].baseline
            job = Job("guard", save, lane_for(size), arguments, (-1,), is_urgent=True)
            wishes.jobs.append((job, size))


def _archive(ward: Ward, root: Path) -> Iterator[Job]:
    run, to = ward.run, ward.policy.archive.to
    for surplus in ward.unarchived:
        checkpoint, identity = surplus.checkpoint, run.identity(surplus.checkpoint.key)
        if to and identity and checkpoint.usable:
            receipt = Receipt(str(run.path / checkpoint.path), identity, checkpoint.step, checkpoint.metrics)
            arguments = run.request(checkpoint.key), to / root.name / run.path.relative_to(root), receipt
            yield Job("archive", run.candidates[checkpoint.key], "long", arguments, (1, checkpoint.written))
