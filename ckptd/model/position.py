"""How far training had come at a save."""

import math


class Position(tuple[int, ...]):
    """A save's counters, such as its epoch and step. It is empty if unknown, and then sorts first."""

    __slots__ = ()

    def is_past(self, other: "Position") -> bool:
        """Whether both are known, and this one is further on."""
        return bool(other) and self > other

    @property
    def unknown_last(self) -> tuple[float, ...]:
        """A key for sorting the saves that were found together, of which `last.pt` is the latest."""
        return self or (math.inf,)


UNKNOWN = Position()
