"""Keeps track of the trackers' stores around one folder of saves."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ckptd.scores.logs import FoundLogs
from ckptd.scores.trackers.paths import TrackerPath, parse_tracker_path, stores_above

if TYPE_CHECKING:
    from ckptd.scores.trackers.ties import Ties

TRACKERS = ("W&B", "MLflow")


class TrackerSearch:
    """Finds the folder's logs in each tracker. `in_a_hurry` opens no store."""

    def __init__(self, folder: Path, in_a_hurry: bool) -> None:
        self._folder, self._in_a_hurry = folder, in_a_hurry
        self._ties: Ties | None = None
        self._is_skipped = False

    def look_at(self, named: TrackerPath | None, since: float) -> None:
        """Look only at what `scores` names, or at nothing."""
        self._look([named] if named else [], True, since)

    def look_around(self, witnessed: Sequence[str], since: float) -> None:
        """Look at the stores in and above the folder, and at what `exec` has seen its trainers use."""
        paths = (os.path.normpath(self._folder / path) for path in witnessed)
        seen = (path for path in map(parse_tracker_path, paths) if path and os.path.exists(path.store))
        self._look([*stores_above(self._folder), *seen], False, since)

    def logs_of(self, tracker: str) -> FoundLogs:
        if self._is_skipped:
            return FoundLogs(refusal="this command does not read W&B or MLflow")
        return self._ties.logs_of(tracker) if self._ties else FoundLogs()

    def advice(self, times: Sequence[float]) -> str | None:
        """Say which `scores` setting would give scores to the saves of these sorted times."""
        if not (self._ties and times):
            return None
        from ckptd.scores.trackers.advice import advise

        return advise(self._folder, self._ties, times)

    def _look(self, paths: list[TrackerPath], is_named: bool, since: float) -> None:
        self._is_skipped = bool(paths) and self._in_a_hurry
        if not paths or self._in_a_hurry:
            self._ties = None
            return
        from ckptd.scores.trackers.ties import find_ties  # `resume` must start quickly

        self._ties = find_ties(self._folder, paths, is_named, since)
