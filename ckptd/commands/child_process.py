"""Runs the trainer as a child, and passes signals on to it."""

import os
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress

_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class ChildProcess:
    """Once the trainer has ended, a request to stop calls `hurry` instead."""

    def __init__(self, hurry: Callable[[], object]) -> None:
        self._hurry = hurry
        self._child: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        self.was_terminated = False

    def start(self, command: Sequence[str], environment: dict[str, str]) -> None:
        for number in _FORWARDED:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._on_signal)
        # Launchers hand their trainers open descriptors, as MPI's do.
        self._child = subprocess.Popen(command, env=environment, close_fds=False)
        for early in self._early:
            self._child.send_signal(early)

    def wait(self) -> int:
        assert self._child
        return self._child.wait()

    def _on_signal(self, number: int, _: object) -> None:
        self.was_terminated |= number == signal.SIGTERM and not (
            self._child and self._child.returncode is not None
        )
        if self._child is None:
            self._early.append(number)
        elif self._child.returncode is not None:
            if number in (signal.SIGTERM, signal.SIGINT):
                self._hurry()
        elif number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_the_foreground():
            with suppress(ProcessLookupError):
                os.kill(self._child.pid, number)


def _is_in_the_foreground() -> bool:
    """Then the terminal has sent its Ctrl-C to the trainer too, and a second one would cut its save short."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
