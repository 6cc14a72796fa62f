"""The scalars that one launch of a trainer has logged, held in 12 or 16 bytes each."""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from enum import IntEnum

from msgspec import Struct


class Numbering(IntEnum):
    """How far the numbers of a curve's rows can be taken for the trainer's steps or epochs."""

    GIVEN = 0  # the trainer has given each row its number
    CARRIED = 1  # a row that was logged without one has taken that of an earlier row
    UNPROVEN = 2  # they may count calls of the logger, or something else


class Curve:
    """The rows of one tag, in the order of writing. A step may have several."""

    def __init__(self, began: float) -> None:
        self._began = began
        self.steps, self.values, self._seconds = array("I"), array("f"), array("f")
        self._ascents = array("I", [0])  # the rows at which the steps start to rise anew
        self.gaps: set[int] = set()  # the rows that follow damage
        self.numbering = Numbering.GIVEN

    def add(self, step: int, value: float, time: float) -> None:
        if self.steps and step < self.steps[-1]:
            self._ascents.append(len(self.steps))
        if step >> 32 and self.steps.typecode == "I":
            self.steps = array("Q", self.steps)
        self.steps.append(step)
        self._seconds.append(time - self._began)
        self.values.append(value)
        if self.values[-1] != value and not math.isnan(value):
            self.values = array("d", self.values)
            self.values[-1] = value

    def time(self, row: int) -> float:
        return self._began + self._seconds[row]

    def places(self, step: int) -> Iterator[int]:
        """Yield where `step` is, or would be, in each stretch of rising steps."""
        for start, end in zip(self._ascents, [*self._ascents[1:], len(self.steps)], strict=True):
            yield bisect_left(self.steps, step, start, end)

    def values_at_the_step_of(self, row: int) -> Sequence[float]:
        """Return the values of this row and of its neighbours with the same step."""
        ascent = bisect_right(self._ascents, row)
        start = self._ascents[ascent - 1]
        end = self._ascents[ascent] if ascent < len(self._ascents) else len(self.steps)
        first, last = (find(self.steps, self.steps[row], start, end) for find in (bisect_left, bisect_right))
        return self.values[first:last]

    def row_at(self, step: int, time: float) -> int | None:
        """Return the row for `step`. If the step was repeated, return the one logged nearest to `time`."""
        rows: list[int] = []
        for first, end in zip(self.places(step), [*self._ascents[1:], len(self.steps)], strict=True):
            last = bisect_right(self.steps, step, first, end)
            later = bisect_right(self._seconds, time - self._began, first, last)
            rows += [row for row in (later - 1, later) if first <= row < last]
        return min(rows, key=lambda row: abs(self.time(row) - time), default=None)


class LoggedLaunch(Struct, eq=False):
    """What one start of a trainer has written to one log. Every kind of log is read into these."""

    began: float = math.inf
    ended: float = -math.inf  # the time of its last row so far
    closed: float = math.inf  # when it is known to have stopped
    has_times: bool = True  # a table's rows have none, and it has `ended` when it was last changed
    purge_step: int | None = None
    curves: dict[str, Curve] = {}
    epoch_curves: dict[str, Curve] = {}  # rows that are known to count epochs
    damaged_at: int | None = None  # the first byte that could not be read
