"""Reads the user and group quotas of a local filesystem. Project quotas show as free space by themselves."""

import ctypes
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_LIBC = ctypes.CDLL(None)
_QUOTACTL_FD = 443  # on every common architecture, since Linux 5.14
_GET_QUOTA, _USER, _GROUP = 0x800007 << 8, 0, 1
_BLOCK_BYTES = 1024


class Quota(NamedTuple):
    """The kernel's `struct if_dqblk`, as far as it is needed. A limit of 0 is none."""

    hard_blocks: int
    soft_blocks: int
    used_bytes: int
    hard_inodes: int
    soft_inodes: int
    used_inodes: int

    def byte_limit(self, soft: bool) -> int:
        return ((soft and self.soft_blocks) or self.hard_blocks) * _BLOCK_BYTES

    def inode_limit(self, soft: bool) -> int:
        return (soft and self.soft_inodes) or self.hard_inodes


def quotas_of(folder: Path, device: str) -> Iterator[Quota]:
    """Yield the quotas that count a new file in `folder`, of those that this process may read."""
    if sys.platform != "linux":
        return
    with suppress(OSError):
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            info = os.fstat(fd)
            # Root has no limits itself, and looks after the runs of whoever owns the folder.
            user = os.geteuid() or info.st_uid
            group = os.getegid() if os.geteuid() and not info.st_mode & stat.S_ISGID else info.st_gid
            found = [_read(fd, device, kind, owner) for kind, owner in ((_USER, user), (_GROUP, group))]
        finally:
            os.close(fd)
        yield from filter(None, found)


def _read(fd: int, device: str, kind: int, owner: int) -> Quota | None:
    command, answer = ctypes.c_uint(_GET_QUOTA | kind), (ctypes.c_uint64 * 9)()
    # The older call needs the device's file, which a container lacks.
    has_failed = _LIBC.syscall(_QUOTACTL_FD, fd, command, owner, answer) and _LIBC.quotactl(
        command, os.fsencode(device), owner, answer
    )
    return None if has_failed else Quota(*answer[:6])
