"""Chooses the best checkpoint of a sweep."""

from collections.abc import Sequence

from ckptd.errors import UsageError
from ckptd.events import log
from ckptd.model.scores import Metric
from ckptd.resume.best_choice import explain_best, warn_of_unranked_mirror
from ckptd.resume.doubts import check_state_readable
from ckptd.resume.hold_and_verify import Choice, Chooser
from ckptd.resume.query import Query, best_first, metric_of
from ckptd.resume.retired import retired_error
from ckptd.resume.select_series import SeriesView, select_across_runs, snapshots_of, views_of
from ckptd.resume.skipped import describe_unusable
from ckptd.resume.target import Target
from ckptd.units import format_list


def best_across_runs(target: Target, query: Query) -> Choice | None:
    """Return the best good checkpoint of all runs, verified and held, or None if none has one."""
    target.check_listable()
    for run in target.runs:
        query.reader.probe(run)
    refs = select_across_runs(snapshots_of(target, query.reader), query.series)
    views = views_of(target, refs)
    check_state_readable(views)
    metrics = metrics_in_common(target, views)
    if not (choice := Chooser(target, query).hold_and_verify(refs)):
        recorded = (record.metric for run in target.runs if (record := run.cache.records.retirement))
        for metric in filter(None, [*query.options.metrics, *recorded][:1]):
            check_no_retired_run_is_better(target, metric, None)
        return None
    (metric,), views = metrics, views_of(target, refs)
    try:
        check_no_retired_run_is_better(target, metric, metric.score(choice.checkpoint.metrics))
    except BaseException:
        choice.release()
        raise
    for save in best_first(views):
        if save.full_path == choice.checkpoint.full_path:
            break
        log.warning(f"skipped {describe_unusable(save)}")
    scored = {
        run.path for run, series in views for c in series.available if metric.score(c.metrics) is not None
    }
    if unscored := sorted({str(ref.run.relative_to(target.path)) for ref in refs if ref.run not in scored}):
        log.warning(f"these runs have no {metric.name}, and were not compared: {format_list(unscored)}")
    explain_best(target, views, choice.checkpoint)
    if not query.mirror:
        warn_of_unranked_mirror(target)
    return choice


def metrics_in_common(target: Target, views: Sequence[SeriesView]) -> set[Metric]:
    """Return the metric by which the runs rank, if there is one. Raises UsageError for several."""
    metrics = {metric for view in views if (metric := metric_of([view]))}
    if len(metrics) > 1:
        found = format_list(sorted(map(str, metrics)))
        raise UsageError(f"the runs in {target.path} rank by different scores ({found}); give one --metric")
    return metrics


def check_no_retired_run_is_better(target: Target, metric: Metric, best: float | None) -> None:
    scored = [
        (metric.sign * score, run, retirement)
        for run in target.runs
        if (retirement := run.cache.records.retirement)
        for save in retirement.exports
        if (score := metric.score(save.metrics)) is not None
    ]
    if scored:
        score, run, retirement = min(scored, key=lambda row: row[0])
        if best is None or score < metric.sign * best:
            raise retired_error(run, retirement, f"has the best {metric.name}, but was retired")
