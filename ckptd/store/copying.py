"""Copies or links files, so that no copy is more readable than its source."""

import errno
import fcntl
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ckptd.store.volumes import disk_usage
from ckptd.verify.page_cache import WriteBehind

_FICLONE = 0x40049409


@dataclass(frozen=True)
class Duplicator:
    """Duplicates a file by a hard link if it may, or else by a reflink, or else byte by byte."""

    progress: Callable[[int], None]
    may_link: bool = False
    leaves_free: int = 0  # bytes

    def duplicate(self, source: Path, target: Path, is_overwritten: bool) -> None:
        if self.may_link and not is_overwritten:
            with suppress(OSError):
                os.link(os.path.realpath(source), target)
                return
        with source.open("rb") as old, open(os.open(target, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as new:
            info = os.fstat(old.fileno())
            try:
                fcntl.ioctl(new.fileno(), _FICLONE, old.fileno())
            except OSError:  # this filesystem has no reflinks
                self._check_room(target, info.st_size)
                behind = WriteBehind(new)
                while chunk := old.read(1 << 20):
                    self.progress(behind.write(chunk))
                behind.sync()
        os.utime(target, ns=(info.st_atime_ns, info.st_mtime_ns))
        copy_access(source, target)

    def _check_room(self, target: Path, size: int) -> None:
        if self.leaves_free and (usage := disk_usage(target.parent)) and usage.free < size + self.leaves_free:
            raise OSError(errno.ENOSPC, "it would leave no room for the next save", str(target))


def make_parents(source: Path, target: Path) -> None:
    """Make the missing folders above `target`, each with the access of its counterpart above `source`."""
    if not target.parent.exists():
        make_parents(source.parent, target.parent)
        target.parent.mkdir()
        copy_access(source.parent, target.parent)


def copy_access(source: Path, target: Path) -> None:
    """Give `target` the owner, group and mode of `source`, as far as this user and the filesystem allow."""
    info = os.stat(source)
    for owner in (info.st_uid, -1):
        with suppress(OSError):
            os.chown(target, owner, info.st_gid, follow_symlinks=False)
            break
    mode = stat.S_IMODE(info.st_mode) & ~(stat.S_ISUID | stat.S_ISVTX)
    if os.stat(target).st_gid != info.st_gid:  # to another group, the source grants what it grants to all
        mode &= ~0o070 | (mode & 0o007) << 3
    with suppress(PermissionError):  # some filesystems have one mode for all files
        os.chmod(target, mode | stat.S_IRWXU if stat.S_ISDIR(info.st_mode) else mode)
