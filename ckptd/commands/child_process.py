"""Runs the trainer as a child, and passes signals on to it."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from ckptd.commands import orphan_killer

_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class ChildProcess:
    """The trainer's process. Once it has ended, a request to stop calls `hurry` instead."""

    def __init__(self, hurry: Callable[[], object]) -> None:
        self._hurry = hurry
        self._child: subprocess.Popen[bytes] | None = None
        self._killer: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        self.was_terminated = False

    def start(self, command: Sequence[str], environment: dict[str, str]) -> None:
        for number in _FORWARDED:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._on_signal)
        job = os.urandom(8).hex()
        # In a session of its own, so that a signal for the whole job does not end it first.
        self._killer = subprocess.Popen(
            [sys.executable, "-P", orphan_killer.__file__, job],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        # Launchers hand their trainers open descriptors, as MPI's do.
        self._child = subprocess.Popen(
            command, env=environment | {orphan_killer.MARKER: job}, close_fds=False
        )
        self._tell_killer(str(self._child.pid))
        for early in self._early:
            self._child.send_signal(early)

    def wait(self) -> int:
        assert self._child
        code = self._child.wait()
        self._tell_killer(orphan_killer.ENDED)
        if self._killer:
            self._killer.communicate()
        return code

    def _tell_killer(self, line: str) -> None:
        with suppress(OSError):
            if self._killer and self._killer.stdin:
                self._killer.stdin.write(f"{line}\n".encode())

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
    """Whether the terminal sends its Ctrl-C to the trainer too. A second one would cut its save short."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
