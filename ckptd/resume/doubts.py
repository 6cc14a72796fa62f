"""The cases in which a command refuses to choose a checkpoint, because something cannot be read."""

import shlex
from collections.abc import Iterable, Sequence

from ckptd.errors import Damaged, TryAgain
from ckptd.history.selection import by_mtime_if_it_disagrees
from ckptd.history.wording import describe_findings, next_step
from ckptd.layouts.layout import launch_by_name
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.findings import FindingCode
from ckptd.names.kinds import is_folder_of_saves
from ckptd.resume.select_series import SeriesView
from ckptd.resume.target import Target


class RecordsLost(Damaged):
    """The answer depends on a record that cannot be read. Good checkpoints may well exist."""


class Cleared(Damaged):
    """The run's saves are gone, and nothing says whether that was meant."""


def check_state_readable(views: Sequence[SeriesView]) -> None:
    """Raise TryAgain if a state folder cannot be read, since it may hold rejections and rollbacks."""
    for snapshot, _ in views:
        if snapshot.state_error:
            raise TryAgain(
                f"the rejections and the order of the saves in {snapshot.path} are unknown, because "
                f"{snapshot.state_error}; upgrade this ckptd, run it as the user who trains, "
                "or name the save itself"
            )


def check_annotations_readable(rivals: Iterable[Checkpoint]) -> None:
    """Raise RecordsLost if one of them is out of the running only because its annotation is damaged."""
    for rival in rivals:
        if rival.verdict_codes == {FindingCode.NOTE_DAMAGED}:
            path = rival.full_path
            raise RecordsLost(f"{path}: {describe_findings(rival)}; {next_step(rival, path)}")


def check_order_known(view: SeriesView, order: Sequence[Checkpoint], chosen: Checkpoint) -> None:
    """Raise RecordsLost if a damaged manifest may have recorded a rollback away from `chosen`."""
    by_mtime = [c for c in by_mtime_if_it_disagrees(view.series) if c.may_be_usable and c in order]
    if chosen in by_mtime[1:] and (chosen.manifest.order_lost or by_mtime[0].manifest.order_lost):
        raise RecordsLost(
            f"the recorded order of the saves in {view.snapshot.path} is damaged: {chosen.path} has the "
            f"highest step, but {by_mtime[0].path} is newer by its mtime; `ckptd reject` the stale one"
        )


def check_nothing_hidden(target: Target, chosen: Checkpoint) -> None:
    """Raise TryAgain if a folder in which training may have gone on from `chosen` cannot be listed."""
    run = chosen.candidate.run
    for folder in target.unlistable():
        own = target.catalog.runs[run].snapshot().launch
        is_later = any(launch_by_name(place).comes_after(own) for place in (folder, folder / run.name))
        # Where launches have any names, so may the next one.
        is_later |= own != launch_by_name(run) and not folder.is_relative_to(run)
        if is_later or (folder.parent == run and is_folder_of_saves(folder.name)):
            target.check_listable(folder)


def check_not_cleared(views: Sequence[SeriesView], chosen: Checkpoint) -> None:
    """Raise Cleared if all that is left to resume from is a copy of a save that someone has removed."""
    if chosen.is_withdrawn:
        snapshot = next(view.snapshot for view in views if view.snapshot.path == chosen.candidate.run)
        run, state = (shlex.quote(str(path)) for path in (snapshot.path, snapshot.state_folder))
        raise Cleared(
            f"{chosen.names[0]} was removed from {snapshot.path}, by a person or by the trainer, and only "
            f"its guard copy is left to resume from: {chosen.full_path}\n"
            f"To go on from it, run `ckptd repair {run}`. To forget the old run, remove {state}"
        )


def check_no_copy_is_lost(target: Target) -> None:
    """Raise RecordsLost if the state folder holds a save that cannot be offered, for want of its record."""
    for run in target.runs:
        for record in run.snapshot().damaged_records:
            raise RecordsLost(
                f"{record.parent} holds a save, but its {record.name} is damaged; move the save back "
                "into the run under a name with its step, or remove the folder"
            )
