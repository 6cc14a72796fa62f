"""Keeps ckptd's reads and writes from pushing a trainer's data out of the page cache."""

import ctypes
import mmap
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ckptd.formats.window import opened
from ckptd.model.files import Candidate

_RANGE_BYTES = 16 << 20
# Smaller files cost more to ask about than to leave cached.
_LEAST_BYTES = 1 << 20
_DROP_EVERY_BYTES = 256 << 20
_WRITE_BEHIND_BYTES = 32 << 20
_LIBC = ctypes.CDLL(None)


@contextmanager
def sparing_the_cache(
    candidate: Candidate, progress: Callable[[int], None]
) -> Iterator[Callable[[int], None]]:
    """Drop from the page cache what the enclosed work brings into it of `candidate`.

    It yields a wrapper of `progress`, which drops pages as the work advances. The rest go when the work
    ends. Parts that were cached beforehand stay.
    """
    files = {
        candidate.run / member.name: member.size
        for member in candidate.members
        if member.size >= _LEAST_BYTES
    }
    cold = {path: ranges for path, size in files.items() if (ranges := _uncached(path, size))}
    # Dropping opens every file, so with many files it is done less often.
    drop_every, since_drop = max(_DROP_EVERY_BYTES, len(cold) * _LEAST_BYTES), 0

    def drop() -> None:
        for path, ranges in cold.items():
            _drop_ranges(path, ranges)

    def advance(count: int) -> None:
        nonlocal since_drop
        progress(count)
        since_drop += count
        if since_drop >= drop_every:
            since_drop = 0
            drop()

    try:
        yield advance
    finally:
        drop()


def drop_from_cache(candidate: Candidate, only: Collection[str] | None = None) -> None:
    """Drop the candidate's files from the page cache, or those of them that `only` names."""
    for member in candidate.members:
        if only is None or member.name in only:
            _drop_ranges(candidate.run / member.name, [(0, member.size)])


class WriteBehind:
    """Writes a file and starts its write-back early, so that the disk stays busy and little is cached."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._pending = file, 0

    def write(self, data: bytes | memoryview) -> int:
        size = self._file.write(data)
        self._pending += size
        if self._pending >= _WRITE_BEHIND_BYTES:
            self._pending = 0
            _drop(self._file.fileno())
        return size

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        _drop(self._file.fileno())


def _uncached(path: Path, size: int) -> list[tuple[int, int]]:
    """Return the byte ranges of a file that are not in the page cache, judged by one page in each."""
    ranges: list[tuple[int, int]] = []
    with suppress(OSError), opened(path) as fd:
        for start in range(0, size, _RANGE_BYTES):
            end = min(start + _RANGE_BYTES, size)
            if _is_cached(fd, (start + end) // 2):
                continue
            if ranges and ranges[-1][1] == start:
                ranges[-1] = ranges[-1][0], end
            else:
                ranges.append((start, end))
    return ranges


def _is_cached(fd: int, offset: int) -> bool:
    """Return True if the page at `offset` is cached, without reading it.

    It uses mincore, because conda's builds of Python lack RWF_NOWAIT.
    """
    flags = ctypes.c_ubyte()
    with (
        suppress(OSError, ValueError),  # this filesystem cannot map, or the file has shrunk
        mmap.mmap(fd, 1, access=mmap.ACCESS_COPY, offset=offset - offset % mmap.PAGESIZE) as page,
    ):
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        _LIBC.mincore(address, ctypes.c_size_t(1), ctypes.byref(flags))
    return bool(flags.value & 1)


def _drop_ranges(path: Path, ranges: list[tuple[int, int]]) -> None:
    with suppress(OSError), opened(path) as fd:
        for start, end in ranges:
            _drop(fd, start, end - start)


def _drop(fd: int, start: int = 0, size: int = 0) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(fd, start, size, os.POSIX_FADV_DONTNEED)
