"""Advisory locks. The kernel releases them when a process dies, so none can go stale."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ckptd.store.state import StateFolder

OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT)


class Lock:
    """Raises BlockingIOError if another process has it and `wait` is false."""

    def __init__(self, path: Path, wait: bool = False) -> None:
        self.path = path
        is_folder = path.is_dir()
        self.fd = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BaseException:
            os.close(self.fd)
            raise

    def is_intact(self) -> bool:
        """False once the file is gone or replaced, since another process could then lock the new one."""
        try:
            return os.path.samestat(os.fstat(self.fd), os.stat(self.path))
        except OSError:
            return False

    def release(self) -> None:
        os.close(self.fd)


def lock_as_owner(state: StateFolder) -> Lock:
    state.create()
    return Lock(state.path / "owner.lock")


@contextmanager
def move_lock(state: StateFolder) -> Iterator[None]:
    """Held while members move. Whoever has it knows that any mark it finds was left by a crash."""
    with ExitStack() as held:
        try:
            held.callback(Lock(state.run, wait=True).release)  # needs no space, but may not reach other hosts
        except OSError as error:
            if error.errno not in (errno.EBADF, errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
        try:
            state.create()
            held.callback(Lock(state.path / "mover.lock", wait=True).release)
        except OSError as error:
            if error.errno not in (*OUT_OF_SPACE, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
        yield


@contextmanager
def verify_lock(state: StateFolder) -> Iterator[None]:
    """Lets many nodes that resume at once share one reading. Without the lock, each reads for itself."""
    with ExitStack() as held:
        with suppress(OSError):
            held.callback(Lock(state.path / "verifier.lock", wait=True).release)
        yield
