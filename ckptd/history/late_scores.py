"""Tells the saves whose score is still to come from those that were never going to be measured."""

from collections.abc import Iterator
from typing import NamedTuple

from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.scores import Metric
from ckptd.model.snapshot import RunSnapshot

# Parallel jobs and shell loops score saves in any order, so a skipped save may get its score this much later.
_OUT_OF_ORDER_S = 3600.0


class Unscored(NamedTuple):
    """A numbered save that may still get its score."""

    save: Checkpoint
    passed_by: Checkpoint | None  # a later one that has only just got its own


def still_to_be_scored(
    snapshot: RunSnapshot, series: Series, metric: Metric, now: float
) -> Iterator[Unscored]:
    """Yield the saves without a score, except where a later one has had its score for a while."""
    reached: tuple[int, ...] | None = None
    just_scored = None
    for save in (each for each in series.at(Location.RUN, Location.MIRROR) if not each.has_fixed_name):
        if not metric.key_in(save.metrics):
            is_passed_over = reached is not None and reached >= (save.position or ())
            if not is_passed_over and _may_be_scored(snapshot, save, metric):
                yield Unscored(save, just_scored)
        elif now < passes_others_at(snapshot, save):
            just_scored = save
        else:
            reached = max(reached or (), save.position or ())


def passes_others_at(snapshot: RunSnapshot, save: Checkpoint) -> float:
    """Return when its score comes to show that the unscored saves before it were skipped."""
    return save.scored_at + _OUT_OF_ORDER_S if save.scored_at and snapshot.settle else 0.0


def _may_be_scored(snapshot: RunSnapshot, save: Checkpoint, metric: Metric) -> bool:
    was_skipped = metric.key_in(save.description.skipped_scores) and not snapshot.options.scores
    return (save.may_be_usable or save.only_holds_less) and not (
        was_skipped or metric.key_in(save.zero_scores)
    )
