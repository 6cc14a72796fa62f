"""How `ls` and `run --once --dry-run` show a plan."""

import shlex
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from ckptd.catalog.index import build_index
from ckptd.cli.render.tables import problem_lines, styled, table_lines, terminal_width, wrapped
from ckptd.commands.preview import Planned, Preview
from ckptd.history.ranking import likeliest_first, ranking_metrics
from ckptd.history.score_sources import IN_THE_SAVE, score_sources
from ckptd.history.wording import describe_passed_over
from ckptd.mirror.plan.commits import identifier_of, key_of
from ckptd.mirror.plan.mirror_plan import MirrorPlan
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.findings import State
from ckptd.model.snapshot import RunSnapshot, Trashed
from ckptd.model.structs import replace
from ckptd.planner.run_plan import RunPlan
from ckptd.planner.trash import best_in_trash
from ckptd.units import format_count, format_duration, format_list, format_score, format_size

_BARS = "▁▂▃▄▅▆▇█"
_CHART_SAVES = 24
_UNBROKEN_NAME = 24  # a name up to this length stays on one line, so that it can be copied

# By key: each row, and where its save is if the run has a mirror.
Rows = dict[str, tuple[Planned, str | None]]


def listing_document(preview: Preview) -> dict[str, Any]:
    """Return each run as its index would have it, with the plan added."""
    documents, purged = [], _purged(preview)
    for path, run in _shown(preview).items():
        planned = preview.planned.get(path, {})
        keep = {key: item.keep for key, item in planned.items()}
        index = msgspec.to_builtins(build_index(run.snapshot, keep))
        by_path = {item.checkpoint.path: item for item in planned.values()}
        for entry in index["checkpoints"]:
            row = by_path[entry["path"]]
            entry |= {"plan": row.plan, "why": row.why, "score_sources": score_sources(row.checkpoint)}
        mirror = _mirror_document(run, preview.in_mirror[path]) if run.mirror else None
        trash = [
            {
                "path": trashed.names[0],
                "step": trashed.step,
                "bytes": trashed.bytes,
                "deleted": trashed.deleted_at,
            }
            | {"plan": "delete" if trashed.folder in purged else "keep"}
            for trashed in run.snapshot.trash
        ]
        documents.append({"path": path, **index, "mirror": mirror, "trash": trash})
    return {
        "schema": 1,
        "runs": documents,
        "volumes": preview.report.volumes,
        "problems": preview.report.problems,
        "passed_over": [
            {"path": passed.path, "why": passed.why} for passed in preview.plan.snapshot.passed_over
        ],
    }


def _shown(preview: Preview) -> dict[Path, RunPlan]:
    return {
        path: run
        for path, run in preview.runs.items()
        if path in preview.planned or preview.in_mirror.get(path) or run.snapshot.trash
    }


def _mirror_document(run: RunPlan, planned: dict[str, Planned]) -> dict[str, Any]:
    on_disk = set(run.mirror.comparison.mirrored.values()) if run.mirror else set()
    checkpoints = [
        {
            "id": identifier_of(save := row.checkpoint),
            "path": save.path,
            "series": save.candidate.name.series,
            "step": save.step,
            "epoch": save.epoch,
            "state": save.state,
            "resumable": save.resumable,
            "rejected": save.rejected,
            "metrics": save.metrics,
            "bytes": save.size,
            "written": save.written,
            "on_disk": identifier_of(save) in on_disk,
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
    lines = []
    for path, run in _shown(preview).items():
        own, every = preview.planned.get(path, {}), run.snapshot.series
        rows: Rows = {key: (row, None) for key, row in own.items()}
        if run.mirror:
            rows = _with_the_mirror(run.mirror, own, preview.in_mirror[path])
            every = tuple(run.mirror.comparison.together)
        for series in every:
            name = f"  ({series.name})" if series.is_final or sum(not s.is_final for s in every) > 1 else ""
            lines += [styled(f"{path}{name}", bold=True), *_series(run.snapshot, series, rows), ""]
    for path, planned in preview.runs.items():
        if planned.snapshot.retirement:
            lines += wrapped(f"{path} was retired; `ckptd why` says where its weights are")
    on_disk, in_mirror = (
        [item for planned in by_run.values() for item in planned.values()]
        for by_run in (preview.planned, preview.in_mirror)
    )
    has_mirror = any(policy.mirror.to for policy in preview.volume.policies.values())
    lines += wrapped(_totals(on_disk) if on_disk else "no saves" + " on the disk" * has_mirror)
    if count := sum(item.to_trash for item in on_disk):
        lines += wrapped(
            f"the trash would take {count} of those, so that `ckptd undelete` can bring them back"
        )
    if any(run.soon_surplus for run in preview.runs.values()):
        unread = format_count(sum(item.checkpoint.state is State.UNVERIFIED for item in on_disk), "save")
        lines += wrapped(f"with {unread} not verified, more may be surplus; leave out --quick to see")
    if in_mirror:
        lines += wrapped(f"in the mirror, {_totals(in_mirror)}")
    lines += (line for text in _about_the_trash(preview) for line in wrapped(text))
    for line in describe_passed_over(preview.plan.snapshot.passed_over):
        lines += wrapped(line)
    # What is wrong with a single save stands in its row.
    for problem in (problem for problem in preview.report.problems if problem.code not in set(State)):
        lines += problem_lines(problem.code, problem.path, problem.message, problem.fix)
    print(*lines, sep="\n")


def _purged(preview: Preview) -> set[Path]:
    return {discard.folder for disk in preview.plan.disks for discard in disk.discards if discard.trashed}


def _about_the_trash(preview: Preview) -> Iterator[str]:
    def listed(saves: Sequence[Trashed]) -> str:
        size = format_size(sum(trashed.bytes for trashed in saves))
        return f"{len(saves)} ({size}): {format_list([trashed.names[0] for trashed in saves])}"

    purged = _purged(preview)
    for path, run in preview.runs.items():
        if trash := run.snapshot.trash:
            yield f"in the trash, {listed(trash)}; `ckptd undelete {shlex.quote(str(path))}` brings them back"
        if better := best_in_trash(run.snapshot) if trash else None:
            yield f"{better.names[0]} in the trash has a better score than any save that is kept"
        if leaving := [trashed for trashed in trash if trashed.folder in purged]:
            yield f"of those, the next pass would remove for good {listed(leaving)}"


def _series(snapshot: RunSnapshot, series: Series, planned: Rows) -> list[str]:
    rows, places = zip(*(planned[checkpoint.key] for checkpoint in series.checkpoints), strict=True)
    saves, now = [row.checkpoint for row in rows], time.time()
    ranked_by = ranking_metrics(series, snapshot.options.metrics)
    found = sorted({name for save in saves for name in save.metrics}, key=likeliest_first)
    metrics = [next(filter(None, (m.key_in(c.metrics) for c in saves)), m.name) for m in ranked_by] or found[
        :1
    ]
    numbered = [save for save in saves if not save.has_fixed_name]
    by_epoch = all(save.step is None for save in numbered or saves)
    numbers = [save.epoch if by_epoch else save.step for save in saves]
    names = list(map(_name_in_run, saves))
    columns: dict[str, Sequence[object]] = {"NAME" + "~" * (max(map(len, names)) > _UNBROKEN_NAME): names}
    # A terminal needs the room for the reasons.
    if not terminal_width() or any(
        str(number) not in name for number, name in zip(numbers, names, strict=True)
    ):
        columns[">EPOCH" if by_epoch else ">STEP"] = numbers
    columns[">AGE"] = [format_duration(max(1, now - save.written)) for save in saves]
    columns["STATE"] = ["rejected" if c.rejected else "share" if c.share else c.state for c in saves]
    columns[">SIZE"] = [format_size(save.size) for save in saves]
    for name in metrics:
        columns[f">{name}"] = [
            format_score(save.metrics[name]) if name in save.metrics else None for save in saves
        ]
    if any(places):
        columns["WHERE"] = places
    columns["PLAN"] = [row.plan for row in rows]
    has_resumable = any(save.resumable for save in saves)
    columns["WHY~"] = [
        "weights only; " * (has_resumable and save.may_be_usable and not save.resumable) + row.why
        for save, row in zip(saves, rows, strict=True)
    ]
    lines = table_lines(list(columns), list(zip(*columns.values(), strict=True)))
    return lines + (_chart(metrics[0], saves) if metrics else []) + _sources(metrics, saves)


def _sources(names: Sequence[str], newest_first: Sequence[Checkpoint]) -> list[str]:
    """Return lines that say where the scores came from, unless each save holds its own."""
    lines, sources = [], {save: score_sources(save) for save in reversed(newest_first)}
    for name in names:
        by_source = defaultdict(list)
        for save in (save for save in sources if name in save.metrics):
            by_source[sources[save][name]].append(_name_in_run(save))
        if by_source.keys() <= IN_THE_SAVE:
            continue
        for source, saves in by_source.items():
            whose = f" of {format_list(saves, 2)}" * (len(by_source) > 1)
            lines += wrapped(f"{name}{whose} is from {source}")
    return lines


def _name_in_run(checkpoint: Checkpoint) -> str:
    if checkpoint.location is Location.QUARANTINE:
        return checkpoint.names[0]
    return checkpoint.original_path


def _chart(name: str, newest_first: Sequence[Checkpoint]) -> list[str]:
    """Return a line that shows how the score has moved, if there are enough saves for one."""
    scores = (save.metrics.get(name) for save in reversed(newest_first) if not save.has_fixed_name)
    points = [score for score in scores if score is not None][-_CHART_SAVES:]
    if len(points) < 3:
        return []
    low, high = min(points), max(points)
    if format_score(low) == format_score(high):
        return []
    span = high / 2 - low / 2 or 1.0  # halved, since the difference itself could overflow
    bars = "".join(_BARS[round((score / 2 - low / 2) / span * (len(_BARS) - 1))] for score in points)
    return wrapped(f"{name} over time: {bars} (lowest {format_score(low)}, highest {format_score(high)})")


def _totals(everything: list[Planned]) -> str:
    def amount(rows: list[Planned]) -> str:
        return f"{len(rows)} ({format_size(sum(row.checkpoint.size for row in rows))})"

    plans = {plan: [row for row in everything if row.plan == plan] for plan in ("keep", "surplus", "delete")}
    return f"total {amount(everything)}: " + ", ".join(
        f"{plan} {amount(rows)}" for plan, rows in plans.items() if rows
    )
