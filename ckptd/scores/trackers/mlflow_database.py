"""MLflow's SQLite store."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from ckptd.formats import limits
from ckptd.formats.defects import Malformed, OverLimit
from ckptd.formats.mlflow_metrics import MetricTable
from ckptd.formats.sqlite_file import Rewritten, Row, SqliteFile
from ckptd.scores.names import is_score
from ckptd.scores.trackers.output_folders import may_name_the_output, output_folders
from ckptd.scores.trackers.store import Store, TrackerRun, check_count

_RUN_COLUMNS = "run_uuid, substr(name, 1, 250), start_time, end_time, status, lifecycle_stage"
_SETTING_COLUMNS = "run_uuid, substr(key, 1, 250), substr(value, 1, 4096)"


def is_mlflow_score(name: str) -> bool:
    return not name.startswith("system/") and is_score(name)


class MlflowDatabase(Store):
    """Reads the table of runs again after each commit, and only the new rows of the other tables."""

    tracker = "MLflow"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file = SqliteFile(path)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._read_as: object = None
        self._generation = object()
        self._last: dict[str, Row | None] = {}  # by table
        self._setting_count = 0
        self._settings: dict[str, dict[str, object]] = defaultdict(dict)  # by run
        self._folders: dict[str, tuple[str, ...]] = {}  # by run
        self._gained = Counter[str]()  # by run: the rows of metrics since the first listing

    def _list(self) -> list[TrackerRun]:
        if (version := self._file.version()) == self._read_as:
            return self.runs
        for _ in range(2):
            try:
                runs, self._read_as = self._read(), version
                return runs
            except Rewritten:  # by `mlflow gc`, or by a copy in its place
                self._start_afresh()
        raise Malformed("is being rewritten")

    def open(self, run: TrackerRun) -> MetricTable:
        def version() -> object:
            return self._generation, self._gained[run.id]

        return MetricTable(self._file, run.id, version, is_mlflow_score)

    def _last_row_time(self, run: TrackerRun) -> float:
        sql = "SELECT timestamp / 1000.0 FROM metrics WHERE run_uuid = ? ORDER BY rowid DESC LIMIT 1"
        return next((time or 0.0 for (time,) in self._file.query(sql, [run.id])), 0.0)

    def _read(self) -> list[TrackerRun]:
        if "metrics" not in self._last:
            last = self._file.query("SELECT rowid, run_uuid FROM metrics ORDER BY rowid DESC LIMIT 1")
            self._last["metrics"] = last[0] if last else None
        self._gained.update(run_id for _, run_id in self._new_rows("run_uuid", "metrics"))
        for table in ("params", "tags"):
            for _, run_id, key, value in self._new_rows(_SETTING_COLUMNS, table):
                self._add_setting(run_id, key, value)
        runs = []
        for rows in self._file.rows_after(None, _RUN_COLUMNS, "runs"):
            runs += [self._run(*row[1:-1]) for row in rows if row[-1] != "deleted"]
            check_count(len(runs))
        return runs

    def _new_rows(self, columns: str, table: str) -> Iterator[Row]:
        for rows in self._file.rows_after(self._last.get(table), columns, table):
            yield from rows
            self._last[table] = rows[-1]

    def _add_setting(self, run_id: str, key: object, value: object) -> None:
        self._setting_count += 1
        if self._setting_count > limits.TRACKER_SETTINGS:
            raise OverLimit(f"has more than {limits.TRACKER_SETTINGS} parameters and tags")
        if isinstance(key, str) and may_name_the_output(key):
            self._settings[run_id][key] = value
            self._folders.pop(run_id, None)

    def _run(self, run_id: str, name: object, began: object, ended: object, status: object) -> TrackerRun:
        if run_id not in self._folders:
            self._folders[run_id] = output_folders(self._settings.get(run_id, {}).items(), self.path.parent)
        return TrackerRun(
            f"{self.path}#{run_id}",
            str(run_id),
            str(name or ""),
            began / 1000 if isinstance(began, int) else 0.0,
            ended / 1000 if isinstance(ended, int) and status != "RUNNING" else math.inf,
            self._folders[run_id],
        )
