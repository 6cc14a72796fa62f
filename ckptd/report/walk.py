"""Walks the report's paths once, and counts each block for one account and one purpose."""

import os
import stat
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from ckptd.rights import rights_of


class Purpose(IntEnum):
    """What a file is there for. One with several names counts for the first purpose that it has."""

    KEPT = 0
    SURPLUS = 1
    CKPTD = 2
    OTHER = 3


class Claim(NamedTuple):
    """What an entry is, with all that lies below it."""

    purpose: Purpose
    run: Path | None = None


class Account(NamedTuple):
    """What bytes are added up by."""

    purpose: Purpose
    device: int
    user: int
    run: Path | None


class _Folder(NamedTuple):
    path: str
    info: os.stat_result
    account: Account


class Walk:
    """The result of a walk. It follows no link, and enters only the filesystems that it is given."""

    def __init__(self, claims: Mapping[str, Claim], devices: Collection[int]) -> None:
        self._claims, self._devices = claims, devices
        self.bytes: Counter[Account] = Counter()
        self.users: dict[Path, int] = {}  # by run
        self.modified: dict[Path, float] = {}  # by run, the time of its newest file apart from ckptd's
        self.unreadable: list[str] = []
        # Of the parts of saves that not everyone may read, one for each run, mode and group.
        self.private: dict[tuple[Path | None, int, int], str] = {}
        self._linked: dict[tuple[int, int], tuple[Account, int]] = {}
        self._entered: set[tuple[int, int]] = set()

    def count(self, roots: Iterable[Path], progress: Callable[[int], None]) -> None:
        waiting: list[_Folder] = []
        for root in roots:
            with suppress(OSError):  # a path that is missing is a problem of its own
                outside = Account(Purpose.OTHER, 0, 0, None)
                self._add(str(root), os.lstat(root), outside, waiting)
        while waiting:
            folder = waiting.pop()
            try:
                entries = _entries_of(folder)
            except FileNotFoundError:
                continue
            except OSError:
                self.unreadable.append(folder.path)
                continue
            above = folder.path.rstrip("/")
            progress(
                sum(self._add(f"{above}/{name}", info, folder.account, waiting) for name, info in entries)
            )
        for account, size in self._linked.values():
            self.bytes[account] += size
        self._linked.clear()

    def _add(self, path: str, info: os.stat_result, above: Account, folders: list[_Folder]) -> int:
        """Count one entry, queue it if it is a folder, and return its bytes."""
        if info.st_dev not in self._devices:
            return 0
        purpose, run = self._claims.get(path) or (above.purpose, above.run)
        # A container writes as root, so root's files count for the owner of the folder that they lie in.
        account = Account(purpose, info.st_dev, info.st_uid or above.user, run)
        size, inode, is_folder = info.st_blocks * 512, (info.st_dev, info.st_ino), stat.S_ISDIR(info.st_mode)
        if is_folder:
            if inode in self._entered:
                return 0
            self._entered.add(inode)
            folders.append(_Folder(path, info, account))
        if is_folder or info.st_nlink == 1:
            self.bytes[account] += size
        elif inode not in self._linked or purpose < self._linked[inode][0].purpose:
            self._linked[inode] = account, size
        if run and purpose is not Purpose.CKPTD:
            if purpose is not Purpose.OTHER or run not in self.users:
                self.users[run] = account.user
            if not is_folder and info.st_mtime > self.modified.get(run, 0.0):
                self.modified[run] = info.st_mtime
            if purpose is not Purpose.OTHER and info.st_mode & 0o044 != 0o044:
                self.private.setdefault((run, info.st_mode, info.st_gid), path)
        return size


def _entries_of(folder: _Folder) -> list[tuple[str, os.stat_result]]:
    try:
        return _list(folder)
    except PermissionError:  # an NFS server may trust the folder's owner, and not root
        with rights_of(folder.path):
            return _list(folder)


def _list(folder: _Folder) -> list[tuple[str, os.stat_result]]:
    fd, found = os.open(folder.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW), []
    try:
        if not os.path.samestat(os.fstat(fd), folder.info):
            raise FileNotFoundError(folder.path)  # something else has taken its path, perhaps through a link
        for name in os.listdir(fd):
            with suppress(FileNotFoundError):
                found.append((name, os.lstat(name, dir_fd=fd)))
    finally:
        os.close(fd)
    return found
