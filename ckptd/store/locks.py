"""Locks on ckptd's own files. The kernel releases them when a process dies, and every wait ends."""

import errno
import fcntl
import logging
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from ckptd.formats import limits
from ckptd.formats.small import read_small
from ckptd.formats.window import opened
from ckptd.rights import rights_of
from ckptd.store.state import StateFolder
from ckptd.store.volumes import filesystem_of

OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT)
# How long a command waits for a holder that shows no progress.
PATIENCE_S = 10.0
_NO_LOCKS_HERE = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_POLL_S = 0.01
_TELL_AFTER_S = 2.0
_BEAT_S = 1.0

log = logging.getLogger("ckptd")


class LockBusy(OSError):
    """Another process has the lock."""


class Lock:
    """An exclusive lock on a file, which is made if need be. Raises LockBusy.

    It gives up after `patience` seconds. With `follows_beats`, these count from the holder's last `beat`.
    """

    def __init__(self, path: Path, patience: float = 0.0, follows_beats: bool = True) -> None:
        self.path, self._beaten = path, 0.0
        with rights_of(path.parent):
            self.fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            self._acquire(patience, follows_beats)
        except BaseException:
            os.close(self.fd)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def beat(self) -> None:
        """Show those who wait that the holder is making progress."""
        if time.monotonic() > self._beaten + _BEAT_S:
            self._beaten = time.monotonic()
            with suppress(OSError):
                os.utime(self.fd)

    def sign(self, text: str) -> None:
        """Leave a text in the file for those who find it locked."""
        with suppress(OSError):
            if signature_in(self.path) != text:
                os.ftruncate(self.fd, 0)
                os.pwrite(self.fd, text.encode(), 0)

    def is_intact(self) -> bool:
        """Whether the file is still in place. If not, another process could lock a new one of that name."""
        try:
            return os.path.samestat(os.fstat(self.fd), os.stat(self.path))
        except OSError:
            return False

    def release(self) -> None:
        os.close(self.fd)

    def _acquire(self, patience: float, follows_beats: bool) -> None:
        began = last_beat = time.monotonic()
        seen, has_told = None, False
        while True:
            with suppress(BlockingIOError):
                return _try_to_lock(self.fd, self.path)
            if patience and follows_beats and (stamp := _stamp(self.path)) != seen:
                seen, last_beat = stamp, time.monotonic()
            if time.monotonic() >= last_beat + patience:
                raise LockBusy(errno.EBUSY, f"{self._holder()} holds it", str(self.path))
            if not has_told and time.monotonic() > began + _TELL_AFTER_S:
                has_told = True
                log.warning(f"waiting for {self._holder()}, which holds {self.path}")
            time.sleep(_POLL_S * (10 if has_told else 1))

    def _holder(self) -> str:
        return signature_in(self.path) or "another ckptd process"


def _try_to_lock(fd: int, path: Path) -> None:
    """Raise BlockingIOError if another has the lock."""
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    # On GPFS, flock ends at the node and only record locks reach the cluster. Unlike a classic record
    # lock, one on the open file outlasts this process's closing of another descriptor for that file.
    if filesystem_of(path).kind == "gpfs":
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))


def signature_in(path: Path) -> str:
    """Return what the last holder of a lock has left in its file."""
    try:
        return read_small(path, limits.LOCK_BYTES).decode(errors="replace")
    except OSError:
        return ""


def _stamp(path: Path) -> int | None:
    """Return the mtime of the file as newly opened, since that makes an NFS client ask the server."""
    with suppress(OSError), opened(path) as fd:
        return os.fstat(fd).st_mtime_ns
    return None


def work_lock(path: Path) -> Lock:
    """Lock a piece of work that several processes may want done, so that one does it and the others wait."""
    lock = Lock(path, PATIENCE_S)
    lock.sign(f"process {os.getpid()} on {socket.gethostname()}")
    return lock


@contextmanager
def move_lock(state: StateFolder, is_daemon: bool = False) -> Iterator[Callable[[], None]]:
    """Lock the moving of a run's checkpoints, and yield the call that shows progress. Raises LockBusy.

    Whoever has it knows that any deletion marker it finds was left by a crash. The daemon has other runs
    to look after, so it hardly waits. Root has the rights of the run's owner until the lock is released.
    """
    patience = 0.5 if is_daemon else PATIENCE_S
    with rights_of(state.run), ExitStack() as held:
        beat: Callable[[], None] = lambda: None  # noqa: E731
        try:
            state.create()
            beat = held.enter_context(Lock(state.path / "mover.lock", patience, not is_daemon)).beat
        except OSError as error:
            if error.errno not in (*OUT_OF_SPACE, *_NO_LOCKS_HERE):
                raise
        held.enter_context(_host_lock(state.run, patience))
        yield beat


@contextmanager
def _host_lock(run: Path, patience: float) -> Iterator[None]:
    """Lock a run against this host's other processes by a name in the kernel, which needs no free space."""
    info, deadline = os.stat(run), time.monotonic() + patience
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as name:
        while True:
            try:
                name.bind(f"\0ckptd-mover-{info.st_dev}-{info.st_ino}")
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    break  # this system has no such names
                if time.monotonic() > deadline:
                    raise LockBusy(
                        errno.EBUSY, "another ckptd process is moving its saves", str(run)
                    ) from None
                time.sleep(_POLL_S)
        yield
