"""MLflow's file store, which has a folder for each run in one for each experiment."""

import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ckptd.formats import limits
from ckptd.formats.defects import Defect
from ckptd.formats.mlflow_metrics import MetricFolder, files_below
from ckptd.formats.small import read_small
from ckptd.scores.trackers.mlflow_database import is_mlflow_score
from ckptd.scores.trackers.output_folders import may_name_the_output, output_folders
from ckptd.scores.trackers.paths import MLFLOW_ID
from ckptd.scores.trackers.store import Store, TrackerRun, check_count, folders_in
from ckptd.scores.unread_logs import RECENT_S

# A YAML parser takes a millisecond for each run, and these lines are all that is needed.
_META_LINE = re.compile(r"^(start_time|end_time|status|lifecycle_stage|run_name): *(.*?)\s*$", re.MULTILINE)
_RUNNING = "1"
_SETTINGS = ("params", "tags")


class MlflowFileStore(Store):
    """Reads a run's `meta.yaml` and settings again when they have changed."""

    tracker = "MLflow"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._known: dict[str, tuple[object, TrackerRun | None]] = {}  # by folder

    def _list(self) -> Iterator[TrackerRun]:
        known, self._known = self._known, {}
        for experiment in filter(str.isdecimal, folders_in(self.path)):
            for name in filter(MLFLOW_ID.fullmatch, folders_in(self.path / experiment)):
                folder = f"{self.path}/{experiment}/{name}"
                # With a database, the folder has only artifacts.
                with suppress(FileNotFoundError):
                    stamp = _stamp(folder)
                    is_same = folder in known and known[folder][0] == stamp
                    self._known[folder] = known[folder] if is_same else (stamp, self._read(Path(folder)))
            check_count(len(self._known))
        return (run for _, run in self._known.values() if run)

    def open(self, run: TrackerRun) -> MetricFolder:
        return MetricFolder(Path(run.path, "metrics"), is_mlflow_score)

    def _last_row_time(self, run: TrackerRun) -> float:
        folder = Path(run.path, "metrics")
        return max((os.stat(folder / name).st_mtime for name in files_below(folder)), default=0.0)

    def _read(self, folder: Path) -> TrackerRun | None:
        run = TrackerRun(str(folder), folder.name, "", 0.0)
        try:
            meta = dict(_META_LINE.findall(_text_of(folder / "meta.yaml")))
            if meta.get("lifecycle_stage") == "deleted":
                return None
            end = "" if meta.get("status") == _RUNNING else meta.get("end_time", "")
            began = int(meta["start_time"]) / 1000
            closed = int(end) / 1000 if end.isdecimal() else math.inf
            settings = (
                (key, _text_of(folder / kind / key))
                for kind in _SETTINGS
                for key in filter(may_name_the_output, files_below(folder / kind))
            )
            folders = output_folders(settings, self.path.parent)
        except OSError as error:
            return run._replace(defect=f"cannot be read: {error.strerror}")
        except (KeyError, ValueError, OverflowError):
            return run._replace(defect="has no start time in its meta.yaml")
        except Defect as defect:
            return run._replace(defect=str(defect))
        return run._replace(name=meta.get("run_name", ""), began=began, closed=closed, folders=folders)


def _stamp(folder: str) -> object:
    changed = [os.stat(f"{folder}/meta.yaml").st_ctime]
    for kind in _SETTINGS:
        with suppress(OSError):
            changed.append(os.stat(f"{folder}/{kind}").st_ctime)
    # A file is made first and filled then, which its folder's time does not show.
    return object() if abs(time.time() - max(changed)) < RECENT_S else changed


def _text_of(path: Path) -> str:
    return os.fsdecode(read_small(path, limits.YAML_BYTES))
