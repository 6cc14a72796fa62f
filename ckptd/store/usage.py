"""Counts the blocks under some folders as a quota would: each once, whoever wrote it."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

Inode = tuple[int, int]


class _Entry(NamedTuple):
    """What a file, or a folder and the files directly in it, take."""

    inode: Inode | None
    bytes: int
    linked: dict[Inode, int]  # the files that have several names, which `bytes` leaves out
    folders: tuple[str, ...]


def bytes_under(roots: Iterable[Path]) -> int:
    return UsageCounter().total(roots)


class UsageCounter:
    """Remembers what each folder holds, so that a change in one does not cost a walk of all."""

    def __init__(self) -> None:
        self._known: dict[str, _Entry] = {}

    def forget(self, path: Path | str, and_below: bool = False) -> None:
        """Have a folder measured again when it is next counted."""
        entry = self._known.pop(os.fspath(path), None)
        for folder in entry.folders if entry and and_below else ():
            self.forget(folder, and_below)

    def total(self, roots: Iterable[Path]) -> int:
        total, linked, seen = 0, dict[Inode, int](), set[Inode | None]()
        waiting = list(map(os.fspath, roots))
        while waiting:
            path = waiting.pop()
            if not (entry := self._known.get(path)):
                entry = self._known[path] = self._measure(path)
            if entry.inode not in seen:
                seen.add(entry.inode)
                total += entry.bytes
                linked |= entry.linked
                waiting += entry.folders
        return total + sum(linked.values())

    def _measure(self, path: str) -> _Entry:
        try:
            own = os.lstat(path)
        except OSError:
            return _Entry(None, 0, {}, ())
        size, linked, folders, files = 0, {}, [], [own]
        if stat.S_ISDIR(own.st_mode):
            size, files = own.st_blocks * 512, []
            with suppress(OSError), os.scandir(path) as found:
                for entry in found:
                    try:
                        info = entry.stat(follow_symlinks=False)
                    except OSError:
                        continue
                    if not stat.S_ISDIR(info.st_mode):
                        files.append(info)
                        continue
                    folders.append(entry.path)
                    if (known := self._known.get(entry.path)) and known.inode != (info.st_dev, info.st_ino):
                        self.forget(entry.path, and_below=True)  # another folder has taken its name
        for info in files:
            if info.st_nlink > 1:
                linked[info.st_dev, info.st_ino] = info.st_blocks * 512
            else:
                size += info.st_blocks * 512
        return _Entry((own.st_dev, own.st_ino), size, linked, tuple(folders))
