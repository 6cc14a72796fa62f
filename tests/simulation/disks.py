"""Small real filesystems, which only this process sees, and a look at all that lies on them."""

import ctypes
import os
import shutil
import stat
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from support.processes import NEW_MOUNTS, enter_namespaces

from simulation.clock import real_scandir, real_stat

_REMOUNT, _RECURSIVE, _PRIVATE = 0x20, 0x4000, 0x40000
_libc = ctypes.CDLL(None, use_errno=True)


@cache
def may_mount():
    if not (child := os.fork()):
        with suppress(OSError):
            use_own_mounts()
            os._exit(0)
        os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def use_own_mounts():
    """Give this process a table of mounts that no other sees. Raises OSError."""
    if not enter_namespaces(NEW_MOUNTS):
        raise PermissionError("this user may not make namespaces")
    _checked(_libc.mount(None, b"/", None, _RECURSIVE | _PRIVATE, None))


def _checked(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def mount(path, size, flags=0):
    _checked(_libc.mount(b"none", bytes(path), b"tmpfs", flags, f"size={size},mode=755".encode()))


class Disk:
    """A tmpfs or, without a `size`, a plain folder that never fills."""

    def __init__(self, path, size):
        self.path, self.size = path, size
        path.mkdir()
        if size:
            mount(path, size)

    @property
    def free(self):
        return shutil.disk_usage(self.path).free if self.size else 1 << 40

    def fill(self, leaving):
        """Have someone else's file take all but so many bytes."""
        self.clear_filler()
        if self.size and self.free > leaving:
            with (self.path / ".filler").open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, self.free - leaving)

    def resize(self, size):
        self.clear_filler()
        if self.size:
            mount(self.path, size, _REMOUNT)

    def clear_filler(self):
        (self.path / ".filler").unlink(missing_ok=True)


class File(NamedTuple):
    content: bytes
    is_public: bool  # whether any user can read it
    inode: int


def look_at(folder):
    """Return the files below a folder by their relative paths, and likewise the targets of its links."""
    files, links = {}, {}

    def walk(path, prefix, is_open):
        with real_scandir(path) as entries:
            for entry in entries:
                info = entry.stat(follow_symlinks=False)
                if stat.S_ISLNK(info.st_mode):
                    links[prefix + entry.name] = os.readlink(entry.path)
                elif stat.S_ISDIR(info.st_mode):
                    walk(entry.path, f"{prefix}{entry.name}/", is_open and info.st_mode & stat.S_IXOTH)
                else:
                    with open(entry.path, "rb", buffering=0) as file:
                        is_public = bool(is_open and info.st_mode & stat.S_IROTH)
                        files[prefix + entry.name] = File(file.read(), is_public, info.st_ino)

    if os.path.isdir(folder):
        walk(folder, "", real_stat(folder).st_mode & stat.S_IXOTH)
    return files, links
