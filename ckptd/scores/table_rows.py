"""Splits a log in CSV or JSON Lines into rows, each with its line's number and its cells by name."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TextIO

from ckptd.formats import limits
from ckptd.formats.values import number
from ckptd.model.scores import SPLITS

STEP_COLUMNS = ("step", "global_step", "_step", "iteration", "iter", "steps")
NOT_SCORES = {*STEP_COLUMNS, "epoch", ""}
_DELIMITERS = ",;\t|"
_OTHER_SEPARATOR = re.compile(rf"\s*\d+\s*[{_DELIMITERS}]")
_ROW_IN_A_CELL = re.compile(rf"[\r\n]\d+[{_DELIMITERS}]")
_TITLE_ROWS = 20
_BLOCK = 4096  # a write buffer, a full disk and a crash all cut a file at a multiple of this
_HALF_A_NUMBER = re.compile(r"[,;\t|]\s*-?[\d.]*(\.|\d[eE][-+]?)$")


def _lines_of(file: TextIO) -> Iterator[str]:
    """Yield the lines. Raises ValueError at one that is too long, before it fills the memory."""
    limit = limits.SCORE_LINE_CHARACTERS
    for at, line in enumerate(iter(partial(file.readline, limit + 1), ""), 1):
        if len(line) > limit:
            advice = (
                "a crash may have left these zeros, so cut them off" if line[-1] == "\0" else "shorten it"
            )
            raise ValueError(f"line {at} is longer than the limit of {limit:,} characters; {advice}")
        yield line


def json_rows(file: TextIO) -> Iterator[tuple[int, dict[str, object]]]:
    for at, line in enumerate(_lines_of(file), 1):
        try:
            row = json.loads(line) if line.strip() else {}
        except ValueError:
            if not line.endswith(("\n", "\r")):
                return  # still being written
            raise ValueError(f"line {at} is not JSON; write one object on each line") from None
        if isinstance(row, dict):
            nested = row.get("metrics")
            groups = ((key, group) for key, group in row.items() if key in SPLITS and isinstance(group, dict))
            by_split = {f"{key}_{name}": value for key, group in groups for name, value in group.items()}
            yield at, by_split | row | (nested if isinstance(nested, dict) else {})


def _whole_lines(file: TextIO) -> Iterator[str]:
    """Leave out a last line that was cut short. One that was only typed without a newline counts."""
    for line in _lines_of(file):
        if line.endswith(("\n", "\r")) or (file.buffer.tell() % _BLOCK and not _HALF_A_NUMBER.search(line)):
            yield line


def csv_rows(file: TextIO) -> Iterator[tuple[int, dict[str, object]]]:
    """Yield the rows below the header, which is the first row with a step or epoch column."""
    lines, skipped = _whole_lines(file), 0
    for skipped, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            if header := _as_header(next(csv.reader([line], delimiter=delimiter), [])):
                yield from _rows_below(header, lines, delimiter, skipped)
                return
        if skipped == _TITLE_ROWS:
            break
    if skipped:
        raise ValueError("no header row names a step or epoch column; add one, such as `step,eval_loss`")


def _as_header(row: list[str]) -> list[str] | None:
    names = [cell.strip().lstrip("\ufeff") for cell in row]
    return names if len(names) > 1 and any(name and name.casefold() in NOT_SCORES for name in names) else None


def _rows_below(
    header: list[str], lines: Iterable[str], delimiter: str, skipped: int
) -> Iterator[tuple[int, dict[str, object]]]:
    """Yield each row by the last header above it, since a restart may append one with other columns."""
    rows, counter = csv.reader(lines, delimiter=delimiter), _counter_in(header)
    ended = 0
    for row in rows:
        if rows.line_num > ended + 1 and any(_ROW_IN_A_CELL.search(cell) for cell in row):
            raise ValueError(f"line {skipped + ended + 1} opens a quote that swallows the next row; close it")
        ended = rows.line_num
        has_a_count = counter < len(row) and number(row[counter]) is not None
        if not has_a_count and (new_header := _as_header(row)):
            header, counter = new_header, _counter_in(new_header)
        else:
            yield skipped + rows.line_num, _by_column(header, row, skipped + rows.line_num)


def _counter_in(header: list[str]) -> int:
    names = [name.casefold() for name in header]
    return next(names.index(name) for name in (*STEP_COLUMNS, "epoch") if name in names)


def _by_column(header: list[str], row: list[str], line: int) -> dict[str, object]:
    if len(row) > len(header) and any(cell.strip() for cell in row[len(header) :]):
        raise ValueError(f"line {line} has more cells than the header")
    if len(row) == 1 and _OTHER_SEPARATOR.match(row[0]):
        raise ValueError(f"line {line} has another separator than the header; use one throughout")
    if row and len(row) < len(header) and _HALF_A_NUMBER.search(f",{row[-1]}"):
        raise ValueError(f"line {line} is cut short in a number; remove or complete it")
    cells: dict[str, object] = dict(zip(header, row, strict=False))
    if len(cells) < min(len(header), len(row)):
        filled = {
            (name, cell.strip()) for name, cell in zip(header, row, strict=False) if name and cell.strip()
        }
        cells |= dict(filled)
        if twice := next((name for name, cell in filled if cells[name] != cell), None):
            raise ValueError(f"line {line}: two columns are called {twice}, and they differ; rename one")
    return cells
