"""How `ls --summary` shows a sweep."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from ckptd.cli.output import say
from ckptd.cli.render.tables import print_table, terminal_width
from ckptd.resume.results import RunSummary
from ckptd.units import format_count, format_duration, format_score, format_size, printable

_SHORTEST_NAME = 16


def print_summary(runs: Sequence[RunSummary]) -> None:
    if not runs:
        say("no saves")
        return
    metric, now = runs[0].metric, time.time()
    rows = [
        [
            None if run.best_score is None else format_score(run.best_score),
            f"epoch {run.epoch}" if run.step is None and run.epoch is not None else run.step,
            None if run.written is None else format_duration(max(0, now - run.written)),
            run.health,
            format_size(run.bytes),
            format_size(run.prunable_bytes) if run.prunable_bytes else None,
        ]
        for run in runs
    ]
    columns = [">BEST", ">LATEST", ">AGE", "HEALTH", ">SIZE", ">PRUNABLE"]
    above, names = _names([run.path for run in runs])
    if width := terminal_width():
        used = sum(2 + max(len(str(cell)) for cell in column) for column in zip(columns, *rows, strict=True))
        names = _shortened(names, max(_SHORTEST_NAME, width - used))
    say(f"{above}: " + (f"ranked by {metric}" if metric else "not ranked; give --metric NAME:min|max"))
    print_table(["RUN", *columns], [[name, *row] for name, row in zip(names, rows, strict=True)])
    if metric and (unscored := sum(run.best_score is None for run in runs)):
        say(f"not ranked, for lack of that score: {format_count(unscored, 'run')}")
    size, prunable = sum(run.bytes for run in runs), sum(run.prunable_bytes for run in runs)
    freed = f"pruning would free {format_size(prunable)}" if prunable else "nothing to prune"
    if more := sum(run.may_be_prunable_bytes for run in runs):
        unread = format_count(sum(run.unverified for run in runs), "save")
        freed = f"pruning may free {format_size(prunable + more)} once {unread} are verified"
    if trash := sum(run.trash_bytes for run in runs):
        freed += f"; {format_size(trash)} are in the trash"
    say(f"{format_count(len(runs), 'run')}, {format_size(size)}; {freed}")


def _names(paths: Sequence[Path]) -> tuple[Path, list[str]]:
    """Return the folder above all the runs, and their paths from there without an ending that all share."""
    above = Path(os.path.commonpath([path.parent for path in paths]))
    parts = [path.relative_to(above).parts for path in paths]
    while all(len(part) > 1 and part[-1] == parts[0][-1] for part in parts):
        parts = [part[:-1] for part in parts]
    return above, [printable("/".join(part)) for part in parts]


def _shortened(names: list[str], width: int) -> list[str]:
    """Leave out of long names first the words that all have, and then whatever keeps the most distinct."""
    if max(map(len, names)) <= width:
        return names
    if len(names) > 1:
        words = [re.findall(r"[^-_/, ]*[-_/, ]*", name) for name in names]
        shared = set(words[0]).intersection(*words) - {""}
        marked = ("".join("…" if word in shared else word for word in name_words) for name_words in words)
        names = [re.sub(r"[-_/, ]?…+", "…", name) for name in marked]

    def cut(head: int) -> list[str]:
        tail = width - 1 - head
        return [name if len(name) <= width else f"{name[:head]}…{name[len(name) - tail :]}" for name in names]

    heads = sorted(range(width), key=lambda head: abs(head - width // 2))
    return max(map(cut, heads), key=lambda shortened: len(set(shortened)))
