"""Lets root work in a user's folder with that user's rights. docs/state.md says what that means.

Linux keeps the identity that it checks on files for each thread, and a new thread inherits it. For any
process but root's, nothing here does anything.
"""

import ctypes
import errno
import functools
import importlib.util
import os
import pwd
import re
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib.machinery import ModuleSpec
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ckptd.errors import UsageError

# The C library's `setgroups` would change every thread.
_SETGROUPS = {"x86_64": 116, "aarch64": 159, "riscv64": 159, "loongarch64": 159, "ppc64le": 81, "s390x": 206}
_CAPABILITIES_VERSION, _CAP_DAC_OVERRIDE = 0x20080522, 1 << 1
_REFUSED = 0xFFFFFFFF  # what `setfsuid` answers where a sandbox forbids the call
_NO_GROUP = 65534
_GROUPS_KEPT_S = 60
# People and schedulers leave other things beside saves, and those say nothing of who trains.
_NAMED_LIKE_A_SAVE = re.compile(r"(?![._]).*(\d|last|best|\.(pt|pth|ckpt|safetensors)$)")
_NOTES = (".err", ".json", ".log", ".md", ".out", ".py", ".sh", ".txt", ".yaml", ".yml")


class _Rights(NamedTuple):
    """The identity of one thread towards files."""

    user: int
    group: int
    groups: tuple[int, ...]
    ignores_modes: bool = False


def rights_of(folder: Path | str) -> AbstractContextManager[None]:
    """Work with the rights of the folder's owner. A thread that has a user's rights already keeps those."""
    if not _has_roots_rights():
        return nullcontext()
    real, info = _nearest_real_folder(os.fspath(folder))
    return _in_folder(real, info) if info.st_uid else nullcontext()


def rights_if_both_are_one_users(folder: Path, other: Path) -> AbstractContextManager[None]:
    """Work with their owner's rights if the two have the same, as when a copy stays in a user's home."""
    return rights_of(folder) if _is_root() and owner_of(folder) == owner_of(other) else nullcontext()


def own_rights() -> AbstractContextManager[None]:
    """Work as root again, for the things that belong to the administrator."""
    return _taking(_roots_rights()) if is_acting_for_a_user() else nullcontext()


def is_acting_for_a_user() -> bool:
    return _is_root() and _libc().setfsuid(-1) not in (0, _REFUSED)


def current_ids() -> tuple[int, int]:
    """Return the user and the group to which this thread's new files belong."""
    return _current()[:2] if is_acting_for_a_user() else (os.geteuid(), os.getegid())


@functools.lru_cache(maxsize=1024)
def user_name(user: int) -> str:
    """Return the name of an account, or its number if it has none."""
    try:
        return pwd.getpwuid(user).pw_name
    except KeyError:
        return f"user {user}"


def owner_of(path: Path) -> int:
    """Return the owner of the nearest folder at or above the path that no symlink leads to."""
    return _nearest_real_folder(os.fspath(path))[1].st_uid


def check_may_read(fd: int, path: Path | str) -> None:
    """Raise PermissionError if only ignoring modes has opened this file, as through a user's symlink."""
    if is_acting_for_a_user() and (rights := _current()).ignores_modes:
        info = os.fstat(fd)
        bits = stat.S_IRGRP if info.st_gid in (rights.group, *rights.groups) else stat.S_IROTH
        if info.st_uid != rights.user and not info.st_mode & bits:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def real_path(path: Path | str) -> Path:
    """Resolve a path. As root, raise UsageError if a user's symlink leads it to what is not that user's."""
    real = Path(os.path.realpath(path))
    whole = Path(path).absolute() if _is_root() else real
    for step in (whole, *whole.parents) if whole != real else ():
        with suppress(OSError):
            info = os.lstat(step)
            if stat.S_ISLNK(info.st_mode) and info.st_uid and info.st_uid != owner_of(real):
                raise UsageError(
                    f"{step} is a symlink of user {info.st_uid}, and root does not follow it to what is "
                    f"not that user's; if you mean {real}, name that"
                )
    return real


def is_at(fd: int, path: str) -> bool:
    """Whether an open folder has this path, with no symlink on the way."""
    try:
        return os.readlink(f"/proc/self/fd/{fd}") == path  # leaves no moment in which to swap a link in
    except FileNotFoundError:
        return os.path.realpath(path) == path


def _is_root() -> bool:
    return sys.platform == "linux" and os.geteuid() == 0


def _has_roots_rights() -> bool:
    return _is_root() and _libc().setfsuid(-1) == 0


def _nearest_real_folder(path: str) -> tuple[str, os.stat_result]:
    """Return the nearest folder at or above the path that exists, and that no symlink leads to."""
    path = os.path.abspath(path)
    while path != "/":
        with suppress(OSError):
            fd = os.open(path, os.O_PATH | os.O_DIRECTORY)
            try:
                if is_at(fd, path):
                    return path, os.fstat(fd)
            finally:
                os.close(fd)
        path = os.path.dirname(path) if path != "//" else "/"
    return path, os.stat(path)


@contextmanager
def _in_folder(folder: str, info: os.stat_result) -> Iterator[None]:
    if not (user := _who_trains_in(folder, info.st_uid)):
        yield
        return
    rights = _rights_of_user(user, info.st_gid, int(time.monotonic() // _GROUPS_KEPT_S))
    with _taking(rights):
        try:
            os.stat(folder)
        except PermissionError:
            # It lies below a folder such as /root, and its owner gets there through a container's mount.
            _take(rights._replace(ignores_modes=True))
        except OSError:
            pass
        yield


def _who_trains_in(folder: str, owner: int) -> int:
    """Return the folder's owner, unless the latest saves in it are another user's and closed to the owner.

    That is what a container's root leaves in a folder that a user has mounted for it.
    """
    saves = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if _NAMED_LIKE_A_SAVE.match(entry.name) and not entry.name.endswith(_NOTES):
                with suppress(FileNotFoundError):
                    saves.append(entry.stat(follow_symlinks=False))
    saves.sort(key=lambda info: (-info.st_mtime_ns, info.st_uid != owner))
    latest = list(takewhile(lambda info: info.st_uid != owner, saves))
    users = {info.st_uid for info in latest}
    is_closed = any(stat.S_ISDIR(info.st_mode) or not info.st_mode & stat.S_IROTH for info in latest)
    return users.pop() if len(users) == 1 and is_closed else owner


@functools.lru_cache(maxsize=256)
def _rights_of_user(user: int, folders_group: int, period: int) -> _Rights:
    """Look a user up, once in each `period`. One with no account gets the folder's group, if not root's."""
    try:
        account = pwd.getpwuid(user)
    except KeyError:
        return _Rights(user, folders_group or _NO_GROUP, ())
    return _Rights(user, account.pw_gid, tuple(os.getgrouplist(account.pw_name, account.pw_gid)))


@contextmanager
def _taking(rights: _Rights) -> Iterator[None]:
    _roots_rights()  # noted before the first change
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)
    before = _current()
    try:
        _take(rights)
        yield
    finally:
        _take(before)


@functools.cache
def _roots_rights() -> _Rights:
    return _current()


def _current() -> _Rights:
    libc = _libc()
    ignores_modes = bool(_capabilities()[1][0] & _CAP_DAC_OVERRIDE)
    return _Rights(libc.setfsuid(-1), libc.setfsgid(-1), tuple(os.getgroups()), ignores_modes)


def _take(rights: _Rights) -> None:
    """Change this thread's identity. Where the kernel refuses, as without CAP_SETUID, it stays as it is."""
    libc = _libc()
    libc.setfsuid(rights.user)
    if libc.setfsuid(-1) != rights.user:
        return
    libc.setfsgid(rights.group)
    if number := _SETGROUPS.get(os.uname().machine):
        groups = (ctypes.c_uint * len(rights.groups))(*rights.groups)
        libc.syscall(ctypes.c_long(number), ctypes.c_long(len(groups)), groups)
    header, sets = _capabilities()
    if bool(sets[0] & _CAP_DAC_OVERRIDE) != rights.ignores_modes:
        sets[0] ^= _CAP_DAC_OVERRIDE
        libc.capset(header, sets)


def _capabilities() -> "tuple[ctypes.Array[ctypes.c_uint32], ctypes.Array[ctypes.c_uint32]]":
    """Return the arguments of `capset` that change nothing. The sets begin with the effective ones."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)()
    _libc().capget(header, sets)
    return header, sets


@functools.cache
def _libc() -> ctypes.PyDLL:
    libc = ctypes.PyDLL(None)  # keeps the GIL, which these short calls would otherwise have to wait for
    libc.setfsuid.restype = libc.setfsgid.restype = ctypes.c_uint
    return libc


class _Importer:
    """Imports modules as root, whoever's rights the thread has. Python itself may lie in root's home."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if target or not is_acting_for_a_user():
            return None
        with own_rights():
            spec = importlib.util.find_spec(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Has another loader do its work as root."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        with own_rights():
            return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__spec__.loader = module.__loader__ = self._loader
        with own_rights():
            self._loader.exec_module(module)


_IMPORTER = _Importer()
