"""Copies or links files, so that no copy is more readable than its source."""

import errno
import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ckptd.formats.window import open_to_read
from ckptd.layouts.access import access_of, access_through_folders, create_file, set_access
from ckptd.model.access import Access
from ckptd.model.files import Candidate
from ckptd.store.volumes import disk_usage
from ckptd.verify.page_cache import WriteBehind

_FICLONE = 0x40049409


class Duplicator(Struct, frozen=True):
    """Duplicates a file by a hard link if it may, or else by a reflink, or else byte by byte."""

    progress: Callable[[int], None]
    may_link: bool = False
    leaves_free: int = 0  # bytes

    def duplicate(self, source: Path, target: Path, access: Access, is_overwritten: bool = False) -> None:
        if self.may_link and not is_overwritten:
            with suppress(OSError):
                os.link(os.path.realpath(source), target)
                return
        with open(source, "rb", opener=open_to_read) as old, create_file(target, access) as new:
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

    def _check_room(self, target: Path, size: int) -> None:
        if self.leaves_free and (usage := disk_usage(target.parent)) and usage.free < size + self.leaves_free:
            raise OSError(errno.ENOSPC, "it would leave no room for the next save", str(target))


def keep_as_private(folder: Path, save: Candidate) -> None:
    """Close a folder that is to hold a save to whoever could not get at the save where it lay."""
    enclosure = access_through_folders((save.run / member.name for member in save.members), folder)
    if not enclosure.is_public:
        set_access(folder, access_of(folder).limited_to(enclosure).for_a_folder())
