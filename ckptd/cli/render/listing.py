"""How `ls` and `run --once --dry-run` show a plan."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from rich.console import RenderableType
from rich.text import Text

from ckptd.catalog.index import build_index
from ckptd.cli.render.tables import console, problem_lines, table, text, word
from ckptd.commands.preview import Planned, Preview
from ckptd.history.commits import identifier_of, key_of
from ckptd.history.selection import ranking_metrics
from ckptd.history.wording import describe_passed_over
from ckptd.model.checkpoint import Series
from ckptd.model.findings import State
from ckptd.model.snapshot import RunSnapshot
from ckptd.planner.mirror_plan import MirrorPlan
from ckptd.planner.run_plan import RunPlan
from ckptd.units import format_size

_BARS = "▁▂▃▄▅▆▇█"
_CHART_SAVES = 40

# By key: each row, and where its save is if the run has a mirror.
Rows = dict[str, tuple[Planned, str | None]]


def listing_document(preview: Preview) -> dict[str, Any]:
    """Return each run as its index would have it, with the plan added."""
    documents = []
    for path, run in _shown(preview).items():
        planned = preview.planned.get(path, {})
        keep = {key: each.keep for key, each in planned.items()}
        index = msgspec.to_builtins(build_index(run.snapshot, keep))
        by_path = {each.checkpoint.path: each for each in planned.values()}
        for entry in index["checkpoints"]:
            entry |= {"plan": by_path[entry["path"]].plan, "why": by_path[entry["path"]].why}
        mirror = _mirror_document(run, preview.in_mirror[path]) if run.mirror else None
        documents.append({"path": path, **index, "mirror": mirror})
    return {
        "schema": 1,
        "runs": documents,
        "volumes": preview.report.volumes,
        "problems": preview.report.problems,
        "passed_over": [{"path": each.path, "why": each.why} for each in preview.plan.snapshot.passed_over],
    }


def _shown(preview: Preview) -> dict[Path, RunPlan]:
    return {
        path: run
        for path, run in preview.runs.items()
        if path in preview.planned or preview.in_mirror.get(path)
    }


def _mirror_document(run: RunPlan, planned: dict[str, Planned]) -> dict[str, Any]:
    on_disk = set(run.mirror.comparison.mirrored.values()) if run.mirror else set()
    checkpoints = [
        {
            "id": identifier_of(each := row.checkpoint),
            "path": each.path,
            "series": each.candidate.name.series,
            "step": each.step,
            "epoch": each.epoch,
            "state": each.state,
            "resumable": each.resumable,
            "rejected": each.rejected,
            "metrics": each.metrics,
            "bytes": each.size,
            "written": each.written,
            "on_disk": identifier_of(each) in on_disk,
            "plan": row.plan,
            "why": row.why,
        }
        for row in planned.values()
    ]
    return {**msgspec.to_builtins(run.status.mirror), "checkpoints": checkpoints}


def _with_the_mirror(mirror: MirrorPlan, own: dict[str, Planned], stored: dict[str, Planned]) -> Rows:
    """Return the row of each save, and where it is. That of one in both places has the disk's plan."""
    rows: Rows = {key: (row, "mirror") for key, row in stored.items()}
    for key, row in own.items():
        twin = stored.get(key_of(mirror.comparison.mirrored.get(key, "")))
        if twin and twin.plan != "keep":
            row = replace(row, why=f"{row.why}; in the mirror: {twin.plan}")
        rows[key] = row, "both" if twin else "disk" if mirror.view.listing else "disk?"
    return rows


def print_listing(preview: Preview) -> None:
    out = console()
    for path, run in _shown(preview).items():
        own, every = preview.planned.get(path, {}), run.snapshot.series
        rows: Rows = {key: (row, None) for key, row in own.items()}
        if run.mirror:
            rows = _with_the_mirror(run.mirror, own, preview.in_mirror[path])
            every = tuple(run.mirror.comparison.together)
        for series in every:
            name = f"  ({series.name})" if len(every) > 1 else ""
            out.print(text(f"{path}{name}", "bold"), *_series(run.snapshot, series, rows), "", sep="\n")
    on_disk, in_mirror = (
        [each for planned in by_run.values() for each in planned.values()]
        for by_run in (preview.planned, preview.in_mirror)
    )
    has_mirror = any(policy.mirror.to for policy in preview.volume.policies.values())
    out.print(text(_totals(on_disk) if on_disk else "no checkpoints" + " on the disk" * has_mirror))
    if in_mirror:
        out.print(text(f"in the mirror, {_totals(in_mirror)}"))
    for line in describe_passed_over(preview.plan.snapshot.passed_over):
        out.print(text(line), soft_wrap=True)
    # What is wrong with a single save stands in its row.
    for problem in (each for each in preview.report.problems if each.code not in set(State)):
        out.print(problem_lines(problem.code, problem.path, problem.message, problem.fix))


def _series(snapshot: RunSnapshot, series: Series, planned: Rows) -> list[RenderableType]:
    rows, places = zip(*(planned[checkpoint.key] for checkpoint in series.checkpoints), strict=True)
    ranked_by = ranking_metrics(series, snapshot.options.metrics)
    found = sorted({name for each in series.checkpoints for name in each.metrics}, key=_likeliest_first)
    names = [
        next(filter(None, (m.key_in(c.metrics) for c in series.checkpoints)), m.name) for m in ranked_by
    ] or found[:1]
    by_epoch = all(each.step is None for each in series.checkpoints if not each.has_fixed_name)
    shown = table(
        ">EPOCH" if by_epoch else ">STEP",
        "STATE",
        ">SIZE",
        *(f">{name}" for name in names),
        *(["WHERE"] if any(places) else []),
        "PLAN",
        "WHY~",
    )
    has_resumable = any(each.resumable for each in series.checkpoints)
    for row, place in zip(rows, places, strict=True):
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
            *([text(place)] if place else []),
            word(row.plan),
            text("; ".join([*notes, row.why])),
        )
    return [shown, *(_chart(names[0], rows) if names else [])]


def _likeliest_first(name: str) -> tuple[object, ...]:
    return not name.startswith(("eval", "val")), "loss" not in name, name


def _score(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.4g}"


def _chart(name: str, rows: Sequence[Planned]) -> list[Text]:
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
