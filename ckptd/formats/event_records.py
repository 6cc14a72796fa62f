"""Walks the records of a TensorBoard event file, and checks their CRCs.

A record is an 8-byte length, the CRC of that length, an `Event`, and the CRC of that event.
"""

import os
import re
import struct
from collections.abc import Callable, Iterator

import google_crc32c

from ckptd.formats import limits
from ckptd.formats.event_messages import Event, decode_event

HEADER_BYTES, CRC_BYTES = 12, 4
_HEADER = struct.Struct("<QI")
# Protocol buffers are shorter than 2 GiB, so the upper half of a length is zero.
_MAY_BE_HEADER = re.compile(rb"(?=[^\0]\0{4})")
_extend_crc: Callable[[int, bytes], int] = google_crc32c.extend


class _LongRecord:
    """The content of a record that is too long to hold. Only the parts that are asked for are read."""

    def __init__(self, fd: int, start: int, length: int) -> None:
        self._fd, self._start, self._length = fd, start, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, part: slice) -> bytes:
        start, end, _ = part.indices(self._length)
        if len(data := os.pread(self._fd, end - start, self._start + start)) < end - start:
            raise ValueError("the file has been shortened")
        return data


def read_records(fd: int, at: int, size: int) -> Iterator[tuple[int, bytes | Event | None]]:
    """Yield where each record ends, and its content, up to `size` or a record that is still being written.

    The content is None for a stretch of damage, and is already decoded for a long record.
    """
    lengths: dict[bytes, int] = {}  # of the headers in this block that are known to be sound
    while at + HEADER_BYTES <= size:
        block, used = os.pread(fd, min(limits.EVENT_BLOCK_BYTES, size - at), at), 0
        lengths.clear()
        while len(header := block[used : used + HEADER_BYTES]) == HEADER_BYTES:
            if not (length := lengths.get(header)):
                length = lengths[header] = _length(header)
            end = used + HEADER_BYTES + length + CRC_BYTES
            if not length or end > len(block):
                break
            content = block[used + HEADER_BYTES : end - CRC_BYTES]
            is_sound = _masked(_extend_crc(0, content)) == block[end - CRC_BYTES : end]
            yield at + end, content if is_sound else None
            used = end
        if used:
            at += used
        elif len(header) < HEADER_BYTES:
            return
        elif not (length := _length(header)):
            at = _next_header(fd, at + 1, size)
            yield at, None
        elif (end := at + HEADER_BYTES + length + CRC_BYTES) <= size:
            yield end, _long_event(fd, at + HEADER_BYTES, length)
            at = end
        else:
            return


def _masked(crc: int) -> bytes:
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(CRC_BYTES, "little")


def _length(header: bytes) -> int:
    """Return the length that a header gives, or 0 if it is damaged."""
    is_sound = len(header) == HEADER_BYTES and _masked(_extend_crc(0, header[:8])) == header[8:]
    return _HEADER.unpack(header)[0] if is_sound else 0


def _next_header(fd: int, at: int, size: int) -> int:
    """Return where the next sound header starts. Without one, the last few bytes may yet become one."""
    while at + HEADER_BYTES <= size:
        block = os.pread(fd, min(limits.EVENT_BLOCK_BYTES, size - at), at)
        if len(block) < HEADER_BYTES:
            break
        is_padding = block == bytes(len(block))  # a crash may leave gigabytes, which are slow to search
        for match in () if is_padding else _MAY_BE_HEADER.finditer(block):
            # The match is the highest byte of the length that is not zero.
            for start in range(max(match.start() - 3, 0), match.start() + 1):
                if _length(block[start : start + HEADER_BYTES]):
                    return at + start
        at += len(block) - HEADER_BYTES + 1
    return at


def _long_event(fd: int, start: int, length: int) -> Event | None:
    """Decode a long record. Most are images or graphs, so all of it is read only if it holds a scalar."""
    record = _LongRecord(fd, start, length)
    try:
        event = decode_event(record)
        if not event.scalars:
            return Event(0.0, 0, [], False)  # nothing in it has been checked
        crc = 0
        for at in range(0, length, limits.EVENT_BLOCK_BYTES):
            crc = _extend_crc(crc, record[at : at + limits.EVENT_BLOCK_BYTES])
    except ValueError:
        return None
    return event if _masked(crc) == os.pread(fd, CRC_BYTES, start + length) else None
