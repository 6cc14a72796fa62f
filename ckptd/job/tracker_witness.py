"""Records which W&B runs and MLflow stores a trainer uses, in the folder that it saves into."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote

from ckptd.catalog.run import Run
from ckptd.job.processes import JobProcesses
from ckptd.resume.open_files import open_files
from ckptd.scores.trackers.paths import parse_tracker_path, stores_in

_LONGEST_PAUSE_S = 60.0


class TrackerWitness:
    """Watches one launch. It looks often at first, and less often as the launch goes on."""

    def __init__(self) -> None:
        self._began = self._next_look = time.monotonic()
        self._seen: set[str] = set()  # as `scores` would name them
        self._recorded: set[str] = set()

    @property
    def has_news(self) -> bool:
        return self._seen != self._recorded

    def look(self, processes: JobProcesses) -> bool:
        """Note what the trainer has open, unless it is too soon. Return whether it has looked."""
        if (now := time.monotonic()) < self._next_look:
            return False
        self._next_look = now + min((now - self._began) / 20, _LONGEST_PAUSE_S)
        paths = (path for process in processes.find() for _, path in open_files(process.pid))
        self._seen.update(os.path.dirname(path) for path in paths if _is_wandb_log(path))
        self._seen.update(_mlflow_stores())
        return True

    def record(self, run: Run) -> None:
        with suppress(OSError):
            run.try_flush(create=True)
            if not run.cache.records.error:
                run.state.add_witnessed(os.path.relpath(path, run.path) for path in self._seen)
                self._recorded = set(self._seen)


def _is_wandb_log(path: str) -> bool:
    return path.endswith(".wandb") and bool((log := parse_tracker_path(path)) and log.ids)


def _mlflow_stores() -> Iterator[str]:
    """Yield the local stores that MLflow may use here. Its runs must still name their folder."""
    scheme, colon, rest = os.environ.get("MLFLOW_TRACKING_URI", "").partition(":")
    given = {"sqlite": rest.removeprefix("///"), "file": unquote(rest.removeprefix("//"))}
    path = given.get(scheme, "") if colon else scheme
    if os.path.exists(path) and parse_tracker_path(path):
        yield os.path.realpath(path)
    with suppress(OSError):
        yield from (found.store for found, _ in stores_in(os.getcwd()) if found.kind != "wandb")
