"""What the readers of all logs share: they collect scalars within the limits, and follow a growing file."""

import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from ckptd.formats import limits
from ckptd.formats.curves import Curve, LoggedLaunch
from ckptd.formats.defects import Defect, OverLimit
from ckptd.formats.window import open_to_read

LATEST_TIME = 1e11
_SAMPLE_BYTES = 256

IsWanted = Callable[[str], bool]


class ScalarLog(ABC):
    """The scalars of one log whose tags are wanted. Each `update` reads only what has been added."""

    def __init__(self, is_wanted: IsWanted) -> None:
        self._is_wanted = is_wanted
        self._most_scalars = limits.LOG_SCALARS
        self._start_afresh()

    @abstractmethod
    def update(self, most_scalars: int = limits.LOG_SCALARS) -> bool:
        """Return True if the log has changed. Raises OSError and `Defect`."""

    def _start_afresh(self) -> None:
        self.launches = [LoggedLaunch()]
        self.scalars = 0
        self._wanted: dict[str, bool] = {}

    def _add(self, tag: str, step: int, value: float, time: float) -> bool:
        """Add a row to the last launch. Return False if its time makes no sense. Raises OverLimit."""
        if not 0 <= time < LATEST_TIME:
            return False
        launch = self.launches[-1]
        if time > launch.ended:
            launch.ended = time
        if time < launch.began:
            launch.began = time
        if (is_wanted := self._wanted.get(tag)) is None:
            if len(self._wanted) == limits.LOG_TAGS:
                raise OverLimit(f"has more than {limits.LOG_TAGS} tags")
            is_wanted = self._wanted[tag] = self._is_wanted(tag)
        if not is_wanted or step >> 63:  # no save has a negative step
            return True
        if (curve := launch.curves.get(tag)) is None:
            curve = launch.curves[tag] = Curve(time)
            if launch.damaged_at is not None:
                curve.gaps.add(0)
        curve.add(step, value, time)
        self.scalars += 1
        if self.scalars > self._most_scalars:
            raise OverLimit(f"takes the run past {limits.LOG_SCALARS} logged scalars")
        return True


class GrowingFile(ScalarLog):
    """A log in one file that is only appended to. It is read from its start again if it was replaced."""

    def __init__(self, path: Path, is_wanted: IsWanted = lambda _: True) -> None:
        self.path = path
        self._stamp: tuple[int, int, int] | None = None
        super().__init__(is_wanted)

    @abstractmethod
    def _read(self, fd: int, size: int) -> None:
        """Read on from `_offset`, and move that past each whole record. Raises `Defect`."""

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._offset = 0
        self._samples: dict[int, bytes] = {}  # by offset: bytes that show that it is still the same file
        self._defect: Defect | None = None

    def update(self, most_scalars: int = limits.LOG_SCALARS) -> bool:
        info, self._most_scalars = os.stat(self.path), most_scalars
        stamp = info.st_ino, info.st_size, info.st_ctime_ns
        has_changed = stamp != self._stamp and stat.S_ISREG(info.st_mode)
        if has_changed:
            with open(self.path, "rb", buffering=0, opener=open_to_read) as file:
                has_grown = self._stamp and self._stamp[0] == info.st_ino and self._stamp[1] < info.st_size
                if not (has_grown and self._has_its_samples(file.fileno())):
                    self._start_afresh()
                self._stamp = None  # after an I/O error, the next update starts afresh
                if not isinstance(self._defect, OverLimit):
                    self._read_on(file.fileno(), info.st_size)
            self._stamp = stamp
        if self._defect:
            raise self._defect.with_traceback(None)
        if self.launches[-1].began > self.launches[-1].ended:
            # Its writer has flushed nothing yet, and still it marks the start of a launch.
            self.launches[-1].began = self.launches[-1].ended = info.st_mtime
        return has_changed

    def _has_its_samples(self, fd: int) -> bool:
        return all(os.pread(fd, len(sample), at) == sample for at, sample in self._samples.items())

    def _read_on(self, fd: int, size: int) -> None:
        if not self._offset:
            self.launches = [LoggedLaunch()]
        try:
            self._defect = None
            self._read(fd, size)
        except Defect as defect:
            self._defect = defect
        # A network filesystem may show zeros where data is still to come, so damage is sampled too.
        damaged = (launch.damaged_at for launch in self.launches if launch.damaged_at is not None)
        self._samples = {
            at: os.pread(fd, min(_SAMPLE_BYTES, self._offset - at), at)
            for at in (0, max(self._offset - _SAMPLE_BYTES, 0), *damaged)
        }
        if isinstance(self._defect, OverLimit):
            self.launches, self.scalars = [], 0
