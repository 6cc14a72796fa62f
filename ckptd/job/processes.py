"""Finds and ends a trainer's processes, by a marker in their environment and by their parents."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from ckptd.commands.job_markers import markers
from ckptd.job.slurm_steps import is_srun, is_task_of_another_step, send_signal

_POLL_S = 0.05
# A process that has had SIGKILL may take this long to free its GPU or its memory.
DYING_S = 60.0


class JobProcesses:
    """The processes of one launch of a trainer."""

    def __init__(self, marker: str, pid: int | None) -> None:
        self._marker = marker
        self._known: set[psutil.Process] = set()
        with suppress(psutil.Error):
            self._known = {psutil.Process(pid)} if pid else set()

    def follow(self) -> None:
        """Remember the descendants as they are now, since one may lose both its parent and the marker."""
        known = set(filter(is_alive, self._known))
        for process in list(known):
            with suppress(psutil.Error):
                if process.parent() not in known:
                    known.update(process.children(recursive=True))
        self._known = known

    def find(self) -> set[psutil.Process]:
        self._known = self._known | {
            process for process, marker in markers().items() if marker == self._marker
        }
        self.follow()
        return set(filter(is_alive, self._known))

    def end(self, grace: float, is_hurried: Callable[[], bool] = lambda: False) -> bool:
        """Send them SIGTERM from the top down, and SIGKILL after `grace` s. Return whether they are gone."""
        deadline, asked = time.monotonic() + grace, set[psutil.Process]()
        found = self.find()
        while found and time.monotonic() < deadline + DYING_S:
            is_over = time.monotonic() >= deadline or is_hurried()
            for process in self.find() if is_over else _leaders(found) - asked:
                asked.add(process)
                with suppress(psutil.Error):
                    send_signal(process, signal.SIGKILL if is_over else signal.SIGTERM)
                    process.resume()  # a stopped process would not see it
            time.sleep(_POLL_S)
            found = set(filter(is_alive, found)) or self.find()
        return not found


def _leaders(processes: set[psutil.Process]) -> set[psutil.Process]:
    """Return those that serve no other. A trainer cannot save without its data loaders, or its `tee`."""
    pids, tops = {process.pid for process in processes}, set()
    for process in processes:
        with suppress(psutil.Error):
            if process.ppid() not in pids:
                tops.add(process)
    if any(map(is_srun, processes)):
        tops = {process for process in tops if not is_task_of_another_step(process)}
    outputs = {_target_of(process, 1) for process in processes} - {None}
    return {top for top in tops if _target_of(top, 0) not in outputs} or tops


def _target_of(process: psutil.Process, descriptor: int) -> str | None:
    """Return the pipe that a descriptor leads to, if it does."""
    with suppress(OSError):
        if (target := os.readlink(f"/proc/{process.pid}/fd/{descriptor}")).startswith("pipe:"):
            return target
    return None


def is_alive(process: psutil.Process) -> bool:
    try:
        # A main thread is a zombie while the others are still ending.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False
