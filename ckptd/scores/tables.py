"""Scores that a trainer or an evaluator logs outside its checkpoints, as CSV or JSON Lines."""

import csv
import io
import math
import re
import stat
from collections import defaultdict
from pathlib import Path

from msgspec import Struct

from ckptd.errors import UsageError
from ckptd.formats import limits
from ckptd.formats.curves import Curve, LoggedLaunch
from ckptd.formats.text import encoding_of
from ckptd.formats.values import number
from ckptd.formats.window import open_to_read
from ckptd.model.scores import SPLITS, Metrics, earlier_row, score_words
from ckptd.scores.table_rows import NOT_SCORES, STEP_COLUMNS, csv_rows, json_rows

_HELD_OUT = [word for word, split in SPLITS.items() if split in ("val", "eval")]
_MOST_ROWS = 8  # of one step, that are told apart
_WITH_A_COMMA = re.compile(r"[-+]?(?=.*,)(?=.*\d)[\d.,]+")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.'\u2019\s]\d{3})+")


class ScoreLog(Struct):
    """The rows of one log, by step or, if it has no step column, by epoch."""

    by_step: dict[int, Metrics] = {}
    by_epoch: dict[int, Metrics] = {}
    # By column, a cell that has digits and is no number. That is a fault only in a column of numbers.
    garbled: dict[str, str] = {}

    def as_launch(self, modified: float) -> LoggedLaunch:
        curves, epoch_curves = _curves(self.by_step), _curves(self.by_epoch)
        return LoggedLaunch(ended=modified, has_times=False, curves=curves, epoch_curves=epoch_curves)


def _curves(rows: dict[int, Metrics]) -> dict[str, Curve]:
    curves: dict[str, Curve] = defaultdict(lambda: Curve(0.0))
    for position in sorted(position for position in rows if not position >> 63):
        for name, score in rows[position].items():
            curves[name].add(position, math.nan if score is None else score, 0.0)
    return dict(curves)


def read_score_log(path: Path, steps: set[int], epochs: set[int]) -> ScoreLog:
    """Read the rows for `steps` or `epochs`. Of two rows for one step, the later has the plain name."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise UsageError(f"{path} is not an ordinary file; write the scores to one")
    if path.stat().st_size > (limit := limits.SCORE_LOG_BYTES):
        raise UsageError(f"{path} is larger than {limit} bytes; log scores to a file of their own")
    log = ScoreLog()
    try:
        with (
            open(path, "rb", opener=open_to_read) as file,
            io.TextIOWrapper(file, encoding_of(file.peek(4)), newline="") as lines,
        ):
            is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
            rows = json_rows(lines) if is_json else csv_rows(lines)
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
    if (column := next((names[name] for name in (*STEP_COLUMNS, "epoch") if name in names), None)) is None:
        return
    position = _position(row[column], column, line)
    wanted, table = (epochs, log.by_epoch) if column.casefold() == "epoch" else (steps, log.by_step)
    if position not in wanted and not (position is None and _is_garbled(row[column])):
        return
    cells = {name: cell for name, cell in row.items() if name.casefold() not in NOT_SCORES}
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
            if SPLITS[split] in ("train", "test") and any(
                f"{held_out}_{name}" in known for held_out in _HELD_OUT
            ):
                continue
        elif value != (earlier := known.get(name, value)) and earlier is not None:
            # The rows may be of two data sets or ranks, so the later need not be a correction.
            names = (earlier_row(name, row) for row in range(1, _MOST_ROWS))
            if free := next((name for name in names if name not in known), None):
                known[free] = earlier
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
