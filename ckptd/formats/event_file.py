"""Follows a TensorBoard event file as it grows, and collects its scalars."""

import struct
from contextlib import suppress

from ckptd.formats import limits
from ckptd.formats.curves import LoggedLaunch
from ckptd.formats.defects import OverLimit
from ckptd.formats.event_messages import Event, decode_event
from ckptd.formats.event_records import read_records
from ckptd.formats.protobuf import varint
from ckptd.formats.scalar_log import LATEST_TIME, GrowingFile

_TIME, _FLOAT = struct.Struct("<d"), struct.Struct("<f")
_PROBE = -12345.677734375  # a float32 with no zero byte


class EventFile(GrowingFile):
    """The scalars of one event file. A damaged record leaves a gap, and those after it are still read."""

    def _start_afresh(self) -> None:
        super()._start_afresh()
        # By how far from a record's end its float is, and then by its other bytes: the tag.
        self._known: dict[int, dict[bytes, str]] = {}
        self._learnt = 0

    def _read(self, fd: int, size: int) -> None:
        for end, content in read_records(fd, self._offset, size):
            if content is None or not self._enter(content):
                self._note_damage()
            self._offset = end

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
        if self._learnt > 2 * limits.LOG_TAGS or len(content) > limits.EVENT_VALUE_BYTES:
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
        if launch.began > launch.ended and not event.scalars and 0 < event.time < LATEST_TIME:
            launch.began = launch.ended = event.time
        return all(self._add(tag, event.step, value, event.time) for tag, value in event.scalars)

    def _note_damage(self) -> None:
        launch = self.launches[-1]
        if launch.damaged_at is None:
            launch.damaged_at = self._offset
        for curve in launch.curves.values():
            curve.gaps.add(len(curve.steps))
