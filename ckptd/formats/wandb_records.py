"""Walks the records of a W&B run log, and checks their CRCs.

After a header, the file has LevelDB's layout: blocks of 32 KiB, filled with chunks. A chunk is a CRC-32, a
length, a type and a part of a record.
"""

import os
import struct
from collections.abc import Iterator
from zlib import crc32

from ckptd.formats import limits
from ckptd.formats.defects import Malformed, OverLimit, UnknownFormat

_FILE_HEADER = b":W&B\xe1\xbe\x00"
_BLOCK_BYTES = 32 << 10
_CHUNK = struct.Struct("<IHB")
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4


def read_records(fd: int, at: int, size: int) -> Iterator[tuple[int, bytes]]:
    """Yield where each record ends, and its content, up to one that is still being written.

    `at` is 0 or the end of a record. Raises `Defect`.
    """
    if not at and not _FILE_HEADER.startswith(os.pread(fd, len(_FILE_HEADER), 0)):
        raise UnknownFormat("does not begin like a W&B log of a version that ckptd knows")
    at, parts = max(at, len(_FILE_HEADER)), list[bytes]()
    unpack, header_bytes = _CHUNK.unpack_from, _CHUNK.size
    while at < size:
        room = _BLOCK_BYTES - at % _BLOCK_BYTES
        block, used = os.pread(fd, min(room, size - at), at), 0
        filled = len(block)
        while used + header_bytes <= filled:
            crc, length, kind = unpack(block, used)
            start = used + header_bytes
            end = start + length
            if filled < end <= room:
                return
            is_in_order = kind in (_MIDDLE, _LAST) if parts else kind in (_WHOLE, _FIRST)
            if not is_in_order or crc32(block[start - 1 : end]) != crc:
                if _is_padding(fd, at + end - 1, size):
                    return
                raise Malformed(f"is damaged at byte {at + used}")
            used = end
            if kind == _WHOLE:
                yield at + end, block[start:end]
                continue
            parts.append(block[start:end])
            if kind == _LAST:
                yield at + end, b"".join(parts)
                parts = []
            elif len(parts) * _BLOCK_BYTES > limits.WANDB_RECORD_BYTES:
                raise OverLimit(f"has a record of more than {limits.WANDB_RECORD_BYTES} bytes")
        at += room


def _is_padding(fd: int, at: int, size: int) -> bool:
    """Whether the file seems to have only zeros from `at` on, as a crash or a network filesystem leaves."""
    samples = (os.pread(fd, _BLOCK_BYTES, start) for start in (at, max(at, size - _BLOCK_BYTES)))
    return at < size and not any(map(any, samples))
