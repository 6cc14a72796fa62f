"""Records that the folder in which a trainer goes on continues the ones from which it was resumed."""

from contextlib import suppress
from pathlib import Path

from ckptd.catalog.run import Run
from ckptd.errors import CkptdError
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.launch import Launch
from ckptd.resume.query import Query
from ckptd.resume.results import HeldCheckpoint
from ckptd.resume.select_series import select_groups
from ckptd.resume.target import Target


class NextLaunch:
    """Is made just before a trainer starts, and waits for the new folder that it may save into."""

    def __init__(self, target: Target, query: Query, point: HeldCheckpoint | None) -> None:
        self._target, self._query, self._point = target, query, point
        self._listed = {run.path: run.listing.candidates for run in target.runs}
        self.folders: list[Path] = [point.run] if point else []  # of the run's launches, the oldest first
        with suppress(CkptdError):
            for group in select_groups(target, query.series, query.prober):
                if not point or any(ref.run == point.run for ref in group):
                    self.folders = [ref.run for ref in reversed(group)]
        # A path with saves of its own is the run, whatever appears below it.
        self.is_awaited = bool(self.folders) and target.path not in self.folders

    def look(self, has_ended: bool) -> None:
        """Record the launches if the trainer's first save lies in a new folder."""
        runs = self._target.catalog.runs
        earlier = [runs[folder] for folder in self.folders if folder in runs]
        if any(self._has_saved_again(run) for run in earlier):
            self.is_awaited = False
        new = (run for run in self._target.runs if self.is_awaited and run.path not in self._listed)
        if found := next((run for run in new if self._goes_on(run, has_ended)), None):
            self.is_awaited = False
            self.folders.append(found.path)
            with suppress(OSError):
                _record([*earlier, found])

    def _has_saved_again(self, run: Run) -> bool:
        before = {member.mtime_ns for save in self._listed.get(run.path, ()) for member in save.members}
        return any(
            member.mtime_ns not in before for save in run.listing.candidates for member in save.members
        )

    def _goes_on(self, run: Run, has_ended: bool) -> bool:
        """Whether it has begun a save like the resume point. One that is behind that is somebody else's."""
        if len(run.path.parts) != len(self.folders[-1].parts):
            return False
        point, every = self._point, self._query.prober.probe(run).checkpoints.values()
        # Where the state folder belongs shows only in a whole folder.
        saves = [
            s for s in every if not s.is_final and (s.may_be_usable or has_ended or not s.candidate.is_folder)
        ]
        if not point:
            return bool(saves)
        saves = [save for save in saves if save.candidate.name.series == point.series]
        is_behind = any(save.step is not None and save.step < (point.step or 0) for save in saves)
        return not is_behind and any(
            save.resumable >= point.resumable if save.may_be_usable else _has_the_suffix_of(point, save)
            for save in saves
        )


def _has_the_suffix_of(point: HeldCheckpoint, save: Checkpoint) -> bool:
    return save.candidate.is_folder or save.full_path.suffix == point.path.suffix


def _record(oldest_first: list[Run]) -> None:
    group, number = oldest_first[0].snapshot().launch.group, -1
    for run in oldest_first:
        launch = run.snapshot().launch
        if launch.group != group or launch.number <= number:
            launch = Launch(run.path, group, number + 1)
            run.try_flush(create=True)
            run.state.write_launch(launch.stored)
        number = launch.number
