"""`ckptd retire`: exports a run's newest and best weights, checks the exports, and deletes its saves."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ckptd.catalog.index import correct_index
from ckptd.commands.export import cannot_export
from ckptd.commands.preview import Preview, preview
from ckptd.commands.retire_export import FullExport
from ckptd.commands.retire_plan import RetirePlan, check_idle, links_beside, plan_retirement
from ckptd.config.settings import Settings
from ckptd.discover.members import list_candidate
from ckptd.engine.reader import Reader
from ckptd.errors import CkptdError, NoCheckpoints, TryAgain, UsageError
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.files import ReadOptions
from ckptd.model.records import RetiredSave, Retirement
from ckptd.model.structs import replace
from ckptd.resume.target import has_state, locate
from ckptd.rights import rights_if_both_are_one_users
from ckptd.store import journal
from ckptd.store.archive import check_mounted
from ckptd.store.deletion import delete_checkpoint, discard_unless_held, recover, remove_deleted
from ckptd.store.holds import Refused
from ckptd.store.retirement import write_retirement
from ckptd.store.usage import bytes_under


class Outcome(Struct):
    """One run's plan and, if it was carried out, what came of it."""

    plan: RetirePlan
    export_bytes: int = 0
    freed_bytes: int = 0
    weights: dict[Checkpoint, Path] = {}
    is_recorded: bool = False  # from then on the run counts as retired, and saves may be gone


class Request(NamedTuple):
    """What the command line asks for."""

    output: Path
    idle: float
    wants_best: bool
    is_meant: bool  # if not, nothing is written


def retire(settings: Settings, request: Request, reader: Reader) -> Iterator[Outcome]:
    """Yield the outcome for each run under the watched paths."""
    typed = [entry.path for entry in settings.watch]
    above = os.path.commonpath([path.parent for path in typed])
    for path in typed:
        _check_output(request.output / path.relative_to(above), typed)
    for run in (run for path in typed if request.is_meant for run in locate(path, ReadOptions()).runs):
        with suppress(OSError):  # an earlier attempt may have died in a deletion
            recover(run.state)
            remove_deleted(run.state)
    found = preview(settings, reader, quick=False)
    if errors := [listing.error for listing in found.volume.catalog.listings.values() if listing.error]:
        raise TryAgain(f"{errors[0].filename} cannot be listed: {errors[0].strerror}")
    runs = sorted(
        path
        for path, run in found.plan.runs.items()
        if (run.snapshot.has_own_checkpoints and run.snapshot.has_saves) or run.snapshot.retirement
    )
    if not runs:
        raise NoCheckpoints(f"{', '.join(map(str, typed))}: there are no saves to retire")
    for path in runs:
        yield _retire_one(found, path, request.output / path.relative_to(above), request, reader)


def _check_output(folder: Path, typed: Sequence[Path]) -> None:
    """Refuse a folder in which the exports would pass for saves of a run."""
    inside = next((path for path in typed if folder.is_relative_to(path)), None)
    around = locate(
        next(path for path in (folder, *folder.parents) if path.exists()), ReadOptions(), deep=False
    )
    if inside or around.key or has_state(folder):
        raise UsageError(f"the weights would go to {folder}, which is in a run or a save; choose another -o")


def _retire_one(found: Preview, path: Path, folder: Path, request: Request, reader: Reader) -> Outcome:
    catalog = found.volume.catalog
    run = catalog.runs[path]
    outcome = Outcome(RetirePlan(run, folder))
    if run.snapshot().retirement and not run.snapshot().has_saves:
        return outcome
    try:
        check_idle(run, request.idle)
        links = links_beside([path])
        plan = outcome.plan = plan_retirement(run, found.plan.runs[path], folder, links, request.wants_best)
        exports = [FullExport(save) for save in plan.exports]
        outcome.export_bytes = sum(export.bytes for export in exports)
        outcome.freed_bytes = _bytes_of(plan.deletions, plan.caches)
        if request.is_meant:
            before = {candidate.key: candidate.members for candidate in run.listing.candidates}
            _export(outcome, exports, reader)
            catalog.scan([path])
            check_idle(run, request.idle)
            if any(before.get(candidate.key) != candidate.members for candidate in run.listing.candidates):
                raise TryAgain("it has saved again meanwhile")
            _delete(outcome)
            catalog.scan([path])
            correct_index(run)
    except CkptdError as error:
        outcome.plan.refusal = error
    except OSError as error:
        outcome.plan.refusal = TryAgain(f"{error.filename or path}: {error.strerror}")
    return outcome


def _bytes_of(saves: Sequence[Checkpoint], caches: Sequence[Path]) -> int:
    return bytes_under(
        [*(save.candidate.run / entry for save in saves for entry in save.candidate.entries), *caches]
    )


def _export(outcome: Outcome, exports: Sequence[FullExport], reader: Reader) -> None:
    plan, state = outcome.plan, outcome.plan.run.state
    plan.run.try_flush(create=True)
    check_mounted(plan.folder, state)
    # No hold is taken, since that of a killed process would spare the save from the next attempt.
    for export in exports:
        try:
            with rights_if_both_are_one_users(plan.run.path, plan.folder):
                outcome.weights[export.checkpoint] = export.write(plan.folder, reader)
        except OSError as error:
            raise cannot_export(plan.folder, error) from None


def _delete(outcome: Outcome) -> None:
    """Record the retirement, and then delete. The exports stand in for the last good save in each check."""
    plan, run, state = outcome.plan, outcome.plan.run, outcome.plan.run.state
    anchors = [
        replace(
            save,
            candidate=list_candidate(file.parent.parent, str(file), save.candidate.name, (file.parent.name,)),
        )
        for save, file in outcome.weights.items()
    ]
    write_retirement(state, _record(outcome))
    outcome.is_recorded = True
    for save, file in outcome.weights.items():
        journal.record(state, "exported", save.names, str(file), save.step)
    correct_index(run, leaving={checkpoint.key for checkpoint in plan.deletions})
    for folder in plan.caches:
        with suppress(Refused, FileNotFoundError):
            discard_unless_held(state, folder, None)
    for save in list(plan.deletions):
        try:
            delete_checkpoint(state, save, anchors, f"the run was retired to {plan.folder}")
            run.forget(save)
        except Refused as refusal:
            if os.path.lexists(save.full_path):
                plan.deletions.remove(save)
                plan.spared[save] = str(refusal)
                outcome.freed_bytes -= _bytes_of([save], [])


def _record(outcome: Outcome) -> Retirement:
    """Return the record, with what an earlier attempt has exported of saves that are gone by now."""
    plan, earlier = outcome.plan, outcome.plan.run.snapshot().retirement
    exports = {retired.weights: retired for retired in earlier.exports} if earlier else {}
    for save, file in outcome.weights.items():
        why = tuple(plan.exports[save])
        exports[str(file)] = RetiredSave(save.path, why, str(file), save.step, save.written, save.metrics)
    return Retirement(time.time(), tuple(exports.values()), plan.metric)
