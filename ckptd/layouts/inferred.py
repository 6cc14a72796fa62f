"""Finds checkpoints among the entries whose names no rule knows, from their siblings and their contents."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from ckptd.layouts.counters import DATE_FROM, Numbered, holds_its_number, rising_numbers
from ckptd.layouts.inferred_names import CHECKPOINT_WORDS, DATE, key_of, name_family, number_of
from ckptd.layouts.name_fields import template_of
from ckptd.layouts.names import (
    DEFAULT_SERIES,
    FIXED_WORDS,
    STATE_FOLDER,
    UNPUBLISHED_STATE_FOLDER,
    is_temporary,
)
from ckptd.layouts.part_names import (
    is_named_marker,
    is_named_side_file,
    words_in,
)
from ckptd.layouts.real_saves import may_be_a_save
from ckptd.layouts.specimens import MOST_OPENED, opened, specimen_of
from ckptd.layouts.unrecognised import (
    could_be_a_save,
    is_data_folder,
    is_harmless,
    is_log_folder,
    is_named_as_data,
)
from ckptd.model.files import Candidate, CheckpointName, Naming
from ckptd.model.records import CheckpointInfo

# Takes a key, a name and entries. Gives the candidate with its files listed.
Lister = Callable[[str, CheckpointName, tuple[str, ...]], Candidate]

_MOST_TEMPLATES = 20
_MOST_UNREAD = 1000
_DIGITS = re.compile(r"\d+")
_LOG_SUFFIXES = (".log", ".out", ".err")
# Someone has made these in order to keep them.
_COPY_WORDS = {
    "archive", "average", "averaged", "avg", "backup", "bak", "copy", "export", "exported", "keep", "merged",
    "milestone", "old", "orig", "release",
}  # fmt: skip


def infer_candidates(
    run: Path, files: Iterable[str], folders: Iterable[str], known: Sequence[Candidate], list_entries: Lister
) -> list[Candidate]:
    """Return those of the entries that hold a part of a model, or are named as a save's side files."""
    # There may be millions of files, so these are sorted by the cheapest means, and judged by a few.
    rough: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for entries, is_folder in ((files, False), (folders, True)):
        for entry in entries:
            rough[_DIGITS.sub("#", entry), is_folder].append(entry)
    families: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for (_, is_folder), alike in rough.items():
        if _may_be_of_a_save(alike[0], is_folder):
            families[template_of(key_of(alike[0], is_folder), is_folder).text, is_folder] += alike

    found: list[Candidate] = []
    side_files: list[list[str]] = []
    numbered_first = sorted(
        families, key=lambda family: ("#" not in family[0], -len(families[family]), family)
    )
    for template, is_folder in numbered_first[:_MOST_TEMPLATES]:
        family = sorted(families[template, is_folder])
        if is_folder:
            found += _folders(run, family, list_entries)
        elif saves := _files(family, found, list_entries):
            found += saves
        elif is_named_side_file(family[0]):
            side_files.append(family)
    numbers = {str(number_of(candidate.name)) for candidate in (*known, *found)} if side_files else set()
    for family in side_files:
        beside = [name for name in family if not numbers.isdisjoint(_numbers_in(name) or ["None"])]
        found += _listed(beside, False, list_entries)
    return found


def _numbers_in(name: str) -> list[str]:
    return [digits.lstrip("0") or "0" for digits in _DIGITS.findall(name)]


def _listed(entries: list[str], is_folder: bool, list_entries: Lister) -> Iterator[Candidate]:
    """Yield the candidates of one family, the lowest number first."""
    named = name_family(entries, is_folder) if entries else {}
    for key in sorted(named, key=lambda key: (number_of(named[key][0]) or 0, key)):
        if may_be_a_save(candidate := list_entries(key, *named[key])):
            yield candidate


def _files(family: list[str], found: Sequence[Candidate], list_entries: Lister) -> list[Candidate]:
    """Return a family's candidates if it holds weights or an optimizer, or may once it is whole."""
    is_large = len(family) > _MOST_UNREAD
    first_few = list(
        islice(_listed(family[:_MOST_UNREAD] if is_large else family, False, list_entries), MOST_OPENED)
    )
    if not first_few:
        return []
    name, file = first_few[0].name, family[0].rpartition("/")[2]
    # A name without a number or a label, such as `adapter.pt`, counts only beside `adapter_100.pt`.
    is_bare = name.naming is Naming.FIXED and not words_in(file) & (FIXED_WORDS | CHECKPOINT_WORDS)
    if is_bare and not any(
        candidate.name.series == name.series and number_of(candidate.name) is not None for candidate in found
    ):
        return []
    specimen = specimen_of(first_few)
    if not could_be_a_save(file) and not (is_named_side_file(family[0]) and not is_named_as_data(file)):
        is_a_part = specimen is not None and specimen.is_self_contained
    elif specimen:
        is_a_part = specimen.description.has_weights or specimen.description.resumable
    else:
        is_a_part = not is_large and not is_named_side_file(family[0])
    return list(_listed(family, False, list_entries)) if is_a_part else []


def _folders(run: Path, family: list[str], list_entries: Lister) -> list[Candidate]:
    """Return a family's candidates if they are saves. Most folders with a number in their name are runs."""
    names = [name for name, _ in name_family(family[:_MOST_UNREAD], True).values()]
    if not _could_be_steps(names):
        return []
    states = (STATE_FOLDER, UNPUBLISHED_STATE_FOLDER)
    if any(os.path.lexists(run / entry / state) for entry in family[:MOST_OPENED] for state in states):
        family = [
            entry for entry in family if not any(os.path.lexists(run / entry / state) for state in states)
        ]
    for folder in _listed(family[:MOST_OPENED], True, list_entries):
        if (specimen := opened(folder)) and _is_a_save(folder, specimen.description):
            return list(_listed(family, True, list_entries))
    return []


def _is_a_save(folder: Candidate, description: CheckpointInfo) -> bool:
    if not (description.has_weights or description.resumable):
        return False
    if folder.name.naming is Naming.STEPPED:
        return True
    if any(member.name.endswith(_LOG_SUFFIXES) for member in folder.members):
        return False
    if DATE.fullmatch(folder.entries[0]):
        return any(member.size == 0 and is_named_marker(member.name) for member in folder.members)
    number = folder.name.number or 0
    return number >= DATE_FROM or holds_its_number(Numbered(number, description))


def is_a_series(candidates: Sequence[Candidate], has_latest: bool) -> bool:
    """Whether inferred candidates that hold a model follow one another, as an ensemble's members do not.

    This is enough to resume from them. Pruning asks for more; see `ckptd.history.succession`.
    """
    numbered = [candidate for candidate in candidates if candidate.name.naming is not Naming.FIXED]
    if not numbered:
        return any(
            words_in(candidate.entries[0]) & (FIXED_WORDS | CHECKPOINT_WORDS) for candidate in candidates
        )
    first = numbered[0]
    has_unit = any(field.unit for field in template_of(first.entries[0], first.is_folder).fields)
    is_plain = first.name.series == DEFAULT_SERIES
    if has_latest or has_unit or is_plain or _could_be_steps([candidate.name for candidate in numbered]):
        return True
    read = ((number_of(candidate.name) or 0, opened(candidate)) for candidate in numbered[:MOST_OPENED])
    saves = [Numbered(number, specimen.description) for number, specimen in read if specimen]
    if len(numbered) == 1 and saves:
        return saves[0].number > 1 and holds_its_number(saves[0])
    return bool(rising_numbers(saves))


def _could_be_steps(names: Sequence[CheckpointName]) -> bool:
    """Whether the names have a step word, or dates, or the round numbers at which trainers save."""
    if all(name.naming is Naming.STEPPED for name in names):
        return bool(names)
    numbers = {name.number for name in names if name.number is not None}
    if min(numbers, default=0) >= DATE_FROM:
        return True
    is_round = any(all((number + start) % 5 == 0 for number in numbers) for start in (0, 1))
    return is_round and max(numbers, default=0) >= (10 if len(numbers) > 1 else 99)


def _may_be_of_a_save(entry: str, is_folder: bool) -> bool:
    """Whether its name allows it. A file with a name like data's may still prove to be a whole save."""
    name = entry.rpartition("/")[2]
    if name.startswith(".") or is_temporary(name) or words_in(name) & _COPY_WORDS:
        return False
    has_a_number = _DIGITS.search(name) is not None
    if is_folder:
        return has_a_number and not (is_named_as_data(name) or is_data_folder(name) or is_log_folder(name))
    return could_be_a_save(name) or is_named_side_file(entry) or (has_a_number and not is_harmless(name))
