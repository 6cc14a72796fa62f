"""Which checkpoint to resume from, which is best, and which series a question is about."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from ckptd.layouts.names import DEFAULT_SERIES
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.files import Naming
from ckptd.model.findings import State
from ckptd.model.scores import Metric

# Times closer than this do not clearly say which of two saves came first.
_CLEAR_S = 2.0


def is_on_current_branch(checkpoint: Checkpoint) -> bool:
    """Whether it is one of the step-named saves of the line that training is on."""
    is_aside = checkpoint.superseded_by or checkpoint.restored_at is not None or checkpoint.quarantined
    return checkpoint.naming is not Naming.FIXED and not is_aside


def by_recency(series: Series) -> list[Checkpoint]:
    """Every save outside quarantine, in the order in which `resume` would try them."""
    present = [checkpoint for checkpoint in series.checkpoints if not checkpoint.quarantined]
    order = [checkpoint for checkpoint in present if is_on_current_branch(checkpoint)]
    # A fixed name can be stale, or a copy made long after its step, so it goes in by its step.
    fixed = [checkpoint for checkpoint in present if checkpoint.naming is Naming.FIXED]
    for extra in sorted(fixed, key=_merit_of_fixed):
        ahead = (
            at for at, other in enumerate(order) if other.naming is Naming.FIXED or _is_ahead(extra, other)
        )
        order.insert(next(ahead, len(order)), extra)
    return order + [c for c in present if c.naming is not Naming.FIXED and not is_on_current_branch(c)]


def _merit_of_fixed(checkpoint: Checkpoint) -> tuple[object, ...]:
    is_latest = "best" not in checkpoint.path.lower()
    step = checkpoint.step_or_epoch
    return is_latest, checkpoint.sequence, step is None, step or 0, not checkpoint.guarded, checkpoint.written


def _is_ahead(fixed: Checkpoint, other: Checkpoint) -> bool:
    if fixed.sequence < other.sequence:
        return False
    if fixed.stands_in_line and fixed.sequence > other.sequence:
        return True  # its original superseded a higher step, and so does it
    for own, others in ((fixed.step, other.step), (fixed.epoch, other.epoch)):
        if own is not None and others is not None:
            return own > others
    return fixed.written > other.written + _CLEAR_S or not fixed.probed


def resume_point(series: Series) -> Checkpoint | None:
    return next((each for each in by_recency(series) if each.usable and each.resumable), None)


def newest_good(series: Series) -> Checkpoint | None:
    return next((each for each in by_recency(series) if each.usable), None)


def anchors_of(series: Series) -> list[Checkpoint]:
    """The saves that must outlast any deletion."""
    return [each for each in (resume_point(series), newest_good(series)) if each]


def ranking_metrics(series: Series, configured: Sequence[Metric]) -> tuple[Metric, ...]:
    """Those configured, or else the one that the trainer itself ranks by."""
    own = (checkpoint.description.own_metric for checkpoint in series.checkpoints)
    return tuple(configured) or next(((metric,) for metric in own if metric), ())


def by_score(checkpoints: Iterable[Checkpoint], metric: Metric) -> list[Checkpoint]:
    """Best first, from saves given newest first. Missing and NaN scores do not rank; the later wins a tie."""
    sign = 1 if metric.mode == "min" else -1
    scored = [
        (sign * score, each) for each in checkpoints if (score := metric.score(each.metrics)) is not None
    ]
    scored.sort(key=lambda pair: (pair[0], pair[1].naming is Naming.FIXED, not pair[1].resumable))
    return [checkpoint for _, checkpoint in scored]


def best(series: Series, configured: Sequence[Metric]) -> Checkpoint | None:
    metrics = ranking_metrics(series, configured)
    ranked = by_score((each for each in series.checkpoints if each.usable), metrics[0]) if metrics else []
    return ranked[0] if ranked else None


def by_mtime_if_it_disagrees(series: Series) -> list[Checkpoint] | None:
    """The line as its mtimes would order it, if that clearly differs among saves found together."""
    line = [checkpoint for checkpoint in series.checkpoints if is_on_current_branch(checkpoint)]
    pairs = pairwise(line)
    if not any(new.sequence == old.sequence and old.written > new.written + _CLEAR_S for new, old in pairs):
        return None
    return sorted(line, key=lambda checkpoint: (checkpoint.sequence, checkpoint.written), reverse=True)


def main_series(every: Sequence[Series]) -> list[Series]:
    """The series that a question about the whole run could mean. More than one is ambiguous."""
    tests = (
        lambda series: any(each.resumable or not each.description.has_weights for each in series.checkpoints),
        lambda series: any(each.naming is not Naming.FIXED for each in series.checkpoints),
        lambda series: series.name == DEFAULT_SERIES and _others_are_single_copies(every),
    )
    left = list(every)
    for test in tests:
        left = list(filter(test, left)) or left
    return left


def _others_are_single_copies(every: Sequence[Series]) -> bool:
    """Such as `checkpoint-500.bak` or `checkpoint-500-merged`."""
    others = [series for series in every if series.name != DEFAULT_SERIES]
    return all(each.path.startswith(DEFAULT_SERIES) for series in others for each in series.checkpoints)


def never_finished(series: Series) -> bool:
    """Whether all there is, in quarantine too, is a first save that was cut short."""
    in_place = [checkpoint for checkpoint in series.checkpoints if not checkpoint.quarantined]
    return len(in_place) <= 1 and all(
        each.state in (State.WRITING, State.INCOMPLETE)
        and not each.ever_whole
        and not each.rejected
        # A fixed name is overwritten in place, so a torn one may have been the last of many.
        and each.naming is not Naming.FIXED
        for each in series.checkpoints
    )
