"""How long a node waits before it asks the mirror again."""

_SHORTEST_S, _LONGEST_S, _GROWTH = 0.05, 2.0, 1.25


class Pace:
    """Gives short pauses while things happen, and ever longer ones while nothing does."""

    def __init__(self) -> None:
        self._pause = _SHORTEST_S

    def hurry(self) -> None:
        self._pause = _SHORTEST_S

    def next_pause(self) -> float:
        pause, self._pause = self._pause, min(_GROWTH * self._pause, _LONGEST_S)
        return pause
