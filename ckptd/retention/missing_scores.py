"""The cases in which the best checkpoint of a series is unknown, so that none may be deleted."""

from collections.abc import Iterator
from typing import NamedTuple

from ckptd.history.ranking import ranking_metrics
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.scores import LoggedSave, Metric
from ckptd.retention.watched_run import WatchedRun

_SET_METRIC = "set keep.metric to a score that the saves have"
_SUPPLY_SCORES = "name a CSV or JSON Lines log with `scores`, use `ckptd score`, or set keep.best to 0"
_NAME_THE_LOG = "correct that, name the run's own log with `scores`, use `ckptd score`, or set keep.best to 0"
_LOG_THE_STEP = "log it under the number of its save, as with `step=`, and use `ckptd score` for these saves"


class MissingScores(NamedTuple):
    """What is missing, and how a person can supply it."""

    message: str
    fix: str


def why_best_is_unknown(run: WatchedRun, series: Series) -> MissingScores | None:
    if missing := why_scores_are_in_doubt(run, series):
        return missing
    prunable = list(filter(_could_be_pruned, series.available))
    if not run.policy.wants_best or len(prunable) < 2:
        return None
    metrics = ranking_metrics(series, run.policy.keep.metric)
    if not (run.policy.keep.unscored or any(m.key_in(save.metrics) for m in metrics for save in prunable)):
        saves = "saves" if all(save.has_fixed_name for save in prunable) else "numbered saves"
        return MissingScores(f"its {saves} have no scores, so any may be the best", _SUPPLY_SCORES)
    if (other := run.snapshot.listing.other_part) and not prunable[0].description.is_declared:
        message = f"its saves may belong with those in ../{other}, whose best may be at another step"
        return MissingScores(message, "to rank each folder alone, declare its layout; or set keep.best to 0")
    return None


def _could_be_pruned(save: Checkpoint) -> bool:
    """A fixed name stays on a disk, but a mirror prunes its versions."""
    return (
        save.location is Location.MIRROR or not save.has_fixed_name
    ) and not save.description.is_conversion


def why_scores_are_in_doubt(run: WatchedRun, series: Series) -> MissingScores | None:
    """Say what is missing, if the series has scores or a sign of them, and yet cannot be ranked."""
    keep = run.policy.keep
    if not (run.policy.wants_best or keep.metric):
        return None
    if doubt := _doubt_about_the_logs(run, series):
        return doubt
    names = {name for checkpoint in series.checkpoints for name in checkpoint.metrics}
    # What ckptd happens to find in logs is no reason to stop for someone who wants no best.
    if not run.policy.wants_best and run.snapshot.logs and names <= run.snapshot.logs.names:
        return None
    if not (found := ", ".join(sorted(names))):
        return _why_scores_are_expected(run, series) if run.policy.wants_best else None
    if not (metrics := ranking_metrics(series, keep.metric)):
        return MissingScores(f"there is no metric to rank the best by; found: {found}", _SET_METRIC)
    lacking = [m for m in metrics if not any(m.key_in(save.metrics) for save in series.checkpoints)]
    if any(depends_on_the_logs(run, series, metric) for metric in lacking):
        return _no_row_fits(run, series, lacking[0])
    # A metric that no series has is probably mistyped, and was meant to keep something here too.
    if absent := lacking or run.absent_metrics:
        return MissingScores(f"no save has a score called {absent[0].name}; found: {found}", _SET_METRIC)
    # A score in `last.pt` alone says nothing about the checkpoints that would be deleted.
    stepped = [save for save in series.checkpoints if not save.has_fixed_name]
    if run.policy.wants_best and not any(m.key_in(save.metrics) for m in metrics for save in stepped):
        return _why_scores_are_expected(run, series)
    # Of several metrics, one that the logs lack may be in a log that is not read.
    is_logged = any(depends_on_the_logs(run, series, metric) for metric in metrics)
    if is_logged and run.snapshot.unread_log and (others := [m for m in keep.metric if m not in metrics]):
        message = f"its saves lack {others[0].name}, and ckptd takes no scores from {run.snapshot.unread_log}"
        return MissingScores(message, _NAME_THE_LOG)
    return None


def _no_row_fits(run: WatchedRun, series: Series, metric: Metric) -> MissingScores:
    logs = run.snapshot.logs
    assert logs
    span = logs.spans.get(metric.key_in(logs.spans) or "")
    message = f"no row of {metric.name} in {span.log if span else logs.first_log} is clearly that of a save"
    saves = sorted(n for save in series.at(Location.RUN) if (n := save.step_or_epoch) is not None)
    if saves and span:
        message += f": the rows go from {span.first} to {span.last}, "
        message += f"and the saves from {saves[0]} to {saves[-1]}"
    return MissingScores(message, _LOG_THE_STEP)


def _doubt_about_the_logs(run: WatchedRun, series: Series) -> MissingScores | None:
    for checkpoint, metric, logged in lacking_a_row(run, series):
        assert run.snapshot.logs
        if doubt := run.snapshot.logs.doubt(logged, metric):
            return MissingScores(f"the {metric.name} of {checkpoint.path} is unknown: {doubt}", _NAME_THE_LOG)
    return None


def lacking_a_row(run: WatchedRun, series: Series) -> Iterator[tuple[Checkpoint, Metric, LoggedSave]]:
    """Yield the saves that could be deleted and lack a score for which only the logs can speak."""
    if not (log := run.snapshot.logs) or not run.policy.wants_best:
        return
    for metric in ranking_metrics(series, run.policy.keep.metric):
        if depends_on_the_logs(run, series, metric):
            for save in series.at(Location.RUN):
                logged = log.of(save.path, save.written)
                given = save.annotation.scores if save.annotation else {}
                is_known = metric.key_in(given if metric.key_in(logged.unclear) else save.metrics)
                if save.may_be_usable and not save.has_fixed_name and not is_known:
                    yield save, metric, logged


def depends_on_the_logs(run: WatchedRun, series: Series, metric: Metric) -> bool:
    if not (log := run.snapshot.logs):
        return False
    stepped = [save for save in series.checkpoints if not save.has_fixed_name]
    if any(metric.key_in(dict(save.candidate.name.metrics) | save.description.metrics) for save in stepped):
        return False
    # What was remembered from a log that is now refused, or begun afresh, ranks only the earlier saves.
    sightings = filter(None, (save.manifest.current_sighting for save in stepped))
    remembered = (scores for sighting in sightings for scores in sighting.logged_scores.values())
    is_remembered = not metric.key_in(log.other_names) and any(map(metric.key_in, remembered))
    return is_remembered or bool(metric.key_in(log.names))


def _why_scores_are_expected(run: WatchedRun, series: Series) -> MissingScores | None:
    """Return the sign that a series without scores has them where ckptd cannot read them."""
    logs = run.snapshot.logs
    if (log := run.policy.scores) and not (logs or run.snapshot.scores_advice):
        return MissingScores(f"no row of {log} has a save's step and a number", "correct the log or `scores`")
    if all(save.has_fixed_name for save in series.checkpoints):
        return None  # these are never deleted anyway
    if logs and (logged := [metric for metric in run.policy.keep.metric if metric.key_in(logs.spans)]):
        return _no_row_fits(run, series, logged[0])
    if logs:
        why = logs.refusal or f"no row in {logs.first_log} is clearly theirs"
        return MissingScores(f"its saves lack scores, and {why}", _NAME_THE_LOG)
    if run.snapshot.scores_advice:
        return MissingScores(
            "its saves lack scores, and nothing ties a tracker's run to them", _SUPPLY_SCORES
        )
    if unread := run.snapshot.unread_log:
        return MissingScores(f"its saves lack scores, and ckptd takes none from {unread}", _SUPPLY_SCORES)
    if any(save.zero_scores for save in series.checkpoints):
        return MissingScores(
            "the only scores are in the names, and they are all rounded to 0", _SUPPLY_SCORES
        )
    return None
