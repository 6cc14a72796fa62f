"""Scores that a trainer or an evaluator logs outside its checkpoints, as CSV or JSON Lines."""

import csv
import io
import json
import math
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TextIO

from ckptd.errors import UsageError
from ckptd.formats.text import encoding_of
from ckptd.formats.values import number
from ckptd.model.scores import SPLITS, Metrics, earlier_row, score_words

MAX_LOG_BYTES = 1 << 30
_STEP_COLUMNS = ("step", "global_step", "_step", "iteration", "iter", "steps")
_NOT_SCORES = {*_STEP_COLUMNS, "epoch", ""}
_HELD_OUT = [word for word, split in SPLITS.items() if split in ("val", "eval")]
_DELIMITERS = ",;\t|"
_OTHER_SEPARATOR = re.compile(rf"\s*\d+\s*[{_DELIMITERS}]")
_ROW_IN_A_CELL = re.compile(rf"[\r\n]\d+[{_DELIMITERS}]")
_TITLE_ROWS = 20
_MOST_ROWS = 8  # of one step, that are told apart
_BLOCK = 4096  # a write buffer, a full disk and a crash all cut a file at a multiple of this
_HALF_A_NUMBER = re.compile(r"[,;\t|]\s*-?[\d.]*(\.|\d[eE][-+]?)$")
_WITH_A_COMMA = re.compile(r"[-+]?(?=.*,)(?=.*\d)[\d.,]+")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.'\u2019\s]\d{3})+")


@dataclass
class ScoreLog:
    """The rows of one log, by step or, if it has no step column, by epoch."""

    by_step: dict[int, Metrics] = field(default_factory=dict)
    by_epoch: dict[int, Metrics] = field(default_factory=dict)
    # By column, a cell that has digits and is no number. That is a fault only in a column of numbers.
    garbled: dict[str, str] = field(default_factory=dict)


def read_score_log(path: Path, steps: set[int], epochs: set[int]) -> ScoreLog:
    """Read the rows for `steps` or `epochs`. Of two rows for one step, the later has the plain name."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise UsageError(f"{path} is not an ordinary file; write the scores to one")
    if path.stat().st_size > MAX_LOG_BYTES:
        raise UsageError(f"{path} is larger than {MAX_LOG_BYTES} bytes; log scores to a file of their own")
    log = ScoreLog()
    try:
        with path.open("rb") as file, io.TextIOWrapper(file, encoding_of(file.peek(4)), newline="") as lines:
            is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
            rows = _json_rows(lines) if is_json else _csv_rows(_whole_lines(lines))
            for line, row in rows:
                _enter(log, row, steps, epochs, line)
        for scores in (*log.by_step.values(), *log.by_epoch.values()):
            for column in scores.keys() & log.garbled.keys():
                raise ValueError(
                    f"{log.garbled[column]}, which is not a number; write one like 0.25, or nothing"
                )
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except (ValueError, csv.Error, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None
    return log


def _enter(log: ScoreLog, row: dict[str, object], steps: set[int], epochs: set[int], line: int) -> None:
    names = {name.casefold(): name for name in row}
    if (column := next((names[name] for name in (*_STEP_COLUMNS, "epoch") if name in names), None)) is None:
        return
    position = _position(row[column], column, line)
    wanted, table = (epochs, log.by_epoch) if column.casefold() == "epoch" else (steps, log.by_step)
    if position not in wanted and not (position is None and _is_garbled(row[column])):
        return
    cells = {name: cell for name, cell in row.items() if name.casefold() not in _NOT_SCORES}
    scores = {name: score for name, cell in cells.items() if (score := _number(cell, name, line)) is not None}
    if position is not None:
        log.garbled |= {name: f"line {line}: {name} is {c!r}" for name, c in cells.items() if _is_garbled(c)}
        _add_row(table.setdefault(int(position), {}), scores, _split_of(cells))
    elif scores:
        raise ValueError(f"line {line}: {column} is {row[column]!r}; write just its number")


def _split_of(cells: dict[str, object]) -> str | None:
    """Return the data that a row was measured on, if a cell says so, as under `split` or `mode`."""
    words = (cell.strip().lower() for cell in cells.values() if isinstance(cell, str))
    return next((word for word in words if word in SPLITS), None)


def _add_row(known: Metrics, scores: dict[str, float], split: str | None) -> None:
    """Add a row to the earlier ones of its step. The `loss` of a `val` row is also the `val_loss`."""
    for name, score in scores.items():
        value = score if math.isfinite(score) else None
        if split and score_words(name)[0] not in SPLITS:
            known[f"{split}_{name}"] = value
            if SPLITS[split] in ("train", "test") and any(f"{each}_{name}" in known for each in _HELD_OUT):
                continue
        elif value != (earlier := known.get(name, value)) and earlier is not None:
            # The rows may be of two data sets or ranks, so the later need not be a correction.
            free = (other for n in range(1, _MOST_ROWS) if (other := earlier_row(name, n)) not in known)
            known |= dict.fromkeys(islice(free, 1), earlier)
        known[name] = value


def _is_garbled(cell: object) -> bool:
    """Whether it has digits, and is neither a number nor a comment."""
    if number(cell) is not None or isinstance(cell, dict):
        return False
    return any(map(str.isdigit, typed := str(cell))) and not typed.startswith("#")


def _position(value: object, column: str, line: int) -> float | None:
    """Parse a row's step or epoch. `1.000` is refused as a step, since a misread one loses the score."""
    if column.casefold() != "epoch" and isinstance(value, str) and _THOUSANDS.fullmatch(value.strip()):
        raise ValueError(f"line {line}: {column} is {value!r}; write steps with no point and no separators")
    return _number(value, column, line)


def _number(value: object, column: str, line: int) -> float | None:
    if (found := number(value)) is not None:
        return float(found)
    if isinstance(value, str) and _WITH_A_COMMA.fullmatch(value.strip()):
        raise ValueError(
            f"line {line}: {column} is {value!r}, which could be a decimal or thousands; "
            "write numbers with a decimal point and no separators"
        )
    return None


def _json_rows(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, object]]]:
    for at, line in enumerate(lines, 1):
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
    for line in file:
        if line.endswith(("\n", "\r")) or (file.buffer.tell() % _BLOCK and not _HALF_A_NUMBER.search(line)):
            yield line


def _csv_rows(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, object]]]:
    """Yield the rows below the header, which is the first row with a step or epoch column."""
    lines, skipped = iter(lines), 0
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
    return (
        names if len(names) > 1 and any(name and name.casefold() in _NOT_SCORES for name in names) else None
    )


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
    return next(names.index(name) for name in (*_STEP_COLUMNS, "epoch") if name in names)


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
        for name in (name for name, cell in filled if cells[name] != cell):
            raise ValueError(f"line {line}: two columns are called {name}, and they differ; rename one")
    return cells
