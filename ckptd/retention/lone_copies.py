"""Which guard copies stay once the trainer has removed or overwritten their originals."""

import math
from collections.abc import Collection, Sequence
from itertools import islice

from ckptd.config.settings import Policy
from ckptd.history.late_scores import OUT_OF_ORDER_S
from ckptd.history.lone_copies import is_further
from ckptd.history.ranking import has_score, ranking_metrics
from ckptd.history.selection import resume_order
from ckptd.history.succession import Refusal, succeeds
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.files import Naming
from ckptd.model.findings import DAMAGED
from ckptd.model.reasons import Why
from ckptd.model.structs import replace
from ckptd.retention.guard_copies import (
    MOST_UNSCORED,
    deletes_nothing,
    guarded_until,
    resume_points,
)
from ckptd.retention.rules import Reasons, keep_best, keep_possible_best
from ckptd.retention.safeguards import held_or_protected, recently_restored


def ranking_of(policy: Policy) -> str:
    """Return a label for the way in which the best is chosen, which is empty if the best is not wanted."""
    rule = "best", _best_count(policy), *policy.keep.metric, policy.scores or ""
    return " ".join(map(str, rule)) if policy.wants_best else ""


def _best_count(policy: Policy) -> int:
    return max(policy.keep.best_count, policy.archive.best or 0)


def keep_lone_copies(series: Series, policy: Policy, now: float, has_logs: bool = False) -> Reasons:
    if not (copies := series.at(Location.GUARD)):
        return
    is_guarded = now < guarded_until(series, policy)
    # While a trainer is at work, only a save that it cannot destroy takes the place of a copy.
    safe = series.safe_keys if is_guarded else {save.key for save in series.at(Location.RUN)}
    successors = [save for save in resume_points(series) if save.key in safe]
    if any(save.resumable for save in successors):  # then weights alone need no copy
        numbered = (save for save in series.at(Location.RUN) if save.usable and not save.has_fixed_name)
        successors += islice((save for save in numbered if not save.resumable), 1)
    later_copies = [save for save in copies if save.usable and not (save.is_withdrawn or save.superseded_by)]
    order = {save.key: rank for rank, save in enumerate(resume_order(series))}
    for copy in copies:
        yield from held_or_protected(copy)
        yield from recently_restored(copy, now)
        if deletes_nothing(policy):
            yield copy, Why.GUARD_COPY.reason()
        elif copy.is_withdrawn and copy.may_be_usable:
            yield copy, Why.GUARD_COPY.reason("nothing was saved since it was removed")
        elif not any(_replaces(save, copy, order) for save in (*successors, *later_copies[:1])):
            is_abandoned = copy.manifest.left_behind and any(is_further(copy, save) for save in successors)
            yield copy, (Why.SUPERSEDED if is_abandoned else Why.GUARD_COPY).reason()
        if _was_ranked_otherwise(series, copy, policy):
            yield copy, Why.BEST.reason("may be the best by the rules under which it was guarded")
    if policy.wants_best:
        yield from _best(series, policy, safe)
        yield from _unscored(series, policy, now, has_logs)


def _replaces(later: Checkpoint, copy: Checkpoint, order: dict[str, int]) -> bool:
    assert copy.origin
    if copy.state in DAMAGED or copy.rejected:
        return later.settled
    # A restart from an earlier step may be a mistake, and this copy may be all that is left from before.
    if is_further(copy, later) or copy.needs_probing:
        return False
    # A name that is overwritten may never settle.
    if isinstance(succeeds(replace(later, settled=True), copy), Refusal):
        return False
    if copy.has_fixed_name and copy.origin.key in order:
        return later.key == copy.origin.key or (later.names == copy.names and later.sequence > copy.sequence)
    return later.settled and order[later.key] < order[copy.key]


def _was_ranked_otherwise(series: Series, copy: Checkpoint, policy: Policy) -> bool:
    """Whether it may have stayed as the best under other rules, and the present ones say nothing of it."""
    assert copy.origin
    if copy.origin.ranking in ("", ranking_of(policy)) or not copy.may_be_usable:
        return False
    if not policy.wants_best:
        # A rule such as keep-latest never deletes `best.pt`, so it must not delete its best version either.
        return copy.has_fixed_name or not policy.keep.prunes
    return not any(metric.key_in(copy.metrics) for metric in ranking_metrics(series, policy.keep.metric))


def _best(series: Series, policy: Policy, safe: Collection[str]) -> Reasons:
    """Keep the copies that are among the best of all saves, where each version of a fixed name is one."""
    keep = policy.keep.model_copy(update={"best": _best_count(policy)})
    copies = {save.key: save for save in series.at(Location.GUARD)}
    saves = [
        replace(_as_numbered(save), settled=save.key in safe or save.key in copies)
        for save in _without_twins([*series.at(Location.RUN), *copies.values()])
    ]
    # What an abandoned training had reached takes no slot from the present one.
    for ranked in (saves, [save for save in saves if not save.manifest.left_behind]):
        for rule in (keep_best, keep_possible_best):
            found = rule(Series(series.name, tuple(ranked)), keep)
            yield from ((copies[c.key], r) for c, r in found if c.key in copies)


def _as_numbered(save: Checkpoint) -> Checkpoint:
    name = replace(save.candidate.name, naming=Naming.STEPPED)
    return replace(save, candidate=replace(save.candidate, name=name)) if save.has_fixed_name else save


def _without_twins(saves: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Leave out each that only repeats an earlier one, as `best.pt` repeats a version of `last.pt`."""
    found: dict[object, Checkpoint] = {}
    for save in saves:
        is_known = save.usable and save.step_or_epoch is not None
        state = save.epoch, save.step, save.resumable, save.manifest.left_behind, *save.metrics.items()
        found.setdefault(state if is_known else save.key, save)
    return list(found.values())


def _unscored(series: Series, policy: Policy, now: float, has_logs: bool) -> Reasons:
    """Keep the newest few copies whose score may still come."""
    saves = [save for save in series.checkpoints if save.may_be_usable]
    patience = math.inf if policy.keep.unscored else 0.0 if policy.settle == 0 else OUT_OF_ORDER_S
    for metric in ranking_metrics(series, policy.keep.metric):
        is_expected = bool(has_logs or policy.scores or policy.keep.unscored) or has_score(series, metric)
        waiting = []
        for save in saves:
            if metric.key_in(save.metrics) and (not patience or now >= save.scored_at + patience):
                break
            is_measured = metric.key_in(save.metrics) or metric.key_in(save.description.skipped_scores)
            if (
                save.location is Location.GUARD
                and not is_measured
                and (is_expected or not save.has_fixed_name)
            ):
                waiting.append(save)
        reason = Why.UNSCORED.reason(f"may be the best: it has no {metric.name} so far")
        yield from ((save, reason) for save in waiting[:MOST_UNSCORED])
