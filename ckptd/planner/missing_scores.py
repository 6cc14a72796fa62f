"""The cases in which the best checkpoint of a series is unknown, so that none may be deleted."""

from typing import NamedTuple

from ckptd.history.selection import ranking_metrics
from ckptd.model.checkpoint import Series
from ckptd.planner.inputs import WatchedRun

_SET_METRIC = "set keep.metric to a score that the saves have"


class MissingScores(NamedTuple):
    """What is missing, and how a person can supply it."""

    message: str
    fix: str


def why_best_is_unknown(run: WatchedRun, series: Series) -> MissingScores | None:
    keep = run.policy.keep
    if not (run.policy.wants_best or keep.metric):
        return None
    found = ", ".join(sorted({name for checkpoint in series.checkpoints for name in checkpoint.metrics}))
    if not found:
        return _why_scores_are_expected(run, series) if run.policy.wants_best else None
    if not (metrics := ranking_metrics(series, keep.metric)):
        return MissingScores(f"there is no metric to rank the best by; found: {found}", _SET_METRIC)
    lacking = [m for m in metrics if not any(m.key_in(each.metrics) for each in series.checkpoints)]
    # A metric that no series has is probably mistyped, and was meant to keep something here too.
    if absent := lacking or run.absent_metrics:
        return MissingScores(f"no save has a score called {absent[0].name}; found: {found}", _SET_METRIC)
    # A score in `last.pt` alone says nothing about the checkpoints that would be deleted.
    stepped = [each for each in series.checkpoints if not each.has_fixed_name]
    if run.policy.wants_best and not any(m.key_in(each.metrics) for m in metrics for each in stepped):
        return _why_scores_are_expected(run, series)
    return None


def _why_scores_are_expected(run: WatchedRun, series: Series) -> MissingScores | None:
    """Return the sign that a series without scores has them where ckptd cannot read them."""
    if log := run.policy.scores:
        return MissingScores(f"no row of {log} has a save's step and a number", "correct the log or `scores`")
    if all(each.has_fixed_name for each in series.checkpoints):
        return None  # these are never deleted anyway
    fix = "name a CSV or JSON Lines log with `scores`, use `ckptd score`, or set keep.best to 0"
    if unread := run.snapshot.unread_log:
        return MissingScores(f"its saves lack scores, and ckptd does not read those in {unread}", fix)
    if any(each.zero_scores for each in series.checkpoints):
        return MissingScores("the only scores are in the names, and they are all rounded to 0", fix)
    return None
