"""Follows a TensorBoard event file as it grows, and collects its scalars."""

import os
import stat
import struct
from collections.abc import Callable
from pathlib import Path

from ckptd.formats import limits
from ckptd.formats.curves import Curve, LoggedLaunch
from ckptd.formats.defects import OverLimit
from ckptd.formats.event_messages import Event, decode_event, varint
from ckptd.formats.event_records import read_records

_SAMPLE_BYTES = 256
_LATEST_TIME = 1e11
_TIME, _FLOAT = struct.Struct("<d"), struct.Struct("<f")


class EventFile:
    """The scalars of one file whose tags are wanted. Each `update` reads only what has been added."""

    def __init__(self, path: Path, is_wanted: Callable[[str], bool] = lambda _: True) -> None:
        self.path, self._is_wanted = path, is_wanted
        self._stamp: tuple[int, int, int] | None = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.launches = [LoggedLaunch()]
        self.scalars = self._offset = 0
        self._samples: dict[int, bytes] = {}  # by offset: bytes that show that it is still the same file
        self._wanted: dict[str, bool] = {}
        self._tags: dict[bytes, str] = {}  # by the bytes between a plain float's step and its value
        self._refusal: str | None = None

    def update(self, most_scalars: int = limits.EVENT_SCALARS) -> bool:
        """Return True if the file has changed. Raises OSError and OverLimit."""
        info = os.stat(self.path)
        stamp = info.st_ino, info.st_size, info.st_ctime_ns
        has_changed = stamp != self._stamp and stat.S_ISREG(info.st_mode)
        if has_changed:
            with open(self.path, "rb", buffering=0) as file:
                has_grown = self._stamp and self._stamp[0] == info.st_ino and self._stamp[1] < info.st_size
                if not (has_grown and self._has_its_samples(file.fileno())):
                    self._start_afresh()
                self._stamp = None  # after an I/O error, the next update starts afresh
                try:
                    if not self._refusal:
                        self._read(file.fileno(), info.st_size, most_scalars)
                except OverLimit as error:
                    self._refusal, self.launches, self.scalars = str(error), [], 0
            self._stamp = stamp
        if self._refusal:
            raise OverLimit(self._refusal)
        if self.launches[-1].began > self.launches[-1].ended:
            # Its writer has flushed nothing yet, and still it marks the start of a launch.
            self.launches[-1].began = self.launches[-1].ended = info.st_mtime
        return has_changed

    def _has_its_samples(self, fd: int) -> bool:
        return all(os.pread(fd, len(sample), at) == sample for at, sample in self._samples.items())

    def _read(self, fd: int, size: int, most_scalars: int) -> None:
        if not self._offset:
            self.launches = [LoggedLaunch()]
        try:
            for end, content in read_records(fd, self._offset, size):
                if content is None or not self._enter(content):
                    self._note_damage()
                self._offset = end
                if self.scalars > most_scalars:
                    raise OverLimit(f"takes the run past {limits.EVENT_SCALARS} logged scalars")
        finally:
            # A network filesystem may show zeros where data is still to come, so damage is sampled too.
            damaged = (each.damaged_at for each in self.launches if each.damaged_at is not None)
            self._samples = {
                at: os.pread(fd, min(_SAMPLE_BYTES, self._offset - at), at)
                for at in (0, max(self._offset - _SAMPLE_BYTES, 0), *damaged)
            }

    def _enter(self, content: bytes | Event) -> bool:
        """Take in one record. Return False if it makes no sense."""
        if isinstance(content, Event):
            return self._enter_event(content)
        try:
            # Nearly every record is a time, a step and one float. Knowing its middle saves decoding it.
            middle = b""
            if content[0] == 0x09 and content[9:10] == b"\x10":
                step, at = varint(content, 10)
                middle = content[at:-4]
                if (tag := self._tags.get(middle)) is not None:
                    (time,), (value,) = _TIME.unpack_from(content, 1), _FLOAT.unpack(content[-4:])
                    return self._add(tag, step, value, time)
            event = decode_event(content)
        except ValueError:
            return False
        if len(event.scalars) == 1 and middle == _middle_of(event.scalars[0][0]):
            self._tags[middle] = event.scalars[0][0]
        return self._enter_event(event)

    def _enter_event(self, event: Event) -> bool:
        if event.is_restart:
            if self.launches[-1].curves:
                self.launches.append(LoggedLaunch())
            if len(self.launches) > limits.EVENT_LAUNCHES:
                raise OverLimit(f"holds more than {limits.EVENT_LAUNCHES} restarts")
            self.launches[-1].purge_step = event.step
        launch = self.launches[-1]
        if launch.began > launch.ended and not event.scalars and 0 < event.time < _LATEST_TIME:
            launch.began = launch.ended = event.time
        return all(self._add(tag, event.step, value, event.time) for tag, value in event.scalars)

    def _add(self, tag: str, step: int, value: float, time: float) -> bool:
        if not 0 <= time < _LATEST_TIME:
            return False
        launch = self.launches[-1]
        if time > launch.ended:
            launch.ended = time
        if time < launch.began:
            launch.began = time
        if (is_wanted := self._wanted.get(tag)) is None:
            if len(self._wanted) == limits.EVENT_TAGS:
                raise OverLimit(f"has more than {limits.EVENT_TAGS} tags")
            is_wanted = self._wanted[tag] = self._is_wanted(tag)
        if not is_wanted or step >> 63:  # no save has a negative step
            return True
        if (curve := launch.curves.get(tag)) is None:
            curve = launch.curves[tag] = Curve(time)
            if launch.damaged_at is not None:
                curve.gaps.add(0)
        curve.add(step, value, time)
        self.scalars += 1
        return True

    def _note_damage(self) -> None:
        launch = self.launches[-1]
        if launch.damaged_at is None:
            launch.damaged_at = self._offset
        for curve in launch.curves.values():
            curve.gaps.add(len(curve.steps))


def _middle_of(tag: str) -> bytes | None:
    """Return how a summary of one plain float with this tag starts, if its lengths take one byte each."""
    name = tag.encode()
    size = len(name)
    return bytes([0x2A, size + 9, 0x0A, size + 7, 0x0A, size, *name, 0x15]) if size + 9 < 0x80 else None
