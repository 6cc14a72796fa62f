"""A `wandb` folder, with a folder for each start of a run."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ckptd.formats.defects import Defect
from ckptd.formats.wandb_log import WandbHead, WandbLog, read_head
from ckptd.scores.names import is_score
from ckptd.scores.trackers.output_folders import output_folders
from ckptd.scores.trackers.paths import WANDB_RUN
from ckptd.scores.trackers.store import Store, TrackerRun, folders_in


class WandbStore(Store):
    """Reads the start of each run's log, until that has reached its first row."""

    tracker = "W&B"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # By folder: the run, and the log's size and time unless its head is whole.
        self._known: dict[str, tuple[TrackerRun, object]] = {}

    def _list(self) -> Iterator[TrackerRun]:
        known, self._known = self._known, {}
        for name in folders_in(self.path):
            if match := WANDB_RUN.fullmatch(name):
                with suppress(FileNotFoundError):  # it has no log yet
                    self._known[name] = self._read(f"{self.path}/{name}", match["id"], known.get(name))
        return (run for run, _ in self._known.values())

    def open(self, run: TrackerRun) -> WandbLog:
        return WandbLog(Path(_log_of(run.path, run.id)), is_score)

    def _last_row_time(self, run: TrackerRun) -> float:
        return os.stat(_log_of(run.path, run.id)).st_mtime

    def _read(
        self, folder: str, run_id: str, known: tuple[TrackerRun, object] | None
    ) -> tuple[TrackerRun, object]:
        if known and known[1] is None:
            return known
        head, defect, changed, stamp = WandbHead(), None, 0.0, (0, 0)
        try:
            info = os.stat(_log_of(folder, run_id))
            changed, stamp = info.st_mtime, (info.st_size, info.st_ctime_ns)
            if known and known[1] == stamp:
                return known
            head = read_head(_log_of(folder, run_id))
        except FileNotFoundError:
            raise
        except OSError as error:
            defect = f"cannot be read: {error.strerror}"
        except Defect as error:
            defect = str(error)
        folders = output_folders(head.config.items(), self.path.parent)
        run = TrackerRun(folder, run_id, head.name, head.began or changed, folders=folders, defect=defect)
        return run, None if head.is_whole else stamp


def _log_of(folder: str, run_id: str) -> str:
    return f"{folder}/run-{run_id}.wandb"
