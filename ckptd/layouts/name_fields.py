"""The numbers in a name, and the template that is left when they are masked."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from ckptd.layouts.names import SHARD_NUMBER
from ckptd.layouts.part_names import split_suffix

_NUMBER = re.compile(r"(?:(?<=[=_-])-)?\d+(?:\.\d+)?(?:e[-+]?\d+)?|(?<==)(?:nan|-?inf)(?![a-z])")
_LABEL = re.compile(r"(?:([A-Za-z][A-Za-z_\d]*)=|([A-Za-z]+)[-_. ]?)$")
_LABEL_CHARACTERS = 40
# A number in the names that takes this many values along one run is a logged value, and names no run.
VALUES_TO_BE_SURE = 3
RANK = re.compile(r"(?<![a-z])(?:rank|shard)[-_]?(\d{1,18})", re.IGNORECASE)
# A step that is saved again gets a version, and a score may be no number.
_VERSION = re.compile(r"-v\d+(?=\.ckpt$|$)")
_NO_NUMBER = re.compile(r"(?<![a-z])(nan|inf)(?![a-z])", re.IGNORECASE)
_UNIT = re.compile(r"[-_]?(epoch|step|iter|iteration|update)s?(?![a-z])", re.IGNORECASE)
# After one of these, a number tells things apart that exist side by side.
_IDENTITY_WORDS = {
    "block", "chunk", "class", "client", "cv", "dim", "ensemble", "exp", "expert", "fold", "gpu", "head",
    "id", "idx", "job", "k", "layer", "level", "member", "n", "node", "of", "part", "rank", "run", "seed",
    "shard", "size", "split", "stage", "task", "trial", "user", "v", "version", "worker",
}  # fmt: skip


class Field(NamedTuple):
    """One number in a name."""

    text: str
    label: str  # the word before it
    unit: str  # the word after it, if that is `steps`, `epoch` or the like
    is_assigned: bool  # as in `lr=0.1`
    start: int
    is_inside_a_word: bool  # as in `7b`

    @property
    def integer(self) -> int | None:
        return int(self.text) if self.text.isascii() and self.text.isdigit() and len(self.text) < 19 else None

    @property
    def is_identity(self) -> bool:
        return self.label.lower().rpartition("_")[2] in _IDENTITY_WORDS


class Template(NamedTuple):
    """A name with `#` for each number, and those numbers."""

    text: str
    fields: tuple[Field, ...]


@functools.lru_cache(maxsize=32768)
def template_of(entry: str, is_folder: bool) -> Template:
    stem, suffix = (entry, "/") if is_folder else split_suffix(entry)
    fields = []
    for match in _NUMBER.finditer(stem):
        label = _LABEL.search(stem[max(0, match.start() - _LABEL_CHARACTERS) : match.start()])
        unit = _UNIT.match(stem, match.end())
        fields.append(
            Field(
                text=match[0],
                label=(label[1] or label[2]) if label else "",
                unit=unit[1].lower() if unit else "",
                is_assigned=bool(label and label[1]),
                start=match.start(),
                is_inside_a_word=not unit and stem[match.end() : match.end() + 1].isalpha(),
            )
        )
    return Template(_NUMBER.sub("#", stem) + re.sub(r"\d{2,}", "#", suffix), tuple(fields))


@functools.lru_cache(maxsize=32768)
def track_of(name: str) -> str:
    """Return a name with its numbers masked, except for those of ranks. No word of it is dropped."""
    plain = _NO_NUMBER.sub("0", _VERSION.sub("", SHARD_NUMBER.sub("", name)))
    return " ".join([_NUMBER.sub("#", plain), *map(str, ranks_in(name))])


def ranks_in(name: str) -> list[int]:
    return [int(rank) for rank in RANK.findall(name)]


def values_in(entry: str, is_folder: bool) -> list[Field]:
    """Return the decimal numbers in a name. Each is either a logged value or a part of the run's name."""
    fields = template_of(entry, is_folder).fields
    return [field for field in fields if not field.text.lstrip("-").isdigit()]


def pattern_for(entry: str, later: str, is_folder: bool, counters: Mapping[str, int | None]) -> str:
    """Return the `pattern` of a declared layout that matches both entries.

    `counters` has the first one's numbers, by the placeholders that are to stand for them.
    """
    fields, others = (template_of(name, is_folder).fields for name in (entry, later))
    left = {placeholder: number for placeholder, number in counters.items() if number is not None}
    for field, other in reversed(list(zip(fields, others, strict=False))):
        matching = [placeholder for placeholder, number in left.items() if number == field.integer]
        new = field.text if field.text == other.text else "*"
        if matching and (field.text != other.text or not field.is_identity):
            new = matching[0]
            del left[new]
        entry = entry[: field.start] + new + entry[field.start + len(field.text) :]
    return entry
