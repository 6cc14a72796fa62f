"""Reads the names that no rule knows. The entries of one template show which of their numbers counts."""

import re
from collections import defaultdict
from dataclasses import replace

from ckptd.formats.tf_bundle import DATA_SUFFIX
from ckptd.layouts.name_fields import Field, template_of
from ckptd.layouts.names import FIXED_WORDS, RANK_OR_SHARD, is_staging, is_tensor_file, parse_name, series_of
from ckptd.layouts.part_names import NUMBER_AFTER_SUFFIX, split_suffix, words_in
from ckptd.model.files import CheckpointName, Naming

DATE = re.compile(r"(?<!\d)20\d\d([-_.]?[01]\d[-_.]?[0-3]\d)[-_+T ]?[0-2]\d[-_:.]?[0-5]\d[-_+:.F\d]*(?<=\d)")
CHECKPOINT_WORDS = {"checkpoint", "chkpt", "ckpt"}


def number_of(name: CheckpointName) -> int | None:
    """Return the number that places a checkpoint in its series."""
    return next((number for number in (name.step, name.number, name.epoch) if number is not None), None)


def key_of(entry: str, is_folder: bool) -> str:
    """Return the name that the files of all ranks share, as do a TensorFlow index and its data."""
    if is_folder:
        return entry
    return RANK_OR_SHARD.sub("", DATA_SUFFIX.sub(".index", entry))


def name_family(entries: list[str], is_folder: bool) -> dict[str, tuple[CheckpointName, tuple[str, ...]]]:
    """Return, by key, the name and the entries of each checkpoint in a family."""
    groups: dict[str, list[str]] = defaultdict(list)
    for entry in entries:
        groups[key_of(entry, is_folder)].append(entry)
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
    return max(
        (i for i in indexes if all(can_count(field[i]) for field in siblings)), key=merit, default=None
    )


def _name_of(entry: str, is_folder: bool, counter: int | None) -> CheckpointName | None:
    stem, suffix = (entry, "") if is_folder else split_suffix(entry)
    stem += suffix[: suffix.rfind(".")] if suffix.lower().startswith(".ckpt.") else ""
    words, date = words_in(stem), DATE.search(stem)
    if date and (words & CHECKPOINT_WORDS or (is_folder and date[0] == stem)):
        number = int(re.sub(r"\D", "", date[0]).ljust(18, "0")[:18])
        rest = stem.replace(date[0], "_").replace("+", "_")
        return CheckpointName(
            series_of(rest), Naming.FIXED if words & FIXED_WORDS else Naming.NUMBERED, number=number
        )
    # Under a known suffix, the usual rules may read the name.
    parsed = parse_name(stem if is_folder else f"{NUMBER_AFTER_SUFFIX.sub('', stem)}.pt", is_folder)
    if parsed and is_staging(parsed):
        return None
    if parsed and (parsed.name.naming is Naming.STEPPED or words & FIXED_WORDS or counter is None):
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
