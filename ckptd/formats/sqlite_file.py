"""Reads an SQLite database that others are writing to, without ever making them wait.

A reader's lock stalls each commit, and one that is held by a suspended process makes the trainer fail. So a
query takes no lock. It counts only if no commit was under way at its start, and none began during it.
"""

import os
import sqlite3
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ckptd.formats import limits
from ckptd.formats.defects import Malformed, Unsupported
from ckptd.formats.window import open_to_read

Row = tuple[Any, ...]

_HEADER_BYTES = 100  # they include a counter that each commit raises, before it writes any other page
_FEWEST_ROWS, _MOST_ROWS = 32, 4096
_PAUSE_S = 0.0005


class Rewritten(Exception):
    """A row that was read before has gone or moved."""


def _may_be_the_trainer() -> bool:
    """Whether this process may be writing too. Closing the file outside SQLite would drop its locks."""
    return "sqlalchemy" in sys.modules


class SqliteFile:
    """Each method raises OSError and `Defect`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._batch = _MOST_ROWS

    def version(self) -> object:
        """Return a value that changes with each commit."""
        if not stat.S_ISREG(os.stat(self.path).st_mode):
            raise Unsupported("is not an ordinary file")
        if _may_be_the_trainer():
            return object()
        with open(self.path, "rb", buffering=0, opener=open_to_read) as file:
            info, header = os.fstat(file.fileno()), file.read(_HEADER_BYTES)
        return object() if self._has_a_write_ahead_log() else (info.st_ino, info.st_mtime_ns, header)

    def query(self, sql: str, values: Sequence[object] = ()) -> list[Row]:
        """Return the result as it was between two commits. `:batch` stands for a good number of rows."""
        deadline = time.monotonic() + limits.DATABASE_WAIT_S
        while time.monotonic() < deadline:
            before, batch_sql = self.version(), sql.replace(":batch", str(self._batch))
            if _may_be_the_trainer() or self._has_a_write_ahead_log():
                return self._execute("mode=ro", batch_sql, values)
            if self._is_in_a_commit():
                time.sleep(_PAUSE_S)
                continue
            try:
                rows = self._execute("immutable=1", batch_sql, values)
            except Malformed:
                if self.version() == before:
                    raise
                continue
            if self.version() == before:
                self._batch = min(self._batch + self._batch // 4, _MOST_ROWS)
                return rows
            self._batch = max(self._batch // 2, _FEWEST_ROWS)
        raise Unsupported(f"has been changing for {limits.DATABASE_WAIT_S:g} s without a pause")

    def rows_after(
        self, last: Row | None, columns: str, table: str, condition: str = "1", values: Sequence[object] = ()
    ) -> Iterator[list[Row]]:
        """Yield in batches the rows that follow `last`. Each begins with its rowid. Raises `Rewritten`."""
        sql = f"SELECT rowid, {columns} FROM {table} WHERE {condition} AND rowid >= ? ORDER BY rowid"
        while True:
            rows = self.query(f"{sql} LIMIT :batch", (*values, last[0] if last else 0))
            if last and rows[:1] != [last]:
                raise Rewritten
            if new := rows[1:] if last else rows:
                yield new
            if len(rows) < _FEWEST_ROWS:
                return
            last = rows[-1]

    def _has_a_write_ahead_log(self) -> bool:
        """Only a reader with locks sees its commits, and such a reader holds up no writer."""
        return os.path.exists(f"{self.path}-wal")

    def _is_in_a_commit(self) -> bool:
        """SQLite marks its journal as valid just before it changes the database, and removes it after."""
        try:
            with open(f"{self.path}-journal", "rb", buffering=0, opener=open_to_read) as journal:
                is_valid, age = any(journal.read(1)), time.time() - os.fstat(journal.fileno()).st_mtime
        except FileNotFoundError:
            return False
        if is_valid and age > limits.DATABASE_WAIT_S:
            raise Unsupported("was left in the middle of a write, which its next writer will undo")
        return is_valid

    def _execute(self, mode: str, sql: str, values: Sequence[object]) -> list[Row]:
        deadline, uri = time.monotonic() + limits.DATABASE_WAIT_S, f"{self.path.absolute().as_uri()}?{mode}"
        try:
            with closing(sqlite3.connect(uri, uri=True, timeout=limits.DATABASE_WAIT_S)) as connection:
                connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, limits.DATABASE_VALUE_BYTES)
                connection.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
                return connection.execute(sql, values).fetchall()
        except (sqlite3.Error, UnicodeError) as error:
            raise Malformed(f"cannot be read: {error}") from None
