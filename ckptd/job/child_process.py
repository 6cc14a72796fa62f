"""Runs the trainer as a child, and passes signals on to it."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ckptd.commands.job_markers import MARKER, new_marker
from ckptd.job import orphan_killer
from ckptd.job.processes import JobProcesses
from ckptd.job.slurm_steps import send_signal

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED = (*_STOPPING, signal.SIGUSR1, signal.SIGUSR2)


class ChildProcess:
    """One launch of the trainer. Once it has ended, a signal to stop calls `on_late_signal` instead."""

    def __init__(self, path: Path, series: Sequence[str], on_late_signal: Callable[[int], object]) -> None:
        self.marker, self._series, self._on_late_signal = new_marker(path), series, on_late_signal
        self._child: subprocess.Popen[bytes] | None = None
        self._killer: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        self.processes = JobProcesses(self.marker, None)
        self.stop_signals: set[int] = set()  # those that came while it ran

    def start(self, command: Sequence[str], environment: dict[str, str]) -> None:
        for number in _FORWARDED:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._on_signal)
        # In a session of its own, so that a signal for the whole job does not end it first.
        self._killer = subprocess.Popen(
            [sys.executable, "-P", orphan_killer.__file__, self.marker, *self._series],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        # Launchers hand their trainers open descriptors, as MPI's do.
        self._child = subprocess.Popen(command, env=environment | {MARKER: self.marker}, close_fds=False)
        self.processes = JobProcesses(self.marker, self._child.pid)
        self._tell_killer(str(self._child.pid))
        for early in self._early:
            self._child.send_signal(early)

    def wait(self) -> int:
        """Return its exit code, which after a signal is 128 plus that signal's number."""
        assert self._child
        code = self._child.wait()
        return 128 - code if code < 0 else code

    def close(self) -> None:
        """Leave to themselves any of its processes that are still running."""
        self._tell_killer(orphan_killer.ENDED)
        if self._killer:
            self._killer.communicate()

    def _tell_killer(self, line: str) -> None:
        with suppress(OSError):
            if self._killer and self._killer.stdin:
                self._killer.stdin.write(f"{line}\n".encode())

    def _on_signal(self, number: int, _: object) -> None:
        if self._child and self._child.returncode is not None:
            if number in _STOPPING:
                self._on_late_signal(number)
            return
        if number in _STOPPING:
            self.stop_signals.add(number)
        if self._child is None:
            self._early.append(number)
        elif number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_the_foreground():
            with suppress(psutil.Error):
                send_signal(psutil.Process(self._child.pid), number)


def _is_in_the_foreground() -> bool:
    """Whether the terminal sends its Ctrl-C to the trainer too. A second one would cut its save short."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
