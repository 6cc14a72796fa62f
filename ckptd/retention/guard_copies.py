"""When a series is guarded, which of its saves get a copy, and when such a duplicate may go."""

import math
from collections.abc import Mapping, Sequence

from ckptd.config.settings import Policy
from ckptd.history.changes import tensor_times
from ckptd.history.lone_copies import is_further
from ckptd.history.selection import anchors_of, resume_order
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.position import Position
from ckptd.model.reasons import Reason, Why
from ckptd.retention.rules import Reasons
from ckptd.retention.safeguards import held_or_protected
from ckptd.retention.space import save_rate

# So many of the saves whose score is still to come outlast a trainer's rotation. That bounds their room.
MOST_UNSCORED = 4
_PATIENCE_AFTER_A_START_S = 86400.0
_VALUED = (Why.BEST, Why.LAST_HEALTHY, Why.LAST_FULL)
_UNSCORED = (Why.UNSCORED, Why.SCORE_UNREADABLE, Why.SCORES_UNKNOWN)

ReasonsByKey = Mapping[str, Sequence[Reason]]


def guarded_until(series: Series, policy: Policy) -> float:
    """Return the time up to which the series is guarded, unless it saves again."""
    if series.is_final or not policy.guard:
        return -math.inf
    if policy.guard is True:
        return math.inf
    if not (rate := save_rate(series)):
        return -math.inf
    last = max(map(_saved_at, series.at(Location.RUN)))
    if series.job_started_at is not None:
        return max(last, series.job_started_at) + max(rate.patience, _PATIENCE_AFTER_A_START_S)
    return -math.inf if last <= series.ended_at else last + rate.patience


def _saved_at(save: Checkpoint) -> float:
    return min(save.written, max(tensor_times(save.candidate.members), default=math.inf) / 1e9)


def resume_points(series: Series) -> list[Checkpoint]:
    """Return the newest good save in the run, the newest settled one, and every good fixed name."""
    good = [save for save in resume_order(series) if save.usable and save.location is Location.RUN]
    preferred = [save for save in good if save.resumable] or good
    settled = next((save for save in preferred if save.settled), None)
    return [save for save in good if save is preferred[0] or save is settled or save.has_fixed_name]


def worth_guarding(
    series: Series, partners: Sequence[Series], policy: Policy, reasons: ReasonsByKey, now: float
) -> list[Checkpoint]:
    """Return the saves that should have a copy. A pinned fixed name has one whatever the policy says."""
    if now >= guarded_until(series, policy):
        return [save for save in series.at(Location.RUN) if save.is_pinned and _is_good_fixed_name(save)]
    good = [save for save in series.at(Location.RUN) if save.usable]
    beside = valued_positions(partners, reasons)
    valued = (save for save in good if _is_valued(save, reasons) or save.position in beside)
    unscored = [save for save in good if any(r.code in _UNSCORED for r in reasons[save.key])]
    kept = (save for save in (*valued, *unscored[:MOST_UNSCORED]) if reasons[save.key])
    return list(dict.fromkeys([*resume_points(series), *kept]))


def valued_positions(every: Sequence[Series], reasons: ReasonsByKey) -> set[Position]:
    """Return the steps at which these series have a best, pinned or last healthy save."""
    saves = (save for series in every for save in series.available)
    return {save.position for save in saves if save.position and _is_valued(save, reasons)}


def _is_valued(save: Checkpoint, reasons: ReasonsByKey) -> bool:
    return save.is_pinned or any(reason.code in _VALUED for reason in reasons[save.key])


def _is_good_fixed_name(save: Checkpoint) -> bool:
    return save.usable and save.has_fixed_name


def keep_duplicates(series: Series, wanted: Sequence[Checkpoint], policy: Policy, now: float) -> Reasons:
    """Keep the copy of each wanted save, and any other until a later save has a copy of its own."""
    if not series.duplicates:
        return
    is_guarded, guarded = now < guarded_until(series, policy), series.current_copies
    order = {save.key: rank for rank, save in enumerate(resume_order(series))}
    safe = series.safe_keys
    successors = [save for save in resume_points(series) if save.key in safe and save.settled]
    for copy in series.duplicates:
        assert copy.origin
        yield from held_or_protected(copy)
        if not anchors_of(series):
            yield copy, Why.NO_GOOD_CHECKPOINT.reason()
        is_replaced = any(
            (not later.resumable, order[later.key]) < (not copy.resumable, order[copy.origin.key])
            and not is_further(copy, later)
            for later in successors
        )
        if copy.origin.is_outdated and copy.origin.key in guarded:
            continue
        is_wanted = any(save.key == copy.origin.key for save in wanted)
        if (is_guarded and (is_wanted or not (is_replaced or copy.rejected))) or deletes_nothing(policy):
            yield copy, Why.GUARD_COPY.reason()


def deletes_nothing(policy: Policy) -> bool:
    """Whether even old copies stay, since guard is off and no keep rule is set."""
    return not (policy.guard or policy.keep.prunes)
