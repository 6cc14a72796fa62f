"""The status file. Its writer keeps it locked, so a reader on the same host knows at once if it has died."""

import fcntl
import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ckptd.formats import limits
from ckptd.units import format_size

_FIELDS = {"schema", "state", "updated", "stale_after_s", "daemon", "host", "volumes", "runs", "problems"}


class StatusSnapshot(NamedTuple):
    """The status file as a reader found it."""

    document: dict[str, Any]
    is_locked: bool
    age: float

    @property
    def why_dead(self) -> str | None:
        if self.document["state"] == "stopped":
            return "ckptd has stopped"
        if not self.is_locked and self.document.get("kernel") == kernel_id():
            return "ckptd has died: no process holds its status file"
        if self.age > self.document["stale_after_s"]:
            return f"ckptd has died or hangs: it last reported {self.age:.0f} s ago"
        return None


def default_path() -> Path:
    """Return the default status file. It is not in XDG_RUNTIME_DIR, which cron and batch jobs lack."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "ckptd", f"status-{socket.gethostname()}.json")


def kernel_id() -> str:
    """Return an id that all containers of one host share, as they share their locks."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def read_status(path: Path) -> StatusSnapshot:
    """Read the status file. Raises OSError or ValueError."""
    while True:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > limits.JSON_BYTES:
                raise ValueError(f"it is larger than the limit of {format_size(limits.JSON_BYTES)}")
            document = json.load(file)
            is_locked = _is_locked(file.fileno())
            # The writer lets go of a version once it has put the next in its place.
            if is_locked or os.path.samestat(os.fstat(file.fileno()), path.stat()):
                break
    if not isinstance(document, dict) or not document.keys() >= _FIELDS:
        raise ValueError("it is not a ckptd status file")
    return StatusSnapshot(document, is_locked, time.time() - document["updated"])


def _is_locked(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:  # where locks do not work at all, only the age can tell
        return True
    return False


class StatusWriter:
    """Writes the status file, and keeps it locked."""

    def __init__(self, path: Path) -> None:
        self.path, self._is_at_default_path = path, path == default_path()
        self._fd: int | None = None

    def write(self, content: bytes) -> None:
        """Replace the file. Raises BlockingIOError if another live daemon reports to it."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # It names runs that may be private. Whoever chooses another place also chooses its readers.
        if self._is_at_default_path:
            with suppress(OSError):  # some filesystems have one mode for all files
                self.path.parent.chmod(0o700)
        self._check_it_is_ours()
        temporary = self.path.with_name(f".{self.path.name}.{os.getpid()}")
        fd = os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o666)
        try:
            with open(fd, "wb", closefd=False) as file:
                file.write(content)
            with suppress(OSError):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.replace(temporary, self.path)
        except OSError:
            os.close(fd)
            temporary.unlink(missing_ok=True)
            raise
        self.close()
        self._fd = fd

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = None

    def _check_it_is_ours(self) -> None:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            if self._fd is None or not os.path.samestat(os.fstat(self._fd), os.fstat(file.fileno())):
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError as error:
                    raise BlockingIOError(error.errno, "another ckptd reports to it") from None
                except OSError:
                    return
