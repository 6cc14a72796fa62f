"""A run's row in the report, with the saves for its plot."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from ckptd.commands.preview import Planned, Preview
from ckptd.history.ranking import by_score, guessed_metric, likeliest_first, ranking_metrics, rivals_in
from ckptd.history.selection import main_series, resume_point
from ckptd.mirror.plan.commits import identifier_of
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.findings import DAMAGED, State
from ckptd.model.scores import Metric, usual_mode
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.structs import replace
from ckptd.report.contents import Mark, RunRow, RunState, SavePoint


def metric_of(snapshot: RunSnapshot) -> Metric | None:
    """Return what the run is ranked by, or else the likeliest of its scores whose direction is plain."""
    ranked = (ranking_metrics(series, snapshot.options.metrics) for series in main_series(snapshot.series))
    if own := next((metrics[0] for metrics in ranked if metrics), None):
        return own
    if snapshot.retirement and snapshot.retirement.metric:
        return snapshot.retirement.metric
    names = sorted(snapshot.score_names, key=likeliest_first)
    plain = (Metric(name, mode) for name in names if (mode := usual_mode(name)))
    return next(plain, None) or guessed_metric(names)


def run_row(
    preview: Preview, path: Path, owner: str, state: tuple[RunState, str], problems: int, size: int
) -> RunRow:
    snapshot = preview.runs[path].snapshot
    metric, own = metric_of(snapshot), snapshot.checkpoints.values()
    best, best_score = _best(snapshot, metric) if metric else (None, None)
    numbered = [save for save in own if not save.has_fixed_name] or list(own)
    by_epoch = all(save.step is None for save in numbered) and any(c.epoch is not None for c in numbered)
    exported = snapshot.retirement.exports if snapshot.retirement else ()
    return RunRow(
        path=path,
        owner=owner,
        state=state[0],
        evidence=state[1],
        problems=problems,
        bytes=size,
        last_save=max([*(save.written for save in own), *(save.written for save in exported)], default=None),
        metric=str(metric) if metric else None,
        best=best,
        best_score=best_score,
        counts="epoch" if by_epoch else "step",
        saves=_joined(_in_the_trash(snapshot, metric, by_epoch), _points(preview, path, metric, by_epoch)),
    )


def _best_save(snapshot: RunSnapshot, metric: Metric) -> Checkpoint | None:
    rivals = (save for series in main_series(snapshot.series) for save in rivals_in(series) if save.usable)
    return next(iter(by_score(rivals, metric)), None)


def _best(snapshot: RunSnapshot, metric: Metric) -> tuple[str | None, float | None]:
    """Return the name and score of the best save, which may be one whose weights `retire` has exported."""
    found = [(save.original_path, save.metrics)] if (save := _best_save(snapshot, metric)) else []
    found += (
        [(old.weights, old.metrics) for old in snapshot.retirement.exports] if snapshot.retirement else []
    )
    scored = [(name, score) for name, scores in found if (score := metric.score(scores)) is not None]
    return min(scored, key=lambda pair: metric.sign * pair[1]) if scored else (None, None)


def _joined(trash: Iterable[SavePoint], others: Iterable[SavePoint]) -> tuple[SavePoint, ...]:
    """Return all points, with a single one for a save that is both in the trash and in the mirror."""
    trashed, rest = list(trash), []
    places = {(point.name, point.step, point.score): index for index, point in enumerate(trashed)}
    for point in others:
        index = places.get((point.name, point.step, point.score)) if point.marks == ("mirrored",) else None
        if index is None:
            rest.append(point)
        else:
            trashed[index] = replace(trashed[index], marks=("trash", "mirrored"))
    return (*trashed, *rest)


def _in_the_trash(snapshot: RunSnapshot, metric: Metric | None, by_epoch: bool) -> Iterator[SavePoint]:
    for save in snapshot.trash:
        score, why = metric.score(save.scores) if metric else None, "`ckptd undelete` brings it back"
        step = None if by_epoch else save.step
        yield SavePoint(save.names[0], save.series, step, score, save.bytes, ("trash",), why)


def _points(preview: Preview, path: Path, metric: Metric | None, by_epoch: bool) -> Iterator[SavePoint]:
    plan = preview.runs[path]
    snapshot, mirrored = plan.snapshot, plan.mirror.comparison.mirrored if plan.mirror else {}
    best = _best_save(snapshot, metric) if metric else None
    resume_points = [resume_point(series) for series in snapshot.series if not series.is_final]
    on_both = set(mirrored.values())
    rows = [
        row
        for row in preview.in_mirror.get(path, {}).values()
        if identifier_of(row.checkpoint) not in on_both
    ]
    rows += preview.planned.get(path, {}).values()

    def marks(row: Planned) -> Iterator[Mark]:
        save = row.checkpoint
        if save.location is not Location.MIRROR:
            yield "kept" if row.plan == "keep" else "surplus"
        if save is best:
            yield "best"
        if save in resume_points:
            yield "resume"
        if save.state in DAMAGED or save.state is State.UNREADABLE or save.rejected:
            yield "damaged"
        elif save.suspicions:
            yield "suspect"
        if save.key in mirrored or save.location is Location.MIRROR:
            yield "mirrored"

    for row in sorted(rows, key=lambda row: row.checkpoint.time_and_step):
        save = row.checkpoint
        yield SavePoint(
            name=save.original_path,
            series=save.candidate.name.series,
            step=save.epoch if by_epoch else save.step,
            score=metric.score(save.metrics) if metric else None,
            bytes=save.size,
            marks=tuple(marks(row)),
            why="; ".join(filter(None, [_remark(save), row.why])),
        )


def _remark(save: Checkpoint) -> str:
    if save.location is Location.MIRROR:
        return "only in the mirror"
    if save.state is not State.GOOD:
        return save.state
    return "" if save.manifest.verified_at else "not verified yet"
