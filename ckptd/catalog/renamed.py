"""Finds the present series of a guard copy or a quarantined save, which was stored under an earlier name.

A series gets another name when its parts are joined, or when a number in its names proves to be logged.
"""

import re
from collections.abc import Sequence

from ckptd.layouts.name_fields import template_of
from ckptd.layouts.names import DEFAULT_SERIES
from ckptd.model.checkpoint import Origin
from ckptd.model.files import Candidate


def present_series(stored: str, origin: Origin, candidates: Sequence[Candidate]) -> str:
    if any(save.name.series == stored for save in candidates):
        return stored
    for candidate in candidates:
        if origin.key in candidate.entries:
            return candidate.name.series
    name = next(iter(origin.names.values()), "")
    alike = {save.name.series for save in candidates if _could_be_beside(name, stored, save)}
    return alike.pop() if len(alike) == 1 else stored


def _could_be_beside(name: str, stored: str, candidate: Candidate) -> bool:
    """Whether only its step and logged values tell an entry's name from the candidate's."""
    if not any(template_of(entry, True).text == template_of(name, True).text for entry in candidate.entries):
        return False
    series = candidate.name.series
    if candidate.name.has_parts:
        return _numbers(series) <= _numbers(name)
    return series == DEFAULT_SERIES or _numbers(series) < _numbers(stored)


def _numbers(text: str) -> set[str]:
    return set(re.findall(r"\d+(?:\.\d+)?", text))
