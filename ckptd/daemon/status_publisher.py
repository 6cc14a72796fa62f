"""Publishes the daemon's status."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ckptd.config.settings import Settings
from ckptd.errors import UsageError
from ckptd.events import log_event
from ckptd.model.findings import State
from ckptd.model.problems import Problem
from ckptd.model.status import Status
from ckptd.store import documents
from ckptd.store.status_file import StatusWriter, default_path
from ckptd.units import format_count, format_size

if TYPE_CHECKING:
    from ckptd.daemon.metrics import MetricsExporter


class _Server(NamedTuple):
    """The running metrics server."""

    address: tuple[str, int]
    stop: Callable[[], None]


class StatusPublisher:
    """Sends each status to the status file, the metrics file and the metrics port, and logs problems."""

    def __init__(self, use_files: bool, use_default: bool) -> None:
        self._use_files, self._use_default = use_files, use_default
        self.status: Status | None = None
        self._writer: StatusWriter | None = None
        self._encoder = documents.QuickEncoder()
        self._metrics_file: Path | None = None
        self._listening: _Server | None = None
        self._logged: dict[tuple[str, str], str] = {}
        self._unwritable: set[Path] = set()

    @cached_property
    def _metrics(self) -> "MetricsExporter":
        # Imported here, so that a daemon without metrics starts sooner.
        from ckptd.daemon.metrics import MetricsExporter

        return MetricsExporter(lambda: self.status)

    def configure(self, settings: Settings) -> None:
        """Apply the settings for the files and the port. If it raises UsageError, nothing has changed."""
        if not self._use_files:
            return
        old = self._listening
        if settings.listen != (old.address if old else None):
            self._listening = self._start_server(settings.listen) if settings.listen else None
            if old:
                old.stop()
        path = settings.status_file or (default_path() if self._use_default else None)
        if self._writer and self._writer.path != path:
            self._writer.close()
            self._writer = None
        if path and not self._writer:
            self._writer = StatusWriter(path)
        self._metrics_file = settings.metrics_file

    def publish(self, status: Status) -> None:
        self.status = status
        if writer := self._writer:
            self._attempt(writer.path, lambda: writer.write(self._encoder.encode(status)))
        if file := self._metrics_file:
            self._attempt(file, lambda: self._metrics.write(file))
        self._log(status.problems, is_last=status.state == "stopped")

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        if self._listening:
            self._listening.stop()

    def _start_server(self, address: tuple[str, int]) -> _Server:
        try:
            return _Server(address, self._metrics.serve(*address))
        except OSError as error:
            raise UsageError(f"listen: cannot serve metrics on {address}: {error.strerror}") from None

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
            key = problem.code, problem.path
            self._logged[key] = before.get(key, problem.message)
            if key not in before or (is_last and before[key] != problem.message):
                message = f"{problem.code}: {problem.message}. Fix: {problem.fix}"
                log_event("problem", problem.path, message, warning=True, code=problem.code)


def summary_of(status: Status) -> str:
    """Return the rest of a line that starts with "finished" or "stopped"."""
    states = sum((Counter(run.states) for run in status.runs), Counter[str]())
    deleted = sum(volume.deleted for volume in status.volumes)
    freed = sum(volume.deleted_bytes for volume in status.volumes)
    others = ", ".join(f"{count} {state}" for state, count in states.most_common() if state != State.GOOD)
    left = f"{format_count(states.total(), 'save')} in {format_count(len(status.runs), 'run')}"
    problems = format_count(len(status.problems), "problem") if status.problems else "no problems"
    none = "no save" if freed else "nothing"
    gone = format_count(deleted, "save") if deleted else none
    gone += f" ({format_size(freed)} freed)" if freed else ""
    return f"with {problems}: deleted {gone}, and left {left}" + (f" ({others})" if others else "")


def what_the_trash_holds(status: Status) -> str | None:
    if not (count := sum(volume.trash_saves for volume in status.volumes)):
        return None
    size = format_size(sum(volume.trash_bytes for volume in status.volumes))
    return (
        f"holds {format_count(count, 'save')} ({size}); `ckptd undelete RUN` brings them back. "
        "To free their room now, remove RUN/.ckptd/trash, or add `--set trash=0s` to this command"
    )
