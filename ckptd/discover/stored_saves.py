"""Finds the series of a save that has left its run, from the names that its entries had there."""

import re
from collections.abc import Collection, Mapping

from ckptd.names.parser import track_of


def series_of(names: Collection[str], stored: str, known: Mapping[str, str]) -> str:
    """Return the series that has its names or its track, or else the `stored` one. `known` has them by entry.

    A series gets another name when its parts are joined, or when a number in it proves to be logged.
    """
    if own := [known[name] for name in names if name in known]:
        return own[0]
    if stored in known.values():
        return stored
    tracks, numbers = set(map(track_of, names)), _numbers_in(stored)
    alike = {series for name, series in known.items() if track_of(name) in tracks}
    alike = {series for series in alike if _numbers_in(series) <= numbers}
    return alike.pop() if len(alike) == 1 else stored


def _numbers_in(series: str) -> set[str]:
    return set(re.findall(r"\d+(?:\.\d+)?", series))
