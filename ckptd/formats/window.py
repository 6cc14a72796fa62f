"""Reads byte ranges with pread. With mmap, a trainer that truncates the file would crash this process."""

import io
import mmap
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ckptd.formats.defects import Malformed, OverLimit, Truncated
from ckptd.formats.limits import ZIP_DIRECTORY_BYTES
from ckptd.formats.tensors import Record
from ckptd.rights import check_may_read, rights_of

_CHUNK = 1 << 16


@contextmanager
def opened(path: Path | str) -> Iterator[int]:
    """Open a file for reading, and yield its descriptor."""
    fd = open_to_read(path)
    try:
        yield fd
    finally:
        os.close(fd)


def open_to_read(path: Path | str, flags: int = os.O_RDONLY) -> int:
    """Open a file in a run, as root with the rights of its owner. It also serves as an `opener` of `open`."""
    with rights_of(os.path.dirname(path)):
        # O_NONBLOCK: opening a FIFO that has taken a file's name must not hang.
        fd = os.open(path, flags | os.O_NONBLOCK)
        try:
            check_may_read(fd, path)
        except OSError:
            os.close(fd)
            raise
        return fd


def page_aligned(size: int) -> memoryview:
    """Return a buffer that starts at a page boundary.

    On AMD processors the kernel copies four times slower into a buffer that malloc has aligned.
    """
    return memoryview(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE))[:size]


def read_into(fd: int, buffer: memoryview, offset: int) -> None:
    """Fill `buffer` from `offset` on. Raises Truncated if the file ends first."""
    done = os.preadv(fd, [buffer], offset)
    while done < len(buffer):
        count = os.preadv(fd, [buffer[done:]], offset + done)
        if not count:
            raise Truncated(f"is cut short: it ends before byte {offset + len(buffer)}")
        done += count


def read_at(fd: int, offset: int, size: int) -> bytes:
    buffer = bytearray(size)
    read_into(fd, memoryview(buffer), offset)
    return bytes(buffer)


class Window(io.RawIOBase):
    """Presents a byte range of an open file as a file of its own."""

    def __init__(self, fd: int, start: int, size: int) -> None:
        self.fd, self.start, self.size = fd, start, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}[whence]
        self._position = max(0, base + offset)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self.size - self._position)
        size = left if size is None or size < 0 else min(size, left)
        # zipfile reads a directory in one call, of whatever size the file claims.
        if size > ZIP_DIRECTORY_BYTES:
            raise OverLimit(f"has a zip directory of {size} bytes; the limit is {ZIP_DIRECTORY_BYTES}")
        return super().read(size) or b""

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self.size - self._position))
        self._fill(memoryview(buffer)[:count], self._position)
        self._position += count
        return count

    def read_spans(self, buffer: memoryview, start: int, length: int, step: int) -> None:
        """Fill `buffer` with spans of one length that lie `step` bytes apart, and all inside the window."""
        for at in range(0, len(buffer), length):
            self._fill(buffer[at : at + length], start)
            start += step

    def _fill(self, buffer: memoryview, position: int) -> None:
        read_into(self.fd, buffer, self.start + position)


class _Inflated(Window):
    """Presents a deflated record uncompressed. Seeking backwards inflates it again from the start."""

    def __init__(self, fd: int, record: Record) -> None:
        super().__init__(fd, record.offset, record.size)
        self._record = record
        self._rewind()

    def _rewind(self) -> None:
        self._source = Window(self.fd, self.start, self._record.deflated_size or 0)
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        self._produced = 0

    def _next(self, most: int) -> bytes:
        packed = self._inflater.unconsumed_tail or self._source.read(_CHUNK)
        try:
            data = self._inflater.decompress(packed, min(most, _CHUNK))
        except zlib.error as error:
            raise Malformed(f"record {self._record.name} does not inflate: {error}") from None
        if not data and (not packed or self._inflater.eof):
            raise Malformed(f"record {self._record.name} inflates to fewer than {self.size} bytes")
        self._produced += len(data)
        return data

    def _fill(self, buffer: memoryview, position: int) -> None:
        if not len(buffer):
            return
        if position < self._produced:
            self._rewind()
        while self._produced < position:
            self._next(position - self._produced)
        done = 0
        while done < len(buffer):
            data = self._next(len(buffer) - done)
            buffer[done : done + len(data)] = data
            done += len(data)


def window_on(fd: int, record: Record) -> Window:
    """Return a window on the record's uncompressed bytes."""
    return Window(fd, record.offset, record.size) if record.deflated_size is None else _Inflated(fd, record)
