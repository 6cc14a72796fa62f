"""Scores that a trainer or an evaluator logs outside its checkpoints, as CSV or JSON Lines."""

import csv
import json
import math
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from ckptd.errors import UsageError
from ckptd.model.scores import Metrics

MAX_LOG_BYTES = 1 << 30
_STEP_COLUMNS = ("step", "global_step", "_step", "iteration", "iter", "steps")
_NOT_SCORES = {*_STEP_COLUMNS, "epoch", ""}
_TITLE_ROWS = 20
_BLOCK = 4096  # a write buffer, a full disk and a crash all cut a file at a multiple of this
_HALF_A_NUMBER = re.compile(r"[,;\t|]\s*-?[\d.]*(\.|\d[eE][-+]?)$")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.'\u2019\s]\d{3})+")


@dataclass
class ScoreLog:
    """The rows of one log, by step or, if it has no step column, by epoch."""

    by_step: dict[int, Metrics] = field(default_factory=dict)
    by_epoch: dict[int, Metrics] = field(default_factory=dict)
    # By column, a cell that has digits and is no number. That is a fault only in a column of numbers.
    garbled: dict[str, str] = field(default_factory=dict)


def read_score_log(path: Path, steps: set[int], epochs: set[int]) -> ScoreLog:
    """Read the rows for `steps` or `epochs`. Of two rows for one step, the later wins."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise UsageError(f"{path} is not an ordinary file; write the scores to one")
    if path.stat().st_size > MAX_LOG_BYTES:
        raise UsageError(f"{path} is larger than {MAX_LOG_BYTES} bytes; log scores to a file of their own")
    log = ScoreLog()
    try:
        with path.open(encoding="utf-8-sig", newline="") as lines:
            is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
            rows = _json_rows(lines) if is_json else _csv_rows(_whole_lines(lines))
            for line, row in rows:
                _enter(log, row, steps, epochs, line)
        for scores in (*log.by_step.values(), *log.by_epoch.values()):
            for column in scores.keys() & log.garbled.keys():
                raise ValueError(
                    f"{log.garbled[column]}, which is not a number; write one like 0.25, or nothing"
                )
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, csv.Error, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None
    return log


def _enter(log: ScoreLog, row: dict[str, object], steps: set[int], epochs: set[int], line: int) -> None:
    names = {name.casefold(): name for name in row}
    column = next((names[name] for name in (*_STEP_COLUMNS, "epoch") if name in names), None)
    position = None if column is None else _position(row[column], column, line)
    if column is None or position is None or not math.isfinite(position):
        return
    wanted, table = (epochs, log.by_epoch) if column.casefold() == "epoch" else (steps, log.by_step)
    if position in wanted:
        scores = {
            name: _number(value, name, line)
            for name, value in row.items()
            if name.casefold() not in _NOT_SCORES
        }
        for name in (name for name, score in scores.items() if score is None):
            if (
                isinstance(cell := row[name], str)
                and any(map(str.isdigit, cell))
                and not cell.startswith("#")
            ):
                log.garbled[name] = f"line {line}: {name} is {cell!r}"
        table.setdefault(int(position), {}).update(
            {
                name: score if math.isfinite(score) else None
                for name, score in scores.items()
                if score is not None
            }
        )


def _position(value: object, column: str, line: int) -> float | None:
    """Parse a row's step or epoch. `1.000` is refused as a step, since a misread one loses the score."""
    if column.casefold() != "epoch" and isinstance(value, str) and _THOUSANDS.fullmatch(value.strip()):
        raise ValueError(f"line {line}: {column} is {value!r}; write steps with no point and no separators")
    return _number(value, column, line)


def _number(value: object, column: str, line: int) -> float | None:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    try:
        return float(value)
    except OverflowError:
        return None
    except ValueError:
        if str(value).strip().lstrip("+-").replace(",", "").replace(".", "").isdigit() and "," in str(value):
            raise ValueError(
                f"line {line}: {column} is {value!r}, which could be a decimal or thousands; "
                "write numbers with a decimal point and no separators"
            ) from None
        return None


def _json_rows(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, object]]]:
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line) if line.strip() else {}
        except ValueError:
            if not line.endswith("\n"):
                return  # still being written
            raise ValueError(f"line {number} is not JSON; write one object on each line") from None
        if isinstance(row, dict):
            nested = row.get("metrics")
            yield number, row | (nested if isinstance(nested, dict) else {})


def _whole_lines(file: TextIO) -> Iterator[str]:
    """Leave out a last line that was cut short. One that was only typed without a newline counts."""
    for line in file:
        if line.endswith(("\n", "\r")) or (file.buffer.tell() % _BLOCK and not _HALF_A_NUMBER.search(line)):
            yield line


def _csv_rows(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, object]]]:
    """Yield the rows below the header, which is the first row with a step or epoch column."""
    lines, skipped = iter(lines), 0
    for skipped, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            header = [name.strip() for name in next(csv.reader([line], delimiter=delimiter), [])]
            if len(header) > 1 and {name.casefold() for name in header} & (_NOT_SCORES - {""}):
                rows = csv.reader(lines, delimiter=delimiter)
                for row in rows:
                    if len(row) > len(header) and any(cell.strip() for cell in row[len(header) :]):
                        raise ValueError(f"line {skipped + rows.line_num} has more cells than the header")
                    yield skipped + rows.line_num, dict(zip(header, row, strict=False))
                return
        if skipped == _TITLE_ROWS:
            break
    if skipped:
        raise ValueError("no header row names a step or epoch column; add one, such as `step,eval_loss`")
