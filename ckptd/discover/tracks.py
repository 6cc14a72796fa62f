"""A track is the entries that hold the same thing at different steps, such as every `D_*.pth`."""

import bisect
import posixpath
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise

from msgspec import Struct

from ckptd.discover.families import Piece
from ckptd.discover.probes import Specimen, specimen_of
from ckptd.layouts.dating import dating_members, is_long_after, written_ns
from ckptd.model.files import Candidate, Naming
from ckptd.model.structs import replace
from ckptd.names.kinds import is_for_serving, is_named_side_file, role_words
from ckptd.names.parser import Name, parse, words_in
from ckptd.names.words import FIXED_WORDS

# A save's counter or, for a fixed name, its fixed words and any counter.
Slot = int | tuple[str, int | None]


def slot_of(save: Candidate) -> Slot:
    if save.name.naming is not Naming.FIXED and save.name.counter is not None:
        return save.name.counter
    return "_".join(sorted(FIXED_WORDS & words_in(save.key))), save.name.counter


class Track(Struct, eq=False, dict=True):
    """Its `name` has all that tells it from another: its folder, its series, its role and its suffix."""

    name: str
    saves: list[Candidate] = []

    @cached_property
    def by_slot(self) -> dict[Slot, Candidate]:
        """Of two with one slot, this has the later."""
        return {slot_of(save): save for save in sorted(self.saves, key=written_ns)}

    @cached_property
    def steps(self) -> list[int]:
        return sorted(slot for slot in self.by_slot if isinstance(slot, int))

    @property
    def numbered(self) -> list[Candidate]:
        """Its save at each step, the lowest first."""
        return [self.by_slot[step] for step in self.steps]

    @property
    def first(self) -> Candidate:
        return self.by_slot[self.steps[0]] if self.steps else self.saves[0]

    @property
    def first_parsed(self) -> Name:
        return parse(self.first.key, self.first.is_folder)

    @property
    def series(self) -> str:
        return self.first.name.series

    @cached_property
    def words(self) -> frozenset[str]:
        """The words of its names, with any numbers that do not change from step to step."""
        return (words_in(self.first.key) - FIXED_WORDS).union(re.findall(r"\d+(?:\.\d+)?", self.series))

    @cached_property
    def specimen(self) -> Specimen | None:
        # The highest comes second, since the lowest ones may be what a trainer's rotation has left.
        saves = self.numbered or self.saves
        return specimen_of([saves[0], *saves[:0:-1]])

    @property
    def has_weights(self) -> bool:
        """Whether it holds weights that can be resumed from. Where no save is whole, its name decides."""
        if self.specimen:
            return self.specimen.description.has_weights
        return not (is_named_side_file(self.first.key) or is_for_serving(self.first.key))

    @property
    def has_optimizer(self) -> bool:
        return self.specimen is not None and self.specimen.description.resumable

    @cached_property
    def _times(self) -> list[int]:
        return sorted(written_ns(save) for save in self.saves if save.name.naming is not Naming.FIXED)

    def rename(self, series: str) -> None:
        self.saves = [replace(save, name=replace(save.name, series=series)) for save in self.saves]
        vars(self).pop("by_slot", None)

    def has_saved_between(self, one: Candidate, other: Candidate) -> bool:
        start, end = sorted(map(written_ns, (one, other)))
        return bisect.bisect_right(self._times, start) < bisect.bisect_left(self._times, end)


def pair_name(one: Track, other: Track) -> str:
    return " + ".join(sorted([one.name, other.name]))


def tracks_of(pieces: Iterable[Piece], declared: Iterable[Candidate]) -> list[Track]:
    tracks: dict[str, Track] = {}

    def add(name: str, save: Candidate) -> None:
        if name not in tracks:
            tracks[name] = Track(name)
        tracks[name].saves.append(save)

    for name, _, save in pieces:
        place = f"{posixpath.dirname(save.key)}/{save.name.series}"
        add(" ".join([place, *sorted(role_words(name.stem)), "/" if name.is_folder else name.suffix]), save)
    for save in declared:
        add(save.name.series, save)
    return list(tracks.values())


class Pauses:
    """The stretches of time in which nothing was written to a run. Copying a run leaves none."""

    def __init__(self, tracks: Sequence[Track]) -> None:
        self._tracks = tracks

    def lie_between(self, one: Candidate, other: Candidate) -> bool:
        early, late = sorted((one, other), key=written_ns)
        first = min(dating_members(late.members), key=lambda member: member.mtime_ns, default=None)
        if not (first and is_long_after(first, start := written_ns(early))):
            return False
        return bisect.bisect_right(self._ends, start) < bisect.bisect_right(self._ends, first.mtime_ns)

    @cached_property
    def _ends(self) -> list[int]:
        members = (member for track in self._tracks for save in track.saves for member in save.members)
        by_time = sorted(members, key=lambda member: member.mtime_ns)
        return [late.mtime_ns for early, late in pairwise(by_time) if is_long_after(late, early.mtime_ns)]
