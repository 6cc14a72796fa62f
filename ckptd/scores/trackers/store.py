"""What ckptd needs to know of a tracker's local store, whichever tracker wrote it."""

import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckptd.formats import limits
from ckptd.formats.defects import Defect, OverLimit
from ckptd.formats.scalar_log import ScalarLog


class TrackerRun(NamedTuple):
    """One start of a trainer, as its tracker has it. W&B makes one for each start of a resumed ID."""

    path: str  # as `scores` names it
    id: str
    name: str
    began: float
    closed: float = math.inf
    folders: tuple[str, ...] = ()  # into which its settings say that it saves
    defect: str | None = None  # why those cannot be read


class Store(ABC):
    """The runs in one store. All the folders of a sweep share this object, so that it is listed once."""

    tracker: str

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self.refusal: str | None = None
        self.runs: list[TrackerRun] = []  # the earliest first
        self.by_id: dict[str, list[TrackerRun]] = {}
        self.by_folder: dict[str, list[TrackerRun]] = {}
        self.starts_without_a_folder: tuple[float, ...] = ()
        self._listed_at = -math.inf

    @abstractmethod
    def _list(self) -> Iterable[TrackerRun]:
        """Yield the runs that have not been deleted. Raises OSError and `Defect`."""

    @abstractmethod
    def open(self, run: TrackerRun) -> ScalarLog:
        """Return a reader of the run's scores."""

    @abstractmethod
    def _last_row_time(self, run: TrackerRun) -> float:
        """Raises OSError and `Defect`."""

    def refresh(self, since: float) -> None:
        """List the runs, unless that has been done since this time."""
        with self._lock:
            if since < self._listed_at <= time.time():
                return
            self._listed_at, self.refusal = time.time(), None
            try:
                self._index(self._list())
            except OSError as error:
                self.refusal = f"the {self.tracker} store {self.path} cannot be read: {error.strerror}"
            except Defect as defect:
                self.refusal = f"the {self.tracker} store {self.path} {defect}"

    def last_sign_of(self, run: TrackerRun) -> float:
        """Return the last time at which the run is known to have been alive."""
        if run.closed < math.inf:
            return run.closed
        with suppress(OSError, Defect):
            return max(run.began, self._last_row_time(run))
        return run.began

    def _index(self, found: Iterable[TrackerRun]) -> None:
        runs = sorted(found, key=lambda run: (run.began, run.path))
        if runs == self.runs:
            return
        by_id, by_folder = defaultdict(list), defaultdict(list)
        for run in runs:
            by_id[run.id].append(run)
            for folder in run.folders:
                by_folder[folder].append(run)
        self.runs, self.by_id, self.by_folder = runs, dict(by_id), dict(by_folder)
        self.starts_without_a_folder = tuple(run.began for run in runs if not run.folders)


def folders_in(path: Path | str) -> list[str]:
    """Return the names of the subfolders. Raises OSError and OverLimit."""
    with os.scandir(path) as entries:
        names = [entry.name for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
    check_count(len(names))
    return names


def check_count(runs: int) -> None:
    if runs > limits.TRACKER_RUNS:
        raise OverLimit(f"has more than {limits.TRACKER_RUNS} runs")
