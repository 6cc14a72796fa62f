"""Sorts entries into families, whose names differ only in their digits, and lists those that may be saves.

A folder may hold millions of files, so a family is judged by a few of them.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from ckptd.discover.entries import Entries
from ckptd.discover.folders import could_be_steps, is_an_inferred_save, may_be_a_save
from ckptd.discover.probes import MOST_OPENED, specimen_of
from ckptd.discover.spelling import save_name, usual_spelling
from ckptd.model.files import Candidate, CheckpointName, Naming
from ckptd.model.own_files import state_folders_of
from ckptd.model.structs import replace
from ckptd.names import kinds
from ckptd.names.parser import SAVE_SUFFIX, Name, parse, ranks_in, words_in
from ckptd.names.reading import counter_among, read_name
from ckptd.names.words import CHECKPOINT_WORDS, COPY_WORDS, FIXED_WORDS

_MOST_UNKNOWN_FAMILIES = 20
_MOST_UNREAD = 1000
_DIGITS = re.compile(r"\d+")


class Piece(NamedTuple):
    """What one track has at one step: a file or a folder, or a file for each rank."""

    name: Name
    counter_index: int | None
    candidate: Candidate


class Family:
    """Entries whose names differ only in their digits."""

    def __init__(self, entries: Entries, is_folder: bool) -> None:
        self._entries, self.is_folder = entries, is_folder
        self.by_spelling: dict[str, list[str]] = {}

    @property
    def example(self) -> str:
        return next(iter(self.by_spelling))

    @property
    def entries(self) -> Iterator[str]:
        return chain.from_iterable(self.by_spelling.values())

    @property
    def is_named(self) -> bool:
        """Whether the names alone show that these are saves. In a side folder they never do."""
        entry = self.by_spelling[self.example][0]
        return "/" not in entry and save_name(entry, self._entries.is_folder(entry)) is not None

    def read(self, limit: int | None = None) -> dict[str, tuple[Name, int | None, CheckpointName]]:
        """Return, by spelling, each name with the index of its counter and what it says. Lowest first."""
        names = {spelled: parse(spelled, self.is_folder) for spelled in islice(self.by_spelling, limit)}
        index, is_inferred = counter_among(list(names.values())), not self.is_named
        saves = {spelled: read_name(name, index) for spelled, name in names.items()}
        return {
            spelled: (names[spelled], index, replace(saves[spelled], is_inferred=is_inferred))
            for spelled in sorted(saves, key=lambda spelled: (saves[spelled].counter or 0, spelled))
        }

    def pieces(self, limit: int | None = None) -> Iterator[Piece]:
        for spelled, (name, index, save) in self.read(limit).items():
            for entries in _jobs_in(sorted(self.by_spelling[spelled], key=lambda entry: entry != spelled)):
                candidate = self._entries.candidate(save, entries)
                if not save.is_inferred or may_be_a_save(candidate):
                    yield Piece(name, index, candidate)

    def keep_only(self, wanted: Iterable[str]) -> None:
        self.by_spelling = {spelled: self.by_spelling[spelled] for spelled in wanted}


def _jobs_in(entries: list[str]) -> list[list[str]]:
    """Return the files of each job. Those of `lora_rank4` and `lora_rank8` are from two."""
    ranks = sorted({rank for entry in entries for rank in ranks_in(entry)}) if len(entries) > 1 else []
    is_one_job = not ranks or ranks[0] == 0 or ranks[-1] - ranks[0] < len(ranks)
    return [entries] if is_one_job else [[entry] for entry in entries]


def families_in(entries: Entries, names: Iterable[str]) -> list[Family]:
    """Return the families of those of `names` that could be a part of a save."""
    alike: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for name in names:
        alike[_DIGITS.sub("#", name), entries.is_folder(name)].append(name)
    by_spelling: dict[str, list[str]] = defaultdict(list)
    for (_, is_folder), found in alike.items():
        if _may_be_of_a_save(found[0], is_folder):
            for name in found:
                by_spelling[usual_spelling(name, is_folder)].append(name)
    families: dict[tuple[str, bool], Family] = {}
    for spelled, found in sorted(by_spelling.items()):
        key = _DIGITS.sub("#", spelled), any(map(entries.is_folder, found))
        if key not in families:
            families[key] = Family(entries, key[1])
        families[key].by_spelling[spelled] = sorted(
            found, key=lambda name: (not entries.is_folder(name), name)
        )
    return list(families.values())


def _may_be_of_a_save(entry: str, is_folder: bool) -> bool:
    """Whether its name allows it. A file with a name like data's may still prove to be a whole save."""
    name = entry.rpartition("/")[2]
    if name.startswith(".") or (not is_folder and kinds.is_harmless(name)):
        return kinds.is_named_side_file(entry) and not (name.startswith(".") or kinds.is_temporary(name))
    if save_name(name, is_folder):
        return True
    if kinds.is_temporary(name) or words_in(name) & COPY_WORDS:
        return False
    if not _DIGITS.search(name):
        return not is_folder and (kinds.could_be_a_save(name) or kinds.is_named_side_file(entry))
    return not (is_folder and (kinds.is_named_as_data(name) or kinds.is_log_folder(name)))


def inferred_pieces(entries: Entries, families: Sequence[Family], named: Sequence[Candidate]) -> list[Piece]:
    """Return the pieces of those families that hold a part of a model, or are named as side files."""
    found: list[Piece] = []
    others = []
    # Files go first, since a folder that shares their numbers is worth opening.
    commonest = sorted(
        families, key=lambda f: (not _DIGITS.search(f.example), -len(f.by_spelling), f.example)
    )
    for family in sorted(commonest[:_MOST_UNKNOWN_FAMILIES], key=lambda family: family.is_folder):
        if family.is_folder:
            found += _folders(entries, family, [*named, *(piece.candidate for piece in found)])
        elif _holds_a_model(family, found):
            found += family.pieces()
        else:
            others.append(family)
    counters = {save.name.counter for save in (*named, *(piece.candidate for piece in found))}
    stems = {piece.name.stem for piece in found if not piece.name.is_folder}
    for family in (family for family in others if _is_a_side_file(family, stems)):
        family.keep_only(name for name in family.by_spelling if not counters.isdisjoint(_integers_in(name)))
        found += family.pieces() if family.by_spelling else ()
    return found


def _is_a_side_file(family: Family, stems: set[str]) -> bool:
    """Whether it is named as one, or holds weights under the stem of a save, as `9.pdema` does."""
    if kinds.is_named_side_file(family.example) or kinds.is_for_serving(family.example):
        return True
    first_few = (piece.candidate for piece in family.pieces(MOST_OPENED))
    specimen = specimen_of(first_few) if parse(family.example).stem in stems else None
    return specimen is not None and specimen.description.has_weights


def _integers_in(name: str) -> list[int | None]:
    return [int(digits) for digits in _DIGITS.findall(name) if len(digits) < 19] or [None]


def _holds_a_model(family: Family, found: Sequence[Piece]) -> bool:
    """Whether its files hold weights or an optimizer, or may once they are whole."""
    if not (first_few := [piece.candidate for piece in islice(family.pieces(_MOST_UNREAD), MOST_OPENED)]):
        return False
    name, file = first_few[0].name, family.example.rpartition("/")[2]
    # A name without a counter or a fixed word, such as `adapter.pt`, counts only beside `adapter_100.pt`.
    if name.naming is Naming.FIXED and not words_in(file) & (FIXED_WORDS | CHECKPOINT_WORDS):
        numbered = (piece.candidate.name for piece in found if piece.candidate.name.counter is not None)
        if all(other.series != name.series for other in numbered):
            return False
    specimen, is_side_file = specimen_of(first_few), kinds.is_named_side_file(family.example)
    is_likely = kinds.could_be_a_save(file) or (is_side_file and not kinds.is_named_as_data(file))
    if specimen and (is_likely or SAVE_SUFFIX.search(file)):
        return specimen.description.has_weights or specimen.description.resumable
    if specimen or not is_likely:
        return specimen is not None and specimen.is_self_contained
    return len(family.by_spelling) <= _MOST_UNREAD and not (is_side_file or kinds.is_for_serving(file))


def _folders(entries: Entries, family: Family, others: Sequence[Candidate]) -> list[Piece]:
    """Return its pieces if they are saves. Most folders with a number in their name are runs."""
    names = [name for _, _, name in family.read(_MOST_UNREAD).values()]
    counters = {save.name.counter for save in others if not save.is_folder} - {None}
    if not (could_be_steps(names) or all(name.counter in counters for name in names)):
        return []

    def is_a_run(folder: str) -> bool:
        return any(map(os.path.lexists, state_folders_of(entries.folder / folder).values()))

    if any(map(is_a_run, islice(family.by_spelling, MOST_OPENED))):
        family.keep_only(name for name in family.by_spelling if not is_a_run(name))
    first_few = family.pieces(MOST_OPENED) if family.by_spelling else ()
    return list(family.pieces()) if any(is_an_inferred_save(p.candidate) for p in first_few) else []
