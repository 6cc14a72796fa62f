"""Finds the series of a save that has left its run, from the names that its entries had there."""

import re
from collections.abc import Collection, Sequence

from ckptd.model.files import Candidate
from ckptd.names.parser import track_of


def series_of(names: Collection[str], stored: str, saves: Sequence[Candidate]) -> str:
    """Return the series of the run that has its track, or else the `stored` one.

    A series gets another name when its parts are joined, or when a number in it proves to be logged.
    """
    if any(save.name.series == stored for save in saves):
        return stored
    tracks, numbers = set(map(track_of, names)), _numbers_in(stored)
    own = {save.name.series for save in saves if not set(save.entries).isdisjoint(names)}
    alike = own or {
        save.name.series
        for save in saves
        if _numbers_in(save.name.series) <= numbers and not tracks.isdisjoint(map(track_of, save.entries))
    }
    return alike.pop() if len(alike) == 1 else stored


def _numbers_in(series: str) -> set[str]:
    return set(re.findall(r"\d+(?:\.\d+)?", series))
