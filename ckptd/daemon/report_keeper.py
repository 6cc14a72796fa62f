"""Keeps `report_file` current. A process of its own makes it, so that a long walk holds up no other work."""

import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from ckptd.config.settings import Settings
from ckptd.daemon.resources import lower_priority
from ckptd.model.problems import Problem, ProblemCode

# The pause is this many times as long as the last report took, which bounds its share of the machine.
_PAUSE_FACTOR = 20
_LONGEST_S = 6 * 3600.0


class _Making(NamedTuple):
    process: subprocess.Popen[bytes]
    errors: IO[bytes]
    file: Path
    began: float


class ReportKeeper:
    """Runs `ckptd report` with the daemon's own paths and flags, which are `arguments`."""

    def __init__(self, arguments: Sequence[str] | None) -> None:
        self._arguments = arguments
        self._making: _Making | None = None
        self._due = -math.inf
        self.problem: Problem | None = None

    def tend(self, settings: Settings) -> bool:
        """Start a report if one is due, or note how the last has ended. Return whether one is under way."""
        if making := self._making:
            if time.monotonic() > making.began + _LONGEST_S:
                making.process.kill()
            if making.process.poll() is not None:
                self._collect(making, settings.rescan)
        elif not settings.report_file or self._arguments is None:
            self.problem = None
        elif time.monotonic() >= self._due:
            self._start(settings.report_file, self._arguments, settings.rescan)
        return self._making is not None

    def renew(self) -> None:
        """Give up a report that is under way, and have the next start at once."""
        self.close()
        self._due = -math.inf

    def close(self) -> None:
        if making := self._making:
            making.process.kill()
            with suppress(subprocess.TimeoutExpired):  # it may hang on a mount
                making.process.wait(1)
            making.errors.close()
            self._making = None

    def _start(self, file: Path, arguments: Sequence[str], rescan: float) -> None:
        command = [sys.executable, "-P", "-m", "ckptd", "report", f"--output={file}", *arguments]
        try:
            errors = tempfile.TemporaryFile()  # noqa: SIM115
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=errors
            )
        except OSError as error:
            self.problem, self._due = _failure(file, str(error)), time.monotonic() + rescan
            return
        with suppress(psutil.Error):
            lower_priority(psutil.Process(process.pid))
        self._making = _Making(process, errors, file, time.monotonic())

    def _collect(self, making: _Making, rescan: float) -> None:
        making.errors.seek(0)
        said = making.errors.read().decode(errors="replace").strip().splitlines()
        why = said[-1].removeprefix("ckptd: ") if said else f"it has ended with {making.process.returncode}"
        self.problem = _failure(making.file, why) if making.process.returncode else None
        now = time.monotonic()
        self._due = now + max(rescan, min(_LONGEST_S, _PAUSE_FACTOR * (now - making.began)))
        self.close()


def _failure(file: Path, why: str) -> Problem:
    fix = "correct that, or choose another `report_file`; the runs are looked after all the same"
    return Problem(ProblemCode.REPORT_FAILED, str(file), f"is not kept current: {why}", fix)
