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
        return self._count(self._file.write(data))

    def write_at(self, data: bytes | memoryview, offset: int, leaves_gaps: bool = False) -> int:
        """Write at an offset. Several threads may do so at once.

        With `leaves_gaps` no write-back starts, since a half-filled page would have to be read again.
        """
        done = 0
        while done < len(data):
            done += os.pwrite(self._file.fileno(), data[done:], offset + done)
        return done if leaves_gaps else self._count(done)

    def write_back_before(self, offset: int) -> None:
        """Start the write-back of the file's beginning, in which the caller has left no gaps."""
        if offset > 0:
            _drop(self._file.fileno(), 0, offset)

    def _count(self, size: int) -> int:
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
        if _LIBC.mincore(address, ctypes.c_size_t(1), ctypes.byref(flags)):
            return True  # a sandbox forbids the call, and what may be a trainer's must stay
    return bool(flags.value & 1)


def _drop_ranges(path: Path, ranges: list[tuple[int, int]]) -> None:
    with suppress(OSError), opened(path) as fd:
        for start, end in ranges:
            _drop(fd, start, end - start)


def _drop(fd: int, start: int = 0, size: int = 0) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(fd, start, size, os.POSIX_FADV_DONTNEED)
