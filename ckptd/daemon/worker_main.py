"""Runs a worker process, which performs the tasks that come over its socket, at low priority."""

import gc
import logging
import resource
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from ckptd.daemon.resources import lower_priority
from ckptd.engine.background import perform_in_background
from ckptd.model.tasks import Task, TaskResult

_REPORT_BYTES = 4 << 20
_REPORT_S = 0.5
_SHARE_OF_THE_CONTAINER = 0.6


class _Cancelled(BaseException):
    """The daemon has cancelled the task. It is a BaseException so that no task catches it."""


class _Progress:
    """Reports progress and waits for the daemon's answer, which is how the daemon throttles and cancels."""

    def __init__(self, daemon: Connection) -> None:
        self._daemon, self._bytes, self._reported = daemon, 0, time.monotonic()

    def __call__(self, size: int) -> None:
        self._bytes += size
        if self._bytes >= _REPORT_BYTES or time.monotonic() - self._reported > _REPORT_S:
            self._daemon.send(self.take_unreported())
            goes_on = self._daemon.recv()
            self._reported = time.monotonic()
            if not goes_on:
                raise _Cancelled

    def take_unreported(self) -> int:
        """Return the number of bytes read since the last report."""
        size, self._bytes = self._bytes, 0
        return size


class _ForwardingHandler(logging.Handler):
    """Sends the worker's log messages to the daemon."""

    def __init__(self, daemon: Connection) -> None:
        super().__init__()
        self._daemon = daemon

    def emit(self, record: logging.LogRecord) -> None:
        self._daemon.send(record.getMessage())


def serve(daemon: Connection) -> None:
    """Perform batches of tasks until the connection closes.

    Each is answered with the results up to any cancellation, and the bytes not yet reported.
    """
    logging.getLogger("ckptd").addHandler(_ForwardingHandler(daemon))
    while True:
        batch, ray = daemon.recv()
        progress, results = _Progress(daemon), []
        with suppress(_Cancelled):
            for task in batch:
                results.append(_perform(task, progress, ray))
        daemon.send((results, progress.take_unreported()))
        gc.collect(0)  # a few objects in a cycle can hold on to a large task


def _perform(task: Task, progress: _Progress, ray: str | None) -> TaskResult:
    try:
        return perform_in_background(task, progress, ray)
    except MemoryError:
        return TaskResult(error="it needs more memory than ckptd may use")
    except Exception as error:
        return TaskResult(error=f"{type(error).__name__}: {error}; please report this as a bug")


def _limit_memory() -> None:
    """Fail a task that is too large for the container, where running out of memory would kill all of it."""
    with suppress(OSError, ValueError):
        group = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().partition("0::")[2].strip())
        if (group / "memory.oom.group").read_text().strip() == "1":
            limit = int(int((group / "memory.max").read_text()) * _SHARE_OF_THE_CONTAINER)
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


if __name__ == "__main__":
    gc.set_threshold(100_000)  # a pickle makes many objects and next to no cycles
    lower_priority(psutil.Process())
    _limit_memory()
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
