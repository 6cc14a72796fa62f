"""The marker by which the processes of a `ckptd exec` can be found on its host."""

import os
import re
from contextlib import suppress
from pathlib import Path

import psutil

MARKER = "CKPTD_EXEC_ID"


def new_marker(path: Path) -> str:
    """Return a value for `MARKER`. It has the job's path, so that jobs which share a run see each other."""
    return f"{os.getpid()}-{os.urandom(8).hex()}:{path}"


def exec_pid_of(marker: str) -> int | None:
    """Return the process id of the `exec` that has made this marker."""
    found = re.match(r"([0-9]{1,9})-", marker)
    return int(found[1]) if found else None


def is_job_at(marker: str, path: Path) -> bool:
    """Whether the marker is that of a job at, above or below `path`."""
    own = Path(marker.partition(":")[2])
    return ":" in marker and (path.is_relative_to(own) or own.is_relative_to(path))


def is_any_job_at(path: Path, other_than: str | None = None) -> bool:
    """Whether a process of any `ckptd exec` at, above or below `path` is running on this host."""
    return any(is_job_at(marker, path) for marker in markers().values() if marker != other_than)


def markers() -> dict[psutil.Process, str]:
    """Return the other processes on this host that have a marker, each with its marker."""
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and (marker := process.environ().get(MARKER)):
                found[process] = marker
    return found
