"""Finds a checkpoint's row in a logged curve. A log does not say whether it counts steps or epochs."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from ckptd.formats.curves import Curve

# Times that differ by less than this say nothing about which row goes with a save.
_CLEAR_S = 2.0
_MUCH_NEARER = 4
_MOST_REPEATS = 64


class Save(NamedTuple):
    """When a checkpoint was written, and the numbers under which a log may have it."""

    written: float
    step: int | None
    epoch: int | None
    counts_steps: bool  # False where `step` is a bare number from its name, which may be an epoch
    is_exact: bool = False  # its trainer is known to log at `step`


class Saves:
    """A run's checkpoints, which together show what a curve counts."""

    def __init__(self, saves: Collection[Save]) -> None:
        self.times = sorted(save.written for save in saves)
        self.by_time = sorted(saves, key=lambda save: save.written)
        self._by_epoch: dict[int | None, list[Save]] = defaultdict(list)
        for save in saves:
            self._by_epoch[save.epoch].append(save)
        self.steps = {save.step for save in saves if save.step is not None}
        self.epochs = {save.epoch for save in saves if save.epoch is not None}
        self.sorted_steps, self.sorted_epochs = sorted(self.steps), sorted(self.epochs)
        self.last_step, self.last_epoch = max(self.steps, default=0), max(self.epochs, default=0)

    def has_another_between(self, save: Save, time: float) -> bool:
        start, end = sorted((save.written, time))
        between = range(bisect_right(self.times, start), bisect_left(self.times, end))
        return any(self.by_time[at][1:3] != save[1:3] for at in between)

    def has_a_nearer_one_in_its_epoch(self, save: Save, time: float) -> bool:
        same = (other for other in self._by_epoch.get(save.epoch, ()) if other.step != save.step)
        return any(abs(other.written - time) < abs(save.written - time) for other in same)

    def has_one_within(self, start: float, end: float) -> bool:
        return bisect_left(self.times, start) < bisect_right(self.times, end)


NO_SAVES = Saves(())


class Place(NamedTuple):
    """The number under which a curve has a checkpoint, and the row if there is one."""

    number: int
    row: int | None


def place_in(curve: Curve, last: int, save: Save, saves: Saves) -> Place | None:
    """Return None if it is unclear what the curve counts. `last` is its highest number in any launch."""
    is_all_at_0 = last == 0 and len(curve.steps) > 1
    if is_all_at_0 and not save.is_exact and saves.has_one_within(curve.time(0), curve.time(-1)):
        return None  # its rows were logged without a step
    if save.step is not None:
        row = curve.row_at(save.step, save.written)
        if save.is_exact:
            return Place(save.step, row)
        is_behind = 3 * last < 2 * saves.last_step and not saves.steps.issuperset(curve.steps[-2:])
        is_ahead = not save.counts_steps and last > 2 * (saves.last_step + 1)
        if not (is_behind or is_ahead) or _is_timely(curve, row, save, saves):
            is_shifted = not save.counts_steps and _is_shifted(curve, row, last, save, saves.steps)
            return None if is_shifted else Place(save.step, row)
        # A row at 0 alone may be of an evaluation before the first step.
        if is_ahead or last == 0:
            return None
    return place_by_epoch(curve, last, save, saves)


def place_by_epoch(curve: Curve, last: int, save: Save, saves: Saves) -> Place | None:
    """Return None unless the curve counts epochs as the saves do."""
    if save.epoch is None:
        return None
    row = curve.row_at(save.epoch, save.written)
    if (
        save.step is not None
        and row is not None
        and saves.has_a_nearer_one_in_its_epoch(save, curve.time(row))
    ):
        row = None
    is_ahead = last > 2 * (saves.last_epoch + 1)
    if is_ahead and not (save.step is None and _is_timely(curve, row, save, saves)):
        return None
    return None if _is_shifted(curve, row, last, save, saves.epochs) else Place(save.epoch, row)


def agrees_with_the_saves(curve: Curve, last: int, saves: Saves) -> bool:
    """Whether two rows were each logged next to the save of their number. One may be so by chance."""
    places = ((save, place_in(curve, last, save, saves)) for save in saves.by_time)
    timely = (
        (save, place.row) for save, place in places if place and _is_timely(curve, place.row, save, saves)
    )
    return len({row for save, row in timely if row is not None and _is_the_nearest(curve, row, save)}) >= 2


def _is_the_nearest(curve: Curve, row: int, save: Save) -> bool:
    nearby = range(max(row - 1, 0), min(row + 2, len(curve.steps)))
    return min(nearby, key=lambda other: abs(curve.time(other) - save.written)) == row


def was_passed_in_order(curve: Curve, number: int, save: Save) -> bool:
    """Whether the save was written between the rows before and after its number, which has none itself."""
    for row in curve.places(number):
        is_before_the_next = row < len(curve.steps) and curve.time(row) > save.written - _CLEAR_S
        follows_the_last = (
            not row or curve.steps[row - 1] > number or curve.time(row - 1) < save.written + _CLEAR_S
        )
        if is_before_the_next and follows_the_last and curve.steps[row] > number:
            return True
    return False


def has_a_row_close_by(curve: Curve, number: int, save: Save, saves: Saves) -> bool:
    """Whether a row's number is less than halfway from this save's to that of the nearest other save."""
    numbers = saves.sorted_steps if number == save.step else saves.sorted_epochs
    nearby = numbers[max(bisect_left(numbers, number) - 1, 0) : bisect_right(numbers, number) + 1]
    gap = min((abs(other - number) for other in nearby if other != number), default=math.inf)
    rows = (row for at in curve.places(number) for row in (at - 1, at) if 0 <= row < len(curve.steps))
    return any(2 * abs(curve.steps[row] - number) < gap for row in rows)


def _is_timely(curve: Curve, row: int | None, save: Save, saves: Saves) -> bool:
    """Whether no other row and no other save came between this row and this save."""
    if row is None or saves.has_another_between(save, curve.time(row)):
        return False
    follows_the_last = row == 0 or curve.time(row - 1) <= save.written
    return follows_the_last and (row + 1 == len(curve.steps) or save.written <= curve.time(row + 1))


def is_of_an_earlier_save(curve: Curve, row: int, save: Save, saves: Saves) -> bool:
    """Whether both another save and a row of a later step came between this row and this save."""
    later = bisect_right(curve.steps, curve.steps[row], row, min(row + _MOST_REPEATS, len(curve.steps)))
    has_gone_on = later < len(curve.steps) and curve.time(later) < save.written - _CLEAR_S
    return has_gone_on and saves.has_another_between(save, curve.time(row))


def is_of_a_later_save(curve: Curve, row: int, save: Save, saves: Saves) -> bool:
    """Whether another save came before this row, and a row of a lower step lies next to this save.

    That is how a counter looks that began again at a restart, while the saves' numbers went on.
    """
    after = bisect_right(range(row), save.written, key=curve.time)
    if after == row or curve.steps[after] >= curve.steps[row]:
        return False
    beside = (curve.time(other) for other in (after - 1, after) if other >= 0)
    is_beside = any(not saves.has_another_between(save, time) for time in beside)
    return is_beside and saves.has_another_between(save, curve.time(row))


def has_a_much_nearer_neighbour(curve: Curve, row: int, save: Save) -> bool:
    """Whether the row of the step before or after was logged with the save, and this one clearly was not."""
    nearby = (other for other in (row - 1, row + 1) if 0 <= other < len(curve.steps))
    distances = (abs(curve.time(o) - save.written) for o in nearby if curve.steps[o] != curve.steps[row])
    own = abs(curve.time(row) - save.written)
    return own > max(_CLEAR_S, _MUCH_NEARER * min(distances, default=math.inf))


def _is_shifted(curve: Curve, row: int | None, last: int, save: Save, saved: set[int]) -> bool:
    """Whether the log seems to count from 0 and the saves from 1, or the reverse."""
    if row is None:
        return False
    nearby = (index for index in (row - 1, row + 1) if 0 <= index < len(curve.steps))
    neighbours = [index for index in nearby if abs(curve.steps[index] - curve.steps[row]) == 1]
    own = abs(curve.time(row) - save.written)
    if neighbours:
        other = min(abs(curve.time(neighbour) - save.written) for neighbour in neighbours)
        if max(own, other) > max(_CLEAR_S, _MUCH_NEARER * min(own, other)):
            return other < own
    first, lowest, highest = curve.steps[0], min(saved, default=0), max(saved, default=0)
    return (first == 0 < lowest and last == highest - 1) or (lowest == 0 < first and last == highest + 1)
