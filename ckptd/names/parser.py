"""Splits a name into its stem, its suffix and its numbers. It drops nothing."""

import functools
import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from ckptd.formats.tf_bundle import DATA_SUFFIX
from ckptd.names.words import (
    CHECKPOINT_WORDS,
    EPOCH_WORDS,
    IDENTITY_WORDS,
    SCORE_WORDS,
    STEP_WORDS,
    UNIT_WORDS,
)


class Kind(Enum):
    """What the words around a number say that it is."""

    DATE = auto()
    VERSION = auto()  # of a step that was saved again
    STEP = auto()
    EPOCH = auto()
    SAVE = auto()  # it follows a word such as `checkpoint`
    SCORE = auto()
    OTHER = auto()
    IDENTITY = auto()  # as in `fold_2` or `7b`: it tells apart things that exist side by side


def _any_of(words: Iterable[str]) -> str:
    return f"(?i:{'|'.join(sorted(words, key=lambda word: (-len(word), word)))})"


_WORD_START, _GAP = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))", r"[-_=. ]?"
_INTEGER = r"\d{1,18}(?!\d|\.\d|[A-Za-z](?![A-Za-z]))"
_DECIMAL = r"(?:-?\d+[.p]\d+(?:e-?\d+)?|(?i:nan|inf))(?![A-Za-z\d])"
# Where a dot sets the first digits apart, as in `net.0.8.pt`, the next one separates too.
_ANY_NUMBER = (
    r"(?<=[A-Za-z]\.)\d+(?=\.\d)|(?:(?<=[=_-])-)?\d+(?:[.p]\d+)?(?:e[-+]?\d+)?|(?<==)(?:nan|-?inf)(?![a-z])"
)
_DATE = (
    r"(?<!\d)20\d\d[-_.]?(?:0[1-9]|1[0-2])[-_.]?[0-3]\d[-_+T ]?[0-2]\d[-_:.]?[0-5]\d"
    r"(?:[-_:.]?[0-5]\d)?(?:[.+F]\d+)?(?!\d)"
)
_SCORE_LABEL = (
    rf"(?i:(?:val|valid|eval|test|train)[a-z_]*?)?{_any_of(SCORE_WORDS)}|(?i:(?:val|eval)_[a-z_]+)"
    rf"|(?:{_any_of(SCORE_WORDS)}[_@\d]|(?i:val|eval)_)\w*(?==)"
)
# For each kind: its label, what stands between that and the number, and the number.
_FORMS = {
    Kind.DATE: ("", "", _DATE),
    Kind.VERSION: ("-v", "", r"\d+(?=(?i:\.ckpt)$)"),
    Kind.STEP: (rf"{_WORD_START}(?i:global[-_]?)?{_any_of(STEP_WORDS)}", _GAP, _INTEGER),
    Kind.EPOCH: (_WORD_START + _any_of(EPOCH_WORDS), _GAP, _INTEGER),
    Kind.SAVE: (_WORD_START + _any_of(CHECKPOINT_WORDS), rf"{_GAP}(?!{_DATE})", _INTEGER),
    Kind.SCORE: (rf"(?<![A-Za-z])(?:{_SCORE_LABEL})", "(?:[=_-]|(?!-))", _DECIMAL),
    Kind.OTHER: ("", "", _ANY_NUMBER),
}
_NUMBERS = re.compile(
    "|".join(
        f"(?P<{kind.name}_LABEL>{label}){gap}(?P<{kind.name}>{digits})"
        for kind, (label, gap, digits) in _FORMS.items()
    )
)
_MASKED = re.compile(_ANY_NUMBER)
_WORD_BEFORE = re.compile(r"(?:([A-Za-z][A-Za-z_\d]{0,39})=|([A-Za-z]{1,40})[-_. ]?)$")
_UNIT_AFTER = re.compile(rf"[-_]?({_any_of(UNIT_WORDS)})(?![a-z])")
_SEPARATOR = re.compile(r"[-_=+ ]|(?<!\d)\.|\.(?!\d)")

SAVE_SUFFIX = re.compile(r"\.(pt|pth|ckpt|safetensors|bin|(pt|pth|ckpt)\.tar)$", re.IGNORECASE)
_ANY_SUFFIX = re.compile(rf"{DATA_SUFFIX.pattern}|(\.(pt|pth|ckpt|weights))?\.[A-Za-z][A-Za-z\d]{{0,11}}$")
# As in `model.pt.ep3` and `model.pt.best`, where all of the name is the stem.
_INNER_SUFFIX = re.compile(r"\.(pt|pth|ckpt)(?=\.(?:[a-z]*\d+(?:\.\d+)?|best|last|latest)$)")

RANK = re.compile(r"(?<![a-z])(?:rank|shard)[-_]?(\d{1,18})", re.IGNORECASE)
RANK_OR_SHARD = re.compile(r"[-_.](?:(?:rank|shard)[-_]?\d+|\d+-of-\d+)(?![A-Za-z\d])", re.IGNORECASE)
# Where an index lists the shards, their number may change from one checkpoint to the next.
SHARD_NUMBER = re.compile(r"-\d+-of-\d+|__\d+(_\d+)?(?=\.distcp|\.metadata)")


class Number(NamedTuple):
    """One number in a name."""

    text: str
    kind: Kind
    label: str  # the word before it
    unit: str  # the word after it, if that is `steps`, `epoch` or the like
    label_start: int
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def is_decimal(self) -> bool:
        return self.kind is not Kind.DATE and not self.text.lstrip("-").isdigit()

    @property
    def integer(self) -> int | None:
        if self.kind is Kind.DATE:
            return int(re.sub(r"\D", "", self.text).ljust(18, "0")[:18])
        return int(self.text) if self.text.isascii() and self.text.isdigit() and len(self.text) < 19 else None

    @property
    def value(self) -> float:
        return float(self.text.replace("p", "."))


class Name(NamedTuple):
    """A file's or folder's name."""

    stem: str
    suffix: str
    is_folder: bool
    numbers: tuple[Number, ...]

    @property
    def template(self) -> str:
        """The name with `#` for each number."""
        return _MASKED.sub("#", self.stem) + re.sub(r"\d{2,}", "#", self.suffix) + "/" * self.is_folder

    @property
    def decimals(self) -> list[Number]:
        return [number for number in self.numbers if number.is_decimal]

    def last(self, kind: Kind) -> Number | None:
        """Return the last number of that kind, since a run's own name comes first."""
        return next((number for number in reversed(self.numbers) if number.kind is kind), None)

    def pieces(self, without: Iterable[Number]) -> list[str]:
        """Split the stem at its separators, without these numbers and their labels."""
        stem = self.stem
        for number in without:
            stem = stem[: number.label_start].ljust(number.end) + stem[number.end :]
        return list(filter(None, _SEPARATOR.split(_INNER_SUFFIX.sub("", stem))))


@functools.lru_cache(maxsize=32768)
def parse(entry: str, is_folder: bool = False) -> Name:
    """Parse the last part of a path."""
    name = entry.rpartition("/")[2]
    stem = stem_of(name) if is_folder or SAVE_SUFFIX.search(name) else split_suffix(name)[0]
    matches = (match for match in _NUMBERS.finditer(name) if match.end() <= len(stem))
    return Name(stem, name[len(stem) :], is_folder, tuple(_number(match, stem) for match in matches))


def _number(match: re.Match[str], stem: str) -> Number:
    group = match.lastgroup or ""
    kind, label, label_start, start = Kind[group], match[f"{group}_LABEL"], match.start(), match.start(group)
    unit = _UNIT_AFTER.match(stem, match.end())
    if kind is Kind.OTHER:
        if before := _WORD_BEFORE.search(stem, 0, start):
            label, label_start = before[1] or before[2], before.start()
        is_inside_a_word = not unit and stem[match.end() : match.end() + 1].isalpha()
        if is_inside_a_word or label.lower().rpartition("_")[2] in IDENTITY_WORDS:
            kind = Kind.IDENTITY
    return Number(match[group], kind, label, unit[1].lower() if unit else "", label_start, start)


def stem_of(path: str) -> str:
    """Return a file's name without one of the usual suffixes of a save."""
    return SAVE_SUFFIX.sub("", path.rpartition("/")[2])


def split_suffix(file: str) -> tuple[str, str]:
    """Return a file's stem and its suffix, which may be empty or double, as in `.pth.tar`."""
    match = None if _INNER_SUFFIX.search(file) else _ANY_SUFFIX.search(file)
    return (file[: match.start()], match[0]) if match and match.start() else (file, "")


@functools.lru_cache(maxsize=4096)
def words_in(name: str) -> frozenset[str]:
    """Return the lower-case words of a name, its suffix too. `netG` has two."""
    return frozenset(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def words_of(path: str) -> frozenset[str]:
    """Return the words of a file's stem, apart from those of its step, epoch or rank."""
    name = parse(RANK_OR_SHARD.sub("", path), is_folder=True)
    counters = (number for number in name.numbers if number.kind in (Kind.STEP, Kind.EPOCH))
    return words_in(" ".join(name.pieces(counters)))


@functools.lru_cache(maxsize=32768)
def track_of(path: str) -> str:
    """Return what stays of a path from one save to the next: all its words, and the numbers of its ranks."""
    plain = re.sub(r"-v\d+(?=\.ckpt$|$)", "", SHARD_NUMBER.sub("", path))
    plain = re.sub(r"(?<![a-z])(nan|inf)(?![a-z])", "0", plain, flags=re.IGNORECASE)
    return " ".join([_MASKED.sub("#", plain), *map(str, ranks_in(path))])


def ranks_in(path: str) -> list[int]:
    return [int(rank) for rank in RANK.findall(path)]


def model_of(name: str) -> str:
    """Return the name that all shards of one model, and their index, have in common."""
    return SHARD_NUMBER.sub("", name.removesuffix(".index.json"))
