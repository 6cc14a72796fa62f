"""Publishes the daemon's status."""

from collections.abc import Callable
from pathlib import Path

from ckptd.config.settings import Settings
from ckptd.daemon.metrics import MetricsExporter
from ckptd.engine.events import log_event
from ckptd.errors import UsageError
from ckptd.model.problems import Problem
from ckptd.model.status import Status
from ckptd.store import documents
from ckptd.store.status_file import StatusWriter, default_path


class StatusPublisher:
    """Sends each status to the status file, the metrics file and the metrics port, and logs problems."""

    def __init__(self, use_files: bool, use_default: bool) -> None:
        self._use_files, self._use_default = use_files, use_default
        self.status: Status | None = None
        self._metrics = MetricsExporter(lambda: self.status)
        self._writer: StatusWriter | None = None
        self._metrics_file: Path | None = None
        self._listening: tuple[tuple[str, int], Callable[[], None]] | None = None
        self._logged: dict[tuple[str, str], str] = {}
        self._unwritable: set[Path] = set()

    def configure(self, settings: Settings) -> None:
        """Apply the settings for the files and the port. If it raises UsageError, nothing has changed."""
        if not self._use_files:
            return
        old = self._listening
        if settings.listen != (old[0] if old else None):
            try:
                self._listening = (
                    (settings.listen, self._metrics.serve(*settings.listen)) if settings.listen else None
                )
            except OSError as error:
                raise UsageError(
                    f"listen: cannot serve metrics on {settings.listen}: {error.strerror}"
                ) from None
            if old:
                old[1]()
        path = settings.status_file or (default_path() if self._use_default else None)
        if self._writer and self._writer.path != path:
            self._writer.close()
            self._writer = None
        self._writer = self._writer or (StatusWriter(path) if path else None)
        self._metrics_file = settings.metrics_file

    def publish(self, status: Status) -> None:
        self.status = status
        if writer := self._writer:
            self._attempt(writer.path, lambda: writer.write(documents.encode(status)))
        if file := self._metrics_file:
            self._attempt(file, lambda: self._metrics.write(file))
        self._log(status.problems, is_last=status.state == "stopped")

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        if self._listening:
            self._listening[1]()

    def _attempt(self, path: Path, write: Callable[[], None]) -> None:
        """Call `write`, and log a failure only once until the file can be written again."""
        try:
            write()
            self._unwritable.discard(path)
        except OSError as error:
            if path not in self._unwritable:
                log_event(
                    "problem",
                    path,
                    f"cannot be written: {error.strerror}. Fix: choose another file",
                    warning=True,
                )
            self._unwritable.add(path)

    def _log(self, problems: tuple[Problem, ...], is_last: bool) -> None:
        """Log each new problem.

        Figures in a message may change at every pass, so a changed message is logged again only at exit.
        """
        before, self._logged = self._logged, {}
        for problem in problems:
            logged = self._logged[problem.code, problem.path] = before.get(
                (problem.code, problem.path), problem.message
            )
            if (problem.code, problem.path) not in before or (is_last and logged != problem.message):
                log_event(
                    "problem",
                    problem.path,
                    f"{problem.code}: {problem.message}. Fix: {problem.fix}",
                    True,
                    code=problem.code,
                )
