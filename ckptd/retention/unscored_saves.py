"""The saves that may yet prove to be the best, since their score is late or cannot be read."""

from collections.abc import Iterator

from ckptd.history.late_scores import still_to_be_scored
from ckptd.history.ranking import ranking_metrics, why_unreadable
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.findings import State
from ckptd.model.reasons import Why
from ckptd.model.scores import Metric
from ckptd.retention.missing_scores import depends_on_the_logs, lacking_a_row
from ckptd.retention.rules import Reasons
from ckptd.retention.watched_run import WatchedRun


def awaiting_scores(run: WatchedRun, series: Series, now: float) -> Reasons:
    """Yield each with the reason to keep it, if the best is wanted."""
    if not run.policy.wants_best:
        return
    for metric in ranking_metrics(series, run.policy.keep.metric):
        for save, why in unreadable_scores(series, metric):
            yield (
                save,
                Why.SCORE_UNREADABLE.reason(f"may be the best: its {metric.name} is unknown, as {why}"),
            )
        if not depends_on_the_logs(run, series, metric):
            yield from _late(run, series, metric, now)
    # A row may not have been flushed yet, or may have been lost in a crash.
    for save, metric, logged in lacking_a_row(run, series):
        if not metric.key_in(logged.skipped):
            text = f"may be the best: the log has no {metric.name} for it so far"
            yield save, Why.UNSCORED.reason(text)


def _late(run: WatchedRun, series: Series, metric: Metric, now: float) -> Reasons:
    text = f"may be the best: it has no {metric.name} so far"
    for save, witnesses, is_just_passed in still_to_be_scored(run.snapshot, series, metric, now):
        if is_just_passed:
            yield (
                save,
                Why.SCORES_MAY_COME.reason(f"{text}, and a later save got its own less than an hour ago"),
            )
        else:
            yield save, Why.UNSCORED.reason(f"{text}, and the scores begin later" if witnesses else text)
        yield from ((checkpoint, Why.SCORES_MAY_COME.reason()) for checkpoint in witnesses)


def unreadable_scores(series: Series, metric: Metric) -> Iterator[tuple[Checkpoint, str]]:
    for save in series.at(Location.RUN, Location.MIRROR):
        if save.has_fixed_name or save.rejected or not (why := why_unreadable(save, metric)):
            continue
        # A mistyped `metadata.json` makes a save incomplete, though its tensors are sound.
        is_sound = all(finding.file.endswith(".json") for finding in save.findings if finding.state)
        if is_sound and save.state is not State.WRITING:
            yield save, why
