"""Opens one or a few saves of a track, where names alone cannot say what belongs together.

A scan comes here only for names that are not plainly a save's, and for tracks that share their steps.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ckptd.formats.tensors import item_count
from ckptd.layouts.describe import describe
from ckptd.model.files import Candidate
from ckptd.model.findings import TRANSIENT
from ckptd.model.records import CheckpointInfo

MOST_OPENED = 3
_MOST_KNOWN = 20_000


class Specimen(NamedTuple):
    """What one whole save of a series holds."""

    description: CheckpointInfo
    set_sizes: frozenset[int]  # how many values each set of weights has
    has_other_tensors: bool  # which are neither weights nor moments, as samples and features are

    @property
    def is_self_contained(self) -> bool:
        return self.description.has_weights and self.description.resumable


# By a hash of the candidate, since one that is a folder of data may have very many members.
_known: dict[int, Specimen | None] = {}


def specimen_of(candidates: Iterable[Candidate]) -> Specimen | None:
    """Return what the first whole one of the first few holds, or None if none of them is whole."""
    return next(filter(None, map(opened, islice(candidates, MOST_OPENED))), None)


def opened(candidate: Candidate) -> Specimen | None:
    """Return what a candidate holds, or None if it is not whole. The same files are read only once."""
    key = hash((candidate.run, candidate.name, candidate.members, candidate.declared))
    with suppress(KeyError):
        return _known[key]
    described = describe(candidate)
    codes = {finding.code for finding in described.parsed.findings if finding.state}
    sizes = frozenset(sum(map(item_count, weight_set.tensors.values())) for weight_set in described.weights)
    has_others = any(roles.loose for roles in described.parsed.roles.values())
    specimen = None if codes else Specimen(described.description, sizes, has_others)
    if len(_known) >= _MOST_KNOWN:
        _known.clear()
    if codes.isdisjoint(TRANSIENT):
        _known[key] = specimen
    return specimen
