"""Keeps together the saves that may be the ranks or parts of one, though their names do not say so."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.position import Position
from ckptd.model.reasons import Reason, Why
from ckptd.names.parser import ranks_in
from ckptd.retention.guard_copies import valued_positions
from ckptd.retention.rules import Reasons

# These say that a partner cannot be pruned at all, and not that one of its steps is wanted.
_NOT_ABOUT_THE_STEP = (Why.MAY_BE_NO_CHECKPOINT, Why.UNTESTED_LAYOUT, Why.SCORES_UNKNOWN)


def needed_by_partners(
    series: Series, partners: Sequence[Series], reasons: Mapping[str, Sequence[Reason]]
) -> Reasons:
    """Keep each step that a series written beside this one keeps, and the last at which all are good."""
    if not partners:
        return
    kept = {
        save.position: save
        for partner in partners
        for save in partner.available
        if not save.description.is_conversion
        and any(reason.code not in _NOT_ABOUT_THE_STEP for reason in reasons[save.key])
    }
    shared = _good_positions(series).intersection(*map(_good_positions, partners))
    own = [save for save in series.at(Location.RUN) if save.position]
    last_whole = next((save for save in own if save.position in shared and not save.superseded_by), None)
    for save in own:
        if save.position in kept:
            yield save, _written_with(kept[save.position])
        elif save is last_whole:
            yield save, Why.PARTNER.reason("the last step at which the saves written beside it are good too")
    valued = valued_positions(partners, reasons)
    for copy in series.at(Location.GUARD):
        if copy.position in valued and copy.position in kept and copy.may_be_usable:
            yield copy, _written_with(kept[copy.position])


def at_the_same_step(series: Series, reasons: Mapping[str, Sequence[Reason]]) -> Reasons:
    """Keep the saves that hold the same step as a kept one under another number. They may be its ranks."""
    by_step: dict[object, list[Checkpoint]] = defaultdict(list)
    for save in series.at(Location.RUN):
        held = save.description
        if save.position and (held.step or held.optimizer_steps) and not held.is_declared:
            by_step[held.epoch, held.step, held.optimizer_steps].append(save)
    for saves in by_step.values():
        if kept := next((save for save in saves if reasons[save.key] and save.may_be_usable), None):
            is_one_job = any(0 in _ranks(save) for save in saves)  # and no sweep over an adapter's rank
            others = (
                s for s in saves if s.position != kept.position or (is_one_job and _ranks(s) != _ranks(kept))
            )
            yield from ((save, _written_with(kept)) for save in others if save.may_be_usable)


def _ranks(save: Checkpoint) -> list[int]:
    return ranks_in(save.names[0])


def _good_positions(series: Series) -> set[Position]:
    return {save.position for save in series.available if save.is_verified_and_settled}


def _written_with(other: Checkpoint) -> Reason:
    return Why.PARTNER.reason(f"was written together with {other.path}")
