"""Follows the metrics of one MLflow run, in a file store or in an SQLite database."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from ckptd.formats import limits
from ckptd.formats.curves import LoggedLaunch
from ckptd.formats.defects import Defect, Malformed, OverLimit
from ckptd.formats.scalar_log import GrowingFile, IsWanted, ScalarLog
from ckptd.formats.sqlite_file import Rewritten, Row, SqliteFile

_BLOCK_BYTES = 1 << 20
_LONGEST_LINE = 4096


class _MetricFile(GrowingFile):
    """One metric of a file store. A line has milliseconds, a value, a step and perhaps a dataset."""

    def __init__(self, path: Path, tag: str) -> None:
        super().__init__(path)
        self._tag = tag

    def _read(self, fd: int, size: int) -> None:
        while self._offset < size:
            *lines, unfinished = os.pread(fd, _BLOCK_BYTES, self._offset).split(b"\n")
            for line in lines:
                if line.strip() and not self._add_line(line):
                    raise Malformed(f"is damaged at byte {self._offset} of {self.path}")
                self._offset += len(line) + 1
            if len(unfinished.rstrip(b"\0")) > _LONGEST_LINE:
                raise Malformed(f"is damaged at byte {self._offset} of {self.path}")
            if not lines:
                return

    def _add_line(self, line: bytes) -> bool:
        try:
            time, value, step = line.split()[:3]
            return self._add(self._tag, int(step), float(value), float(time) / 1000)
        except ValueError:
            return False


class MetricFolder(ScalarLog):
    """The `metrics` folder of a run in a file store."""

    def __init__(self, path: Path, is_wanted: IsWanted) -> None:
        super().__init__(is_wanted)
        self._path = path
        self._files: dict[str, _MetricFile] = {}

    def update(self, most_scalars: int = limits.LOG_SCALARS) -> bool:
        tags = [tag for tag in files_below(self._path) if self._is_wanted(tag)]
        has_changed = self._files.keys() != set(tags)
        self._files = {tag: self._files.get(tag) or _MetricFile(self._path / tag, tag) for tag in tags}
        launch, self.scalars = LoggedLaunch(), 0
        for file in self._files.values():
            has_changed |= file.update(most_scalars - self.scalars)
            self.scalars += file.scalars
            if (own := file.launches[0]).curves:
                launch.began, launch.ended = min(launch.began, own.began), max(launch.ended, own.ended)
                launch.curves |= own.curves
        self.launches = [launch]
        return has_changed


def files_below(folder: Path) -> Iterator[str]:
    """Yield the names of a run's metrics, parameters or tags. A slash in one makes a subfolder."""
    waiting, count = [""], 0
    while waiting:
        with suppress(FileNotFoundError), os.scandir(folder / (prefix := waiting.pop())) as entries:
            for entry in entries:
                if (count := count + 1) > limits.LOG_TAGS:
                    raise OverLimit(f"has more than {limits.LOG_TAGS} entries in {folder}")
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(f"{prefix}{entry.name}/")
                elif not entry.name.startswith("."):
                    yield prefix + entry.name


class MetricTable(ScalarLog):
    """One run's rows in a database. `version` gives a value that changes when it may have gained any."""

    def __init__(
        self, database: SqliteFile, run_id: str, version: Callable[[], object], is_wanted: IsWanted
    ) -> None:
        self._database, self._run_id, self._version = database, run_id, version
        self._read_as: object = None
        self._refusal: Defect | None = None
        super().__init__(is_wanted)

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._last: Row | None = None

    def update(self, most_scalars: int = limits.LOG_SCALARS) -> bool:
        if self._refusal:
            raise self._refusal.with_traceback(None)
        if (version := self._version()) == self._read_as:
            return False
        self._most_scalars = most_scalars
        try:
            self._read()
        except Rewritten:
            self._start_afresh()
            return self.update(most_scalars)
        except OverLimit as refusal:
            self._start_afresh()
            self._refusal = refusal
            raise
        self._read_as = version
        return True

    def _read(self) -> None:
        columns = "key, step, value, is_nan, timestamp"
        for rows in self._database.rows_after(self._last, columns, "metrics", "run_uuid = ?", [self._run_id]):
            for row in rows:
                if not self._add_row(row):
                    raise Malformed(f"has no name, step, value or time in row {row[0]} of `metrics`")
                self._last = row

    def _add_row(self, row: Row) -> bool:
        _, tag, step, value, is_nan, time = row
        try:
            # MLflow stores NaN as 0 with a flag, and infinity as the largest float.
            is_finite = not is_nan and abs(value) < sys.float_info.max
            return isinstance(tag, str) and self._add(
                tag, step, value if is_finite else math.nan, time / 1000
            )
        except TypeError:
            return False
