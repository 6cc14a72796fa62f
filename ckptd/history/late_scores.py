"""Tells the saves whose score is still to come from those that were never going to be measured."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.position import UNKNOWN, Position
from ckptd.model.scores import Metric
from ckptd.model.snapshot import RunSnapshot

# Parallel jobs and shell loops score saves in any order, so a skipped save may get its score this much later.
OUT_OF_ORDER_S = 3600.0


class Unscored(NamedTuple):
    """A numbered save that may still get its score, or may have had one."""

    save: Checkpoint
    # The scored saves that show this, and must stay as long as it does.
    witnesses: tuple[Checkpoint, ...] = ()
    is_just_passed: bool = False  # a later save has only just got its own


def still_to_be_scored(
    snapshot: RunSnapshot, series: Series, metric: Metric, now: float
) -> Iterator[Unscored]:
    """Yield the saves without a score, except where the scores around one show that it was skipped."""
    saves = [
        checkpoint for checkpoint in series.at(Location.RUN, Location.MIRROR) if not checkpoint.has_fixed_name
    ]
    first_scored = tuple(
        islice((checkpoint for checkpoint in reversed(saves) if metric.key_in(checkpoint.metrics)), 2)
    )
    oldest = next((checkpoint for checkpoint in reversed(saves) if checkpoint.may_be_usable), None)
    begin_late = bool(oldest and first_scored and _precedes_the_scores(oldest, first_scored, metric))
    reached: Position | None = None
    just_scored, is_before_all = None, False
    for save in saves:
        if metric.key_in(save.metrics):
            is_before_all = save is first_scored[0]
            if now < passes_others_at(snapshot, save):
                just_scored = save
            else:
                reached = max(reached or UNKNOWN, save.position)
        elif not _may_be_scored(snapshot, save, metric):
            continue
        elif is_before_all and begin_late:
            yield Unscored(save, first_scored)
        elif reached is None or reached < save.position:
            yield Unscored(save, (just_scored,), is_just_passed=True) if just_scored else Unscored(save)


def _precedes_the_scores(save: Checkpoint, first_scored: tuple[Checkpoint, ...], metric: Metric) -> bool:
    """Whether the first score comes more than one interval between scores after this save.

    A restart may have emptied the log or renamed the score, unless a known trainer records it in each save.
    """
    first = first_scored[0]
    if save.description.knows_its_files and metric.key_in(first.description.metrics):
        return False
    own, start, following = (other.step_or_epoch or 0 for other in (save, first, first_scored[-1]))
    return start - own > abs(following - start)


def passes_others_at(snapshot: RunSnapshot, save: Checkpoint) -> float:
    """Return the time from which the unscored saves before this one count as skipped."""
    return save.scored_at + OUT_OF_ORDER_S if save.scored_at and snapshot.settle else 0.0


def _may_be_scored(snapshot: RunSnapshot, save: Checkpoint, metric: Metric) -> bool:
    was_skipped = metric.key_in(save.description.skipped_scores) and not snapshot.options.scores
    return (save.may_be_usable or save.only_holds_less) and not (
        was_skipped or metric.key_in(save.zero_scores)
    )
