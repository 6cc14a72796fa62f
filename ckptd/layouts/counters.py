"""The counters inside saves, and whether they show that the numbers in the names count steps."""

import math
from collections.abc import Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from ckptd.formats.values import count, mapping, sequence
from ckptd.model.records import CheckpointInfo

# A number of this size in a name is a date and a time.
DATE_FROM = 10**13
_COUNTER_KEYS = ("step", "count")
_DEPTH, _WIDTH = 6, 30
# Mixed precision skips a few of the optimizer's steps.
_TOLERANCE = 0.03
_SMALLEST_INTERVAL = 10


class Numbered(NamedTuple):
    """The number in a save's name, and what reading the save has shown."""

    number: int
    description: CheckpointInfo


def optimizer_steps(state: object, depth: int = 0) -> int | None:
    """Return how many steps an optimizer has taken, as Adam and its like record for each parameter."""
    named = mapping(state)
    for key in islice(named, _WIDTH):
        is_counter = type(key) is str and key.replace("/", ".").rpartition(".")[2] in _COUNTER_KEYS
        if is_counter and (steps := count(named[key])) is not None:
            return steps
    if depth == _DEPTH:
        return None
    children = islice(named.values() or sequence(state), 3)
    return next(filter(None, (optimizer_steps(child, depth + 1) for child in children)), None)


def is_about(counter: int | None, number: int) -> bool:
    return counter is not None and abs(counter - number) <= max(1, _TOLERANCE * number)


def holds_its_number(save: Numbered) -> bool:
    description = save.description
    return any(
        is_about(counter, save.number)
        for counter in (description.step, description.epoch, description.optimizer_steps)
    )


def rising_numbers(
    saves: Sequence[Numbered], is_known_series: bool = False, are_folders: bool = False
) -> set[int]:
    """Return the numbers that a counter inside confirms as steps of one training.

    Folds and ensemble members have counters too, but those are equal, or differ by chance. So two saves
    suffice only if they hold their very numbers. Otherwise the counter must keep pace over three.
    Folders must hold their numbers in any case, since those of a sweep are often numbered by their length.
    """
    pairs = [
        pair for pair in pairwise(sorted(saves, key=lambda numbered: numbered.number)) if _are_distinct(*pair)
    ]
    exact = [pair for pair in pairs if hold_their_numbers(*pair)]
    in_pace = [pair for pair in pairs if pair in exact or keep_pace(*pair)]
    if are_folders:
        in_pace = [
            pair for pair in in_pace if pair[0].number >= DATE_FROM or all(map(holds_its_number, pair))
        ]
    is_enough = len(in_pace) >= (1 if is_known_series or exact else 2)
    if not is_enough or len(in_pace) < (0.5 if is_known_series else 0.75) * len(pairs):
        return set()
    return {numbered.number for pair in in_pace for numbered in pair}


def have_trained_equally(saves: Sequence[Numbered]) -> bool:
    """Whether several have optimizers that took the same number of steps, so that none follows another."""
    steps = {numbered.description.optimizer_steps for numbered in saves}
    return (
        len({numbered.number for numbered in saves}) > 1 and len(steps) == 1 and steps.isdisjoint({None, 0})
    )


def _are_distinct(first: Numbered, second: Numbered) -> bool:
    return first.number != second.number


def shared_counters(first: CheckpointInfo, second: CheckpointInfo) -> dict[str, tuple[int, int]]:
    """Return the values of each counter that both saves have. One that stays at 0 was never kept."""
    counters = {
        "step": (first.step, second.step),
        "epoch": (first.epoch, second.epoch),
        "optimizer": (first.optimizer_steps, second.optimizer_steps),
    }
    return {
        kind: (one, other)
        for kind, (one, other) in counters.items()
        if one is not None and other is not None and (one or other)
    }


def _rising(first: Numbered, second: Numbered, with_optimizer: bool) -> list[tuple[int, int]]:
    """Return the values of each counter that both have, and that is higher in the second."""
    counters = shared_counters(first.description, second.description).items()
    return [
        (low, high)
        for kind, (low, high) in counters
        if low < high and (with_optimizer or kind != "optimizer")
    ]


def hold_their_numbers(first: Numbered, second: Numbered) -> bool:
    """Whether a rising counter inside both saves equals the numbers in their names, give or take one."""
    rising = _rising(first, second, with_optimizer=first.number >= _SMALLEST_INTERVAL)
    return any(abs(low - first.number) <= 1 and abs(high - second.number) <= 1 for low, high in rising)


def keep_pace(first: Numbered, second: Numbered) -> bool:
    """Whether a counter inside both saves rises in step with the numbers in their names."""
    interval, epoch = second.number - first.number, first.description.epoch or 0
    # Within a late epoch the steps cannot grow by much, as they do in a sweep over the amount of data.
    is_one_epoch = epoch > 1 and epoch == second.description.epoch
    if is_one_epoch and first.number * (epoch + 1) < second.number * (epoch - 1):
        return False
    for low, high in _rising(first, second, with_optimizer=True):
        # A count may start at 0 or at 1, and an optimizer may have been started afresh on the way.
        ratios = ((low * (second.number + start), high * (first.number + start)) for start in (0, 1))
        is_proportional = any(math.isclose(one, other, rel_tol=_TOLERANCE) for one, other in ratios)
        is_shifted = interval >= _SMALLEST_INTERVAL and is_about(high - low, interval)
        if is_proportional or is_shifted or first.number >= DATE_FROM:
            return True
    return False
