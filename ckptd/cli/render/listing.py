"""How `ls` and `run --once --dry-run` show a plan."""

from typing import Any

import msgspec
from rich.console import RenderableType
from rich.text import Text

from ckptd.catalog.index import build_index
from ckptd.cli.render.tables import console, problem_lines, table, text, word
from ckptd.commands.preview import Planned, Preview
from ckptd.history.selection import ranking_metrics
from ckptd.history.wording import describe_passed_over
from ckptd.model.checkpoint import Series
from ckptd.model.findings import State
from ckptd.model.snapshot import RunSnapshot
from ckptd.units import format_size

_BARS = "▁▂▃▄▅▆▇█"
_CHART_SAVES = 40


def listing_document(preview: Preview) -> dict[str, Any]:
    """Return each run as its index would have it, with the plan added."""
    documents = []
    for path, planned in preview.planned.items():
        keep = {key: each.keep for key, each in planned.items()}
        index = msgspec.to_builtins(build_index(preview.plan.runs[path].snapshot, keep))
        by_path = {each.checkpoint.path: each for each in planned.values()}
        for entry in index["checkpoints"]:
            entry |= {"plan": by_path[entry["path"]].plan, "why": by_path[entry["path"]].why}
        documents.append({"path": path, **index})
    return {
        "schema": 1,
        "runs": documents,
        "volumes": preview.report.volumes,
        "problems": preview.report.problems,
        "passed_over": [{"path": each.path, "why": each.why} for each in preview.plan.snapshot.passed_over],
    }


def print_listing(preview: Preview) -> None:
    out = console()
    for path, planned in preview.planned.items():
        snapshot = preview.plan.runs[path].snapshot
        for series in snapshot.series:
            name = f"  ({series.name})" if len(snapshot.series) > 1 else ""
            out.print(text(f"{path}{name}", "bold"), *_series(snapshot, series, planned), "", sep="\n")
    everything = [each for planned in preview.planned.values() for each in planned.values()]
    out.print(text(_totals(everything) if everything else "no checkpoints"))
    for line in describe_passed_over(preview.plan.snapshot.passed_over):
        out.print(text(line), soft_wrap=True)
    # What is wrong with a single save stands in its row.
    for problem in (each for each in preview.report.problems if each.code not in set(State)):
        out.print(problem_lines(problem.code, problem.path, problem.message, problem.fix))


def _series(snapshot: RunSnapshot, series: Series, planned: dict[str, Planned]) -> list[RenderableType]:
    rows = [planned[checkpoint.key] for checkpoint in series.checkpoints]
    ranked_by = ranking_metrics(series, snapshot.options.metrics)
    found = sorted({name for each in series.checkpoints for name in each.metrics}, key=_likeliest_first)
    names = [
        next(filter(None, (m.key_in(c.metrics) for c in series.checkpoints)), m.name) for m in ranked_by
    ] or found[:1]
    by_epoch = all(each.step is None for each in series.checkpoints if not each.has_fixed_name)
    shown = table(
        ">EPOCH" if by_epoch else ">STEP", "STATE", ">SIZE", *(f">{name}" for name in names), "PLAN", "WHY~"
    )
    has_resumable = any(each.resumable for each in series.checkpoints)
    for row in rows:
        save = row.checkpoint
        scores = [_score(save.metrics[name]) if name in save.metrics else None for name in names]
        notes = []
        if save.has_fixed_name and save.origin is None:
            notes.append(save.path)
        if save.may_be_usable and not save.resumable and has_resumable:
            notes.append("weights only")
        shown.add_row(
            text(save.epoch if by_epoch else save.step),
            word("rejected" if save.rejected else save.state),
            text(format_size(save.size)),
            *map(text, scores),
            word(row.plan),
            text("; ".join([*notes, row.why])),
        )
    return [shown, *(_chart(names[0], rows) if names else [])]


def _likeliest_first(name: str) -> tuple[object, ...]:
    return not name.startswith(("eval", "val")), "loss" not in name, name


def _score(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.4g}"


def _chart(name: str, rows: list[Planned]) -> list[Text]:
    saves = [row for row in reversed(rows) if not row.checkpoint.has_fixed_name]
    points = [(score, row) for row in saves if (score := row.checkpoint.metrics.get(name)) is not None][
        -_CHART_SAVES:
    ]
    if len(points) < 3:
        return []
    low, high = min(score for score, _ in points), max(score for score, _ in points)
    width, span = 2 if len(points) <= _CHART_SAVES // 2 else 1, high / 2 - low / 2 or 1.0
    label = text(f"{name}  ", "dim")
    bars, marks = label.copy(), Text(f"{'kept  ':>{max(6, label.cell_len)}}", "dim")
    bars.pad_left(marks.cell_len - bars.cell_len)
    for score, row in points:
        is_kept = row.plan == "keep"
        bars.append(
            _BARS[round((score / 2 - low / 2) / span * (len(_BARS) - 1))] * width,
            "not dim green" if is_kept else "",
        )
        marks.append(("^" if is_kept else " ").ljust(width), "not dim green")
    bars.append(f"  {_score(low)} to {_score(high)}")
    marks.rstrip()
    return [bars, marks]


def _totals(everything: list[Planned]) -> str:
    def amount(rows: list[Planned]) -> str:
        return f"{len(rows)} ({format_size(sum(row.checkpoint.size for row in rows))})"

    plans = {plan: [row for row in everything if row.plan == plan] for plan in ("keep", "surplus", "delete")}
    return f"total {amount(everything)}: " + ", ".join(
        f"{plan} {amount(rows)}" for plan, rows in plans.items() if rows
    )
