"""What ckptd derives from a run's saves: exports, guarded copies and archived weights."""

import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ckptd.daemon.crew import Job, Outcome
from ckptd.daemon.events import note
from ckptd.daemon.ward import Ward
from ckptd.history.choice import best, by_recency, newest_good, resume_point
from ckptd.model import Checkpoint, Naming, Problem, Reading, Series, State
from ckptd.retention.rules import is_firm
from ckptd.store import journal
from ckptd.store.archive import Receipt
from ckptd.store.deletion import discard, pause_file
from ckptd.store.exports import finished_export
from ckptd.store.guard import guard_folder
from ckptd.store.holds import Refused, marked
from ckptd.store.locks import one_mover
from ckptd.store.state import entries_of

_RETRY_S = 600.0
_FIXES = {
    "export": "the save itself is unharmed; try `ckptd export` on it, or set `export: none`",
    "guard": "the save itself is unharmed; make room for a copy of it",
    "archive": "the save stays until this works; check archive.to, or try `ckptd export` on it",
}


@dataclass
class Wishes:
    """Each job with the bytes that it will add to the run's filesystem."""

    jobs: list[tuple[Job, int]] = field(default_factory=list)
    # Folders of ours, each with the key of the save whose holds cover it.
    unwanted: dict[Path, str | None] = field(default_factory=dict)
    exports: dict[Path, str | None] = field(default_factory=dict)


def wishes_of(ward: Ward, root: Path) -> Wishes:
    wishes = Wishes()
    if ward.role == "owner" and not ward.run.memory.intent.error:
        _guard(ward, wishes)
        _export(ward, wishes)
        wishes.jobs += [(job, 0) for job in _archive(ward, root)]
        wanted = {job.id for job, _ in wishes.jobs}
        ward.failed = {job: when for job, when in ward.failed.items() if job in wanted}
        for attempt in [
            attempt for attempt in ward.obstacles if isinstance(attempt, tuple) and attempt not in wanted
        ]:
            del ward.obstacles[attempt]
        wishes.jobs = [
            pair for pair in wishes.jobs if time.time() > ward.failed.get(pair[0].id, 0) + _RETRY_S
        ]
    return wishes


def _export(ward: Ward, wishes: Wishes) -> None:
    run, mode = ward.run, ward.policy.export
    present = {run.state.exports / name for name in entries_of(run.state.exports)}
    unwanted: dict[Path, str | None] = dict.fromkeys(present)
    for series in ward.series:
        newest, has_backlog = (
            newest_good(series),
            any(c.state is State.UNVERIFIED for c in series.checkpoints),
        )
        chosen = {each.key for each in (newest, best(series, run.view.metrics)) if each and mode != "none"}
        for checkpoint in series.checkpoints:
            description, key = checkpoint.description, checkpoint.key
            is_wanted = key in chosen or (mode == "all" and checkpoint.usable and bool(ward.reasons[key]))
            is_wanted = is_wanted and not description.safetensors and description.export_bytes is not None
            if checkpoint.quarantined or not (is_wanted or present):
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
                job = Job(
                    "export",
                    save,
                    "long",
                    "make_export",
                    (save, run.state.path, folder),
                    (2, -checkpoint.written),
                )
                wishes.jobs.append((job, description.export_bytes or 0))
                wishes.exports.pop(folder, None)
    wishes.unwanted |= unwanted


def _worth_guarding(series: Series) -> list[Checkpoint]:
    own = [each for each in by_recency(series) if each.usable and not each.guarded]
    line = [each for each in own if each.resumable] or own
    firm = next(filter(is_firm, line), None)
    return [each for each in own if each is line[0] or each is firm or each.naming is Naming.FIXED]


def _guard(ward: Ward, wishes: Wishes) -> None:
    run = ward.run
    done = {copy.folder: copy for copy in run.memory.intent.copies}
    wanted: dict[Path, Checkpoint] = {}
    for series in ward.series if ward.policy.guard else ():
        own = {
            guard_folder(run.state, c.key, known): c
            for c in _worth_guarding(series)
            if (known := run.identity(c.key))
        }
        wanted |= own
        relied_on = {each.key for each in (resume_point(series), newest_good(series)) if each}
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
        relied_on = {
            each.key for series in ward.series for each in (resume_point(series), newest_good(series)) if each
        }
        wishes.unwanted |= {
            f: copy.candidate.key for f, copy in done.items() if copy.candidate.key not in relied_on
        }
    for name in entries_of(run.state.guard):
        folder = run.state.guard / name
        if folder not in done and folder not in wanted and "record.json" not in entries_of(folder):
            wishes.unwanted[folder] = None
    for folder, checkpoint in wanted.items():
        if folder not in done:
            save, is_copied = run.candidates[checkpoint.key], checkpoint.naming is Naming.FIXED
            arguments = save, run.state.path, run.memory.manifests[save.key].baseline
            job = Job("guard", save, "long" if is_copied else "quick", "make_guard", arguments, (-1,))
            wishes.jobs.append((job, save.size if is_copied else 0))


def _archive(ward: Ward, root: Path) -> Iterator[Job]:
    run, to = ward.run, ward.policy.archive.to
    for surplus in ward.unarchived:
        checkpoint, identity = surplus.checkpoint, run.identity(surplus.checkpoint.key)
        if to and identity and checkpoint.usable:
            receipt = Receipt(str(run.path / checkpoint.path), identity, checkpoint.step, checkpoint.metrics)
            arguments = run.request(checkpoint.key), to / root.name / run.path.relative_to(root), receipt
            yield Job(
                "archive",
                run.candidates[checkpoint.key],
                "long",
                "make_archive",
                arguments,
                (1, checkpoint.written),
            )


def take_copy(ward: Ward, outcome: Outcome) -> None:
    job, run = outcome.job, ward.run
    checkpoint = ward.checkpoints.get(job.save.key)
    path = run.path / (checkpoint.path if checkpoint else job.save.entries[0])
    ward.reconsider()
    if outcome.status == "failed":
        ward.failed[job.id] = time.time()
        fix = _FIXES[job.kind].replace("` on it", f" {shlex.quote(str(path))} -o DIR`")
        ward.obstacles[job.id] = Problem(f"{job.kind}-failed", str(path), outcome.value, fix)
    elif isinstance(outcome.value, Reading):
        run.absorb(job.save, outcome.value)
    else:
        note(
            {"export": "exported", "guard": "guarded", "archive": "archived"}[job.kind],
            path,
            f"to {outcome.value}",
        )
        if job.kind == "archive":
            ward.archived.add(job.arguments[-1].identity)
            with suppress(OSError):
                journal.append(
                    run.state, journal.Entry(time.time(), "archived", job.save.entries, str(outcome.value))
                )


def discard_folders(ward: Ward, folders: dict[Path, str | None]) -> bool:
    """Whether any went."""
    run, any_went = ward.run, False
    for folder, key in folders.items() if folders and not pause_file(run.path) else ():
        with suppress(OSError, Refused), one_mover(run.state), marked(run.state, key or folder.name):
            discard(run.state, folder)
            any_went = True
            if folder.parent == run.state.guard and key:
                run.memory.forget(key)
    if any_went:
        ward.reconsider()
    return any_went
