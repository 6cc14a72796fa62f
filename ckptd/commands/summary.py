"""`ckptd ls --summary`: one line for each run, the best first."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ckptd.commands.preview import Preview
from ckptd.history.ranking import by_score, guessed_metric, ranking_metrics
from ckptd.history.selection import main_series, newest_good, resume_order
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.files import path_in
from ckptd.model.findings import State
from ckptd.model.scores import Metric
from ckptd.model.snapshot import RunSnapshot
from ckptd.resume.results import RunSummary
from ckptd.store.usage import bytes_under


def summarise_runs(preview: Preview) -> list[RunSummary]:
    """Return the runs ranked by one metric. Those that lack it follow, by their paths."""
    every = (run.snapshot for path, run in preview.plan.runs.items() if path in preview.runs)
    snapshots = sorted(
        (snapshot for snapshot in every if snapshot.checkpoints or snapshot.retirement),
        key=lambda snapshot: snapshot.path,
    )
    metric = _shared_metric(snapshots)
    sign = -1 if metric and metric.mode == "max" else 1
    rows = [_summary(snapshot, metric, preview) for snapshot in snapshots]
    return sorted(rows, key=lambda row: (row.best_score is None, sign * (row.best_score or 0)))


def _shared_metric(snapshots: Sequence[RunSnapshot]) -> Metric | None:
    """Return the metric that most runs rank by. A run that has none counts for a loss, and loses a tie."""
    counts = Counter(metric for snapshot in snapshots for metric in _metrics_of(snapshot))
    others = (snapshot for snapshot in snapshots if not any(_metrics_of(snapshot)))
    counts.update(filter(None, (guessed_metric(snapshot.score_names) for snapshot in others)))
    return counts.most_common(1)[0][0] if counts else None


def _metrics_of(snapshot: RunSnapshot) -> Iterator[Metric]:
    for series in main_series(snapshot.series):
        yield from ranking_metrics(series, snapshot.options.metrics)[:1]
    if snapshot.retirement and not snapshot.has_saves:
        yield from filter(None, [*snapshot.options.metrics, snapshot.retirement.metric][:1])


def _summary(snapshot: RunSnapshot, metric: Metric | None, preview: Preview) -> RunSummary:
    every = main_series(snapshot.series)
    hopeful = [save for series in every for save in resume_order(series) if save.may_be_usable]
    retired = snapshot.retirement.exports if snapshot.retirement else ()
    scored = [(metric.score(c.metrics), c.full_path) for c in by_score(hopeful, metric)[:1]] if metric else []
    scored += [
        (metric.score(save.metrics), path_in(snapshot.path, save.weights)) for save in retired if metric
    ]
    ranked = sorted((score, path) for score, path in scored if score is not None)
    score, best = (ranked[-1] if metric and metric.mode == "max" else ranked[0]) if ranked else (None, None)
    latest = hopeful[0] if hopeful else None
    # A final model may not say how far training had come.
    counted = next((save for save in hopeful if save.step_or_epoch is not None), None)
    last_retired = max(retired, key=lambda save: save.written, default=None)
    is_retired = bool(snapshot.retirement) and not (
        latest and last_retired and latest.written > last_retired.written
    )
    shown = last_retired if is_retired else latest
    own = [save for save in snapshot.candidates.values() if save.location is Location.RUN]
    entries = [path_in(snapshot.path, entry) for save in own for entry in save.candidate.entries]
    surplus = (
        planned.checkpoint
        for planned in preview.planned.get(snapshot.path, {}).values()
        if planned.plan != "keep"
    )
    return RunSummary(
        path=snapshot.path,
        metric=str(metric) if metric else None,
        best_score=score,
        best=best,
        step=numbered.step if (numbered := last_retired if is_retired else counted) else None,
        epoch=counted.epoch if counted and not is_retired else None,
        written=shown.written if shown else None,
        health="retired" if is_retired else next(filter(None, map(_trouble, every)), "good"),
        checkpoints=len(snapshot.checkpoints),
        bytes=bytes_under([*entries, snapshot.state_folder]),
        prunable_bytes=sum(save.candidate.footprint.bytes for save in surplus),
        unverified=sum(save.state is State.UNVERIFIED for save in snapshot.checkpoints.values()),
        may_be_prunable_bytes=sum(save.size for save in preview.runs[snapshot.path].soon_surplus),
        trash_bytes=sum(trashed.bytes for trashed in snapshot.trash),
    )


def _trouble(series: Series) -> str | None:
    """Return the state of the latest save if it is not good, or else what is wrong with the training."""
    order: list[Checkpoint] = [save for save in resume_order(series) if not save.rejected]
    if not order:
        return "rejected" if series.available else State.INCOMPLETE
    if order[0].state not in (State.GOOD, State.UNVERIFIED):
        return order[0].state
    if series.suspicions:
        return "suspect"
    return None if order[0] is newest_good(series) else State.UNVERIFIED
