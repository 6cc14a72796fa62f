"""What keeps the best save of a series in doubt, and needs a person."""

import shlex
from collections.abc import Iterator, Mapping

from ckptd.history.node_shares import gets_scores_from_another_node
from ckptd.history.ranking import doubtful_directions, ranking_metrics
from ckptd.history.wording import describe_direction
from ckptd.model.checkpoint import Series
from ckptd.model.problems import ProblemCode
from ckptd.model.reasons import Reason, Why
from ckptd.retention.missing_scores import why_best_is_unknown
from ckptd.retention.unscored_saves import unreadable_scores
from ckptd.retention.watched_run import WatchedRun

# An evaluator that is this many saves behind may have died.
_OVERDUE_SAVES = 5


def score_problems(
    run: WatchedRun, series: Series, reasons: Mapping[str, list[Reason]]
) -> Iterator[tuple[ProblemCode, str, str]]:
    """Yield each problem's code, message and fix."""
    if (
        run.snapshot.score_error
        or run.awaits_other_runs
        or gets_scores_from_another_node([series])
        or not all(checkpoint.probed for checkpoint in series.available)
    ):
        return
    metrics = ranking_metrics(series, run.policy.keep.metric) if run.policy.wants_best else ()
    for metric in doubtful_directions(metrics):
        fix = f"if it is meant, set keep.metric to {metric},{metric.opposite}; both extremes stay"
        yield ProblemCode.METRIC_DIRECTION, describe_direction(metric), fix
    for metric in metrics:
        for save, why in list(unreadable_scores(series, metric))[:1]:
            command = shlex.join(["ckptd", "score", str(save.full_path), f"{metric.name}=VALUE"])
            message = f"the {metric.name} of {save.path} is unknown, as {why}"
            yield ProblemCode.SCORES_UNREADABLE, message, f"correct that, or run `{command}`; the save stays"
    advice = f"{run.snapshot.scores_advice}; otherwise " if run.snapshot.scores_advice else ""
    logs = run.snapshot.logs
    # A logger may not have flushed its first rows by the first save.
    if len(series.checkpoints) == 1 and (advice or (logs and not logs.refusal)):
        return
    if missing := why_best_is_unknown(run, series):
        fix = advice + missing.fix
        if advice and any(save.description.metrics for save in series.checkpoints):
            fix = f"{missing.fix}; or, {run.snapshot.scores_advice}"  # the name is more likely to be wrong
        fix += "; nothing in this series is deleted until then"
        yield ProblemCode.METRIC_MISSING, missing.message, fix
        return
    waiting = [
        checkpoint
        for checkpoint in series.checkpoints
        if any(r.code is Why.UNSCORED for r in reasons[checkpoint.key])
    ]
    if len(waiting) >= _OVERDUE_SAVES and not run.policy.keep.unscored:
        message = f"{len(waiting)} saves stay only because they have no score yet, from {waiting[-1].path} on"
        fix = "check what scores them; to let one go unmeasured, give it the score nan with `ckptd score`"
        if logs and any(metric.key_in(logs.names) for metric in metrics):
            fix = (
                f"check that {logs.first_log} has a row at each one's step, or score them with `ckptd score`"
            )
        yield ProblemCode.METRIC_MISSING, message, advice + fix
