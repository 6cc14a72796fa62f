"""Keeps a new trainer from starting beside one that a killed `ckptd exec` has left on this host."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ckptd.commands.job_markers import exec_pid_of, is_job_at, markers
from ckptd.errors import TryAgain
from ckptd.events import log
from ckptd.job import orphan_killer
from ckptd.job.processes import DYING_S, JobProcesses, is_alive

_POLL_S = 0.05
_KILLER = os.path.basename(orphan_killer.__file__)


def wait_for_old_trainers(path: Path, command: Sequence[str]) -> None:
    """Return once none is left at, above or below `path`. Raises TryAgain if one cannot be ended."""
    if killers := _orphan_killers_at_work(path):
        log.info(f"waiting for the trainer of an earlier `ckptd exec` in {path}, which was killed")
        deadline = time.monotonic() + orphan_killer.GRACE_S + DYING_S
        while any(map(is_alive, killers)):
            if time.monotonic() > deadline:
                raise _still_running(path)
            time.sleep(_POLL_S)
    # The killer may have been killed too. What else a job has left running is meant to go on.
    for process, marker in markers().items():
        if is_job_at(marker, path) and _has_lost_its_exec(process, marker) and _runs(process, command):
            log.info(f"ending process {process.pid}, the trainer of an earlier `ckptd exec` that was killed")
            if not JobProcesses(marker, process.pid).end(orphan_killer.GRACE_S):
                raise _still_running(path)


def _still_running(path: Path) -> TryAgain:
    return TryAgain(
        f"the trainer of an earlier `ckptd exec` in {path} outlasts SIGKILL, so no other is started"
    )


def _orphan_killers_at_work(path: Path) -> list[psutil.Process]:
    killers = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            match process.cmdline():
                case [_, "-P", script, marker, *_] if os.path.basename(script) == _KILLER:
                    if is_job_at(marker, path) and _has_lost_its_exec(process, marker):
                        killers.append(process)
    return killers


def _has_lost_its_exec(process: psutil.Process, marker: str) -> bool:
    """Whether the `exec` that made the marker is gone. In another container, its id would mean nothing."""
    try:
        is_in_sight = os.readlink(f"/proc/{process.pid}/ns/pid") == os.readlink("/proc/self/ns/pid")
    except OSError:
        return False
    if not (is_in_sight and (pid := exec_pid_of(marker))):
        return False
    try:
        parent = psutil.Process(pid)
        # A process that is younger than its supposed child has only been given the same id.
        return not is_alive(parent) or parent.create_time() > process.create_time()
    except psutil.NoSuchProcess:
        return True


def _runs(process: psutil.Process, command: Sequence[str]) -> bool:
    """Whether it was started with this command, perhaps by an interpreter and with a resume flag."""
    with suppress(psutil.Error):
        words = process.cmdline()
        return any(
            os.path.basename(word) == os.path.basename(command[0])
            and words[at + 1 : at + len(command)] == list(command[1:])
            for at, word in enumerate(words)
        )
    return False
