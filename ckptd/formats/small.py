"""Reads a file whole, if it is no larger than such a file may be."""

import errno
import os
import stat
from pathlib import Path

from ckptd.formats import limits
from ckptd.formats.window import opened
from ckptd.units import format_size

_NO_END_OF_JSON = bytes(4)  # in any kind of Unicode


class TooLarge(OSError):
    """A file is past its limit. Like any other failure to read, that proves nothing about a save."""

    def __init__(self, path: Path | str, limit: int) -> None:
        super().__init__(errno.EFBIG, f"it is larger than the limit of {format_size(limit)}", str(path))


def read_small(path: Path | str, limit: int) -> bytes:
    """Return the bytes of an ordinary file. Raises TooLarge or another OSError."""
    with opened(path) as fd:
        return _read(fd, path, _checked_size(fd, path, limit), limit)


def read_json_text(path: Path | str) -> bytes:
    """Like `read_small`, but raise ValueError for a file that a crash has padded with zeros, unread."""
    with opened(path) as fd:
        size = _checked_size(fd, path, limits.JSON_BYTES)
        if os.pread(fd, 4, max(0, size - 4)) == _NO_END_OF_JSON:
            raise ValueError("it ends in zeros")
        return _read(fd, path, size, limits.JSON_BYTES)


def _checked_size(fd: int, path: Path | str, limit: int) -> int:
    info = os.fstat(fd)
    if stat.S_ISDIR(info.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if not stat.S_ISREG(info.st_mode):  # a pipe or a device may never end
        raise OSError(errno.EINVAL, "it is not an ordinary file", str(path))
    if info.st_size > limit:
        raise TooLarge(path, limit)
    return info.st_size


def _read(fd: int, path: Path | str, size: int, limit: int) -> bytes:
    """Read to the end, which need not be where the file's size says: NFS caches that."""
    pieces, total = [], 0
    while piece := os.read(fd, max(size - total, 4096)):
        pieces.append(piece)
        if (total := total + len(piece)) > limit:
            raise TooLarge(path, limit)
    return b"".join(pieces)
