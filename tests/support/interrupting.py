"""Kills this process, or fills its disk, at a chosen change to the filesystem."""

import builtins
import errno
import io
import os
import signal
import sys

_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink"}


def interrupt_at(position, fault):
    """Counts each creation, write, rename and unlink. ENOSPC stays on until something has been unlinked."""
    left, is_full = position, False

    def change(kind):
        nonlocal left, is_full
        left -= 1
        if left == -1 and fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if left == -1 or (is_full and kind == "write"):
            is_full = True
            raise OSError(errno.ENOSPC, "No space left on device")
        is_full = is_full and kind != "os.remove"

    def audit(event, arguments):
        is_creation = (
            event == "open" and arguments[2] & os.O_CREAT and isinstance(arguments[0], str | os.PathLike)
        )
        if event in _CHANGES or is_creation:
            change("write" if event in ("open", "os.mkdir") else event)

    def open_and_write(file, mode="r", *rest, **options):
        opened = real_open(file, mode, *rest, **options)
        if set(mode) & set("wx+"):
            change("write")
        return opened

    real_open = io.open
    builtins.open = io.open = open_and_write
    os.fsync = lambda fd: change("write")
    sys.addaudithook(audit)
    return lambda: left < 0
