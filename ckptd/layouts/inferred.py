"""Finds checkpoints among the entries whose names no rule knows, from their siblings and their contents."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ckptd.formats.tf_bundle import DATA_SUFFIX
from ckptd.layouts.counters import DATE_FROM, Numbered, is_about, rising_numbers
from ckptd.layouts.name_fields import Field, template_of
from ckptd.layouts.names import (
    DEFAULT_SERIES,
    RANK_OR_SHARD,
    STATE_FOLDER,
    UNPUBLISHED_STATE_FOLDER,
    is_staging,
    is_temporary,
    is_tensor_file,
    parse_name,
    series_of,
)
from ckptd.layouts.part_names import (
    NUMBER_AFTER_SUFFIX,
    is_named_marker,
    is_named_side_file,
    split_suffix,
    words_in,
)
from ckptd.layouts.real_saves import may_be_a_save
from ckptd.layouts.specimens import MOST_OPENED, opened, specimen_of
from ckptd.layouts.unrecognised import could_be_a_save, is_data_folder, is_log_folder, is_named_as_data
from ckptd.model.files import Candidate, CheckpointName, Naming

# Takes a key, a name and entries. Gives the candidate with its files listed.
Lister = Callable[[str, CheckpointName, tuple[str, ...]], Candidate]

_MOST_TEMPLATES = 20
_DATE = re.compile(r"(?<!\d)20\d\d([-_.]?[01]\d[-_.]?[0-3]\d)[-_+T ]?[0-2]\d[-_:.]?[0-5]\d[-_+:.F\d]*(?<=\d)")
_CHECKPOINT_WORDS = {"checkpoint", "chkpt", "ckpt"}
_LATEST_WORDS = {"last", "latest"}
_FIXED_WORDS = _LATEST_WORDS | {"best", "final"}
# Someone has made these in order to keep them.
_COPY_WORDS = {
    "archive", "average", "averaged", "avg", "backup", "bak", "copy", "export", "exported", "keep", "merged",
    "milestone", "old", "orig", "release",
}  # fmt: skip


def infer_candidates(
    run: Path, files: Iterable[str], folders: Iterable[str], list_entries: Lister
) -> list[Candidate]:
    """Return those of the entries that hold a part of a model, or are named as a save's side files."""
    families: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for entry in filter(_may_be_a_file_of_a_save, files):
        families[_family_of(entry, False), False].append(entry)
    for entry in folders:
        if _may_be_a_save_folder(run, entry):
            families[_family_of(entry, True), True].append(entry)
    found: list[Candidate] = []
    numbered_first = sorted(
        families.items(), key=lambda pair: ("#" not in pair[0][0], -len(pair[1]), pair[0])
    )
    for (_, is_folder), entries in numbered_first[:_MOST_TEMPLATES]:
        named = _named(sorted(entries), is_folder)
        names = [name for name, _ in named.values()]
        if not names or (is_folder and not _could_be_steps(names)):
            continue
        # A name without a number or a label, such as `adapter.pt`, counts only beside `adapter_100.pt`.
        if names[0].naming is Naming.FIXED and not words_in(entries[0]) & (_FIXED_WORDS | _CHECKPOINT_WORDS):
            is_twin = any(
                each.name.series == names[0].series and number_of(each.name) is not None for each in found
            )
            if not is_twin:
                continue
        by_number = sorted(named, key=lambda key: (number_of(named[key][0]) or 0, key))
        specimen = specimen_of(filter(may_be_a_save, (list_entries(k, *named[k]) for k in by_number[:9])))
        # A bare date mostly names a whole run, unless the folder is marked as a finished save.
        if _DATE.fullmatch(entries[0]) and not _is_marked(list_entries(by_number[0], *named[by_number[0]])):
            continue
        holds_a_part = specimen and (specimen.description.has_weights or specimen.description.resumable)
        if holds_a_part or (not is_folder and (is_named_side_file(entries[0]) or not specimen)):
            found += filter(may_be_a_save, (list_entries(key, *named[key]) for key in by_number))
    return found


def _is_marked(folder: Candidate) -> bool:
    return any(member.size == 0 and is_named_marker(member.name) for member in folder.members)


def number_of(name: CheckpointName) -> int | None:
    """Return the number that places a checkpoint in its series."""
    return next((number for number in (name.step, name.number, name.epoch) if number is not None), None)


def is_a_series(candidates: Sequence[Candidate], has_latest: bool) -> bool:
    """Whether inferred candidates that hold a model follow one another, as an ensemble's members do not.

    This is enough to resume from them. Pruning asks for more; see `ckptd.history.numbering`.
    """
    numbered = [each for each in candidates if each.name.naming is not Naming.FIXED]
    if not numbered:
        return any(words_in(each.entries[0]) & (_FIXED_WORDS | _CHECKPOINT_WORDS) for each in candidates)
    first = numbered[0]
    has_unit = any(field.unit for field in template_of(first.entries[0], first.is_folder).fields)
    is_plain = first.name.series == DEFAULT_SERIES
    if has_latest or has_unit or is_plain or _could_be_steps([each.name for each in numbered]):
        return True
    read = ((number_of(each.name) or 0, opened(each)) for each in numbered[:MOST_OPENED])
    saves = [Numbered(number, specimen.description) for number, specimen in read if specimen]
    if len(numbered) == 1 and saves:
        number, description = saves[0]
        return number > 1 and any(
            is_about(n, number) for n in (description.step, description.optimizer_steps)
        )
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


def _may_be_a_file_of_a_save(entry: str) -> bool:
    name = entry.rpartition("/")[2]
    if not could_be_a_save(name) and (name.startswith(".") or not is_named_side_file(entry)):
        return False
    return not (is_temporary(name) or is_named_as_data(name) or words_in(name) & _COPY_WORDS)


def _may_be_a_save_folder(run: Path, entry: str) -> bool:
    name = entry.rpartition("/")[2]
    if not template_of(name, True).fields or words_in(name) & _COPY_WORDS:
        return False
    if is_named_as_data(name) or is_data_folder(name) or is_log_folder(name):
        return False
    return not any(os.path.lexists(run / entry / state) for state in (STATE_FOLDER, UNPUBLISHED_STATE_FOLDER))


def _family_of(entry: str, is_folder: bool) -> str:
    """Return what an entry has in common with those that it is compared with."""
    return template_of(_key_of(entry, is_folder), is_folder).text


def _key_of(entry: str, is_folder: bool) -> str:
    """Return the name that the files of all ranks share, as do a TensorFlow index and its data."""
    if is_folder:
        return entry
    return RANK_OR_SHARD.sub("", DATA_SUFFIX.sub(".index", entry))


def _named(entries: list[str], is_folder: bool) -> dict[str, tuple[CheckpointName, tuple[str, ...]]]:
    """Return, by key, the name and the entries of each checkpoint in a family."""
    groups: dict[str, list[str]] = defaultdict(list)
    for entry in entries:
        groups[_key_of(entry, is_folder)].append(entry)
    own_names = {key: key.rpartition("/")[2] for key in groups}
    counter = _counter_among([template_of(name, is_folder).fields for name in own_names.values()])
    named = {}
    for key, group in groups.items():
        if name := _name_of(own_names[key], is_folder, counter):
            group.sort(key=lambda entry: entry != key)
            named[key] = replace(name, is_inferred=True), tuple(group)
    return named


def _counter_among(siblings: list[tuple[Field, ...]]) -> int | None:
    """Return the index of the field that counts: the integer that varies most, or else the largest."""

    def merit(index: int) -> tuple[int, bool, int]:
        values = {fields[index].integer or 0 for fields in siblings}
        return len(values), bool(siblings[0][index].unit), max(values)

    def can_count(field: Field) -> bool:
        return field.integer is not None and not (field.is_identity or field.is_inside_a_word)

    indexes = range(min(map(len, siblings)))
    return max((i for i in indexes if all(can_count(each[i]) for each in siblings)), key=merit, default=None)


def _name_of(entry: str, is_folder: bool, counter: int | None) -> CheckpointName | None:
    stem, suffix = (entry, "") if is_folder else split_suffix(entry)
    stem += suffix[: suffix.rfind(".")] if suffix.lower().startswith(".ckpt.") else ""
    words, date = words_in(stem), _DATE.search(stem)
    if date and (words & _CHECKPOINT_WORDS or (is_folder and date[0] == stem)):
        number = int(re.sub(r"\D", "", date[0]).ljust(18, "0")[:18])
        rest = stem.replace(date[0], "_").replace("+", "_")
        return CheckpointName(
            series_of(rest), Naming.FIXED if words & _FIXED_WORDS else Naming.NUMBERED, number=number
        )
    # Under a known suffix, the usual rules may read the name.
    parsed = parse_name(stem if is_folder else f"{NUMBER_AFTER_SUFFIX.sub('', stem)}.pt", is_folder)
    if parsed and is_staging(parsed):
        return None
    if parsed and (parsed.name.naming is Naming.STEPPED or words & _FIXED_WORDS or counter is None):
        return parsed.name
    fields = template_of(entry, is_folder).fields
    if counter is None:
        is_twin = not (fields or is_folder) and (is_tensor_file(entry) or bool(suffix))
        return CheckpointName(series_of(stem), Naming.FIXED) if is_twin else None
    field = fields[counter]
    rest = f"{stem[: field.start]}_{stem[field.start + len(field.text) :]}"
    epoch = field.integer if field.unit == "epoch" else None
    return CheckpointName(
        series_of(rest.replace(".pt.", ".")), Naming.NUMBERED, epoch=epoch, number=field.integer
    )
