"""Follows a TensorBoard event file as it grows, and collects its scalars."""

import os
import stat
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ckptd.formats import limits
from ckptd.formats.curves import Curve, LoggedLaunch
from ckptd.formats.defects import OverLimit
from ckptd.formats.event_messages import Event, decode_event, varint
from ckptd.formats.event_records import read_records
from ckptd.formats.window import open_to_read

_SAMPLE_BYTES = 256
_LATEST_TIME = 1e11
_TIME, _FLOAT = struct.Struct("<d"), struct.Struct("<f")
_PROBE = -12345.677734375  # a float32 with no zero byte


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
        # By how far from a record's end its float is, and then by its other bytes: the tag.
        self._known: dict[int, dict[bytes, str]] = {}
        self._learnt = 0
        self._refusal: str | None = None

    def update(self, most_scalars: int = limits.EVENT_SCALARS) -> bool:
        """Return True if the file has changed. Raises OSError and OverLimit."""
        info = os.stat(self.path)
        stamp = info.st_ino, info.st_size, info.st_ctime_ns
        has_changed = stamp != self._stamp and stat.S_ISREG(info.st_mode)
        if has_changed:
            with open(self.path, "rb", buffering=0, opener=open_to_read) as file:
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
            damaged = (launch.damaged_at for launch in self.launches if launch.damaged_at is not None)
            self._samples = {
                at: os.pread(fd, min(_SAMPLE_BYTES, self._offset - at), at)
                for at in (0, max(self._offset - _SAMPLE_BYTES, 0), *damaged)
            }

    def _enter(self, content: bytes | Event) -> bool:
        """Take in one record. Return False if it makes no sense."""
        if isinstance(content, Event):
            return self._enter_event(content)
        try:
            at = 0
            if content[0] == 0x09 and content[9:10] == b"\x10":
                step, at = varint(content, 10)
                for from_end, tags in self._known.items():
                    start = len(content) - from_end
                    if start >= at and (tag := tags.get(content[at:start] + content[start + 4 :])):
                        (time,), (value,) = _TIME.unpack_from(content, 1), _FLOAT.unpack_from(content, start)
                        return self._add(tag, step, value, time)
            event = decode_event(content)
        except ValueError:
            return False
        if at and len(event.scalars) == 1 and not event.is_restart:
            self._learn(content, at, event)
        return self._enter_event(event)

    def _learn(self, content: bytes, at: int, event: Event) -> None:
        """Remember a record's bytes from `at` on, since later ones differ only in time, step and float."""
        if self._learnt > 2 * limits.EVENT_TAGS or len(content) > limits.EVENT_VALUE_BYTES:
            return
        self._learnt += 1
        ((tag, value),) = event.scalars
        with suppress(ValueError, OverflowError):
            start = content.rindex(_FLOAT.pack(value), at)
            middle, tail = content[at:start], content[start + 4 :]
            # Other values in those three places show that they are the right ones.
            probe = b"\x09" + _TIME.pack(_PROBE) + b"\x10\x7f" + middle + _FLOAT.pack(_PROBE) + tail
            if decode_event(probe) == Event(_PROBE, 0x7F, [(tag, _PROBE)], False):
                self._known.setdefault(len(content) - start, {})[middle + tail] = tag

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
