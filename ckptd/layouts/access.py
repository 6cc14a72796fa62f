"""Works out who may read a source, and gives a copy no more readers than that."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import BinaryIO

from ckptd.model.access import PRIVATE, PUBLIC, Access

_ACL = "system.posix_acl_access"


def access_of(path: Path) -> Access:
    """Return the access of a file or folder by itself."""
    info = os.stat(path)
    access = Access(stat.S_IMODE(info.st_mode) & ~(stat.S_ISUID | stat.S_ISVTX), info.st_gid, info.st_uid)
    # With an ACL, the group's bits are a limit for the users in it, and the group itself may have none.
    return access if access.is_public or not _has_acl(path) else access._replace(mode=access.mode & ~0o077)


def access_through_folders(sources: Iterable[Path], copy: Path | None = None) -> Access:
    """Return who can get through the folders above all the sources.

    The folders that lie above `copy` as well do not count, since they guard it just the same.
    """
    folders = {folder for source in sources for folder in Path(os.path.realpath(source)).parents}
    if copy:
        folders -= set(Path(os.path.realpath(copy)).parents)
    return reduce(Access.limited_to, map(_who_may_enter, folders), PUBLIC)


def access_for_copy(sources: Iterable[Path], copy: Path | None = None) -> Access:
    """Return the access for a file that is made from these, by their modes, groups and folders."""
    sources = list(sources)
    access = reduce(Access.limited_to, map(access_of, sources))
    access = access.limited_to(access_through_folders(sources, copy))
    return access._replace(mode=access.mode & 0o666 | 0o600)


def set_access(path: Path, access: Access) -> None:
    """Set the owner, group and mode, as far as this user and the filesystem allow."""
    for owner in (access.owner, -1):
        with suppress(OSError):
            os.chown(path, owner, access.group, follow_symlinks=False)
            break
    mode = access.mode
    if access.group not in (-1, os.stat(path).st_gid):  # another group gets only what everyone had
        everyone = mode >> 3 & mode & 0o007
        mode = mode & ~0o077 | everyone << 3 | everyone
    if not access.is_public and _has_acl(path):  # inherited from its new folder
        os.removexattr(path, _ACL)
    with suppress(OSError):  # some filesystems have one mode for all files
        os.chmod(path, mode)


def create_file(path: Path, access: Access) -> BinaryIO:
    """Open a new file for writing. At no time can anyone open it who is not to read it."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, PRIVATE.mode)
    file = os.fdopen(fd, "wb")
    set_access(path, access)
    return file


def _who_may_enter(folder: Path) -> Access:
    access = access_of(folder)
    return access._replace(mode=0o700 | (access.mode & 0o011) * 5)


def _has_acl(path: Path) -> bool:
    try:
        return _ACL in os.listxattr(path)
    except OSError:
        return False
