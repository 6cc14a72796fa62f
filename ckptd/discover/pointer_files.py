"""Files such as `latest` or `best.txt`, in which a trainer or a person names a save."""

import functools
import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ckptd.formats import limits
from ckptd.formats.text import decode, yaml_scalars
from ckptd.formats.window import open_to_read
from ckptd.layouts.layout import layouts
from ckptd.model.files import Candidate
from ckptd.names.kinds import is_named_best, is_text_record
from ckptd.names.parser import RANK_OR_SHARD, split_suffix

_USUAL = {"latest", "best", "last", "latest.txt", "best.txt", "latest_checkpoint.txt", "last_checkpoint"}
_TENSORFLOW_POINTER = "checkpoint"
_INTEGER = r"(\d{1,18})(?:\.0)?(?![\w:/-]|\.\d)"
_LABELLED = re.compile(rf"(?<![a-z])(epoch|step|iter|iteration|checkpoint|ckpt|best)[\s:=,#\"']*{_INTEGER}")
_STANDING_ALONE = re.compile(rf"(?<![\w.:/-]){_INTEGER}")
_TEXT_SUFFIXES = ("", ".txt", ".md", ".log", ".out", ".csv", ".tsv", ".jsonl")
_MOST_PATHS = 20


@functools.cache
def pointer_file_names() -> tuple[str, ...]:
    return tuple(sorted(_USUAL.union(*(layout.pointers for layout in layouts()))))


def is_trainers_pointer(name: str) -> bool:
    """Whether trainers follow a file of this name, so that ckptd may rewrite it. Each rank may have one."""
    known = pointer_file_names()
    return name.startswith(known) and RANK_OR_SHARD.sub("", name) in known


def read_pointers(folder: Path, files: Iterable[str]) -> dict[str, str | None]:
    """Return the text of each of these files that may name a save."""
    return {name: read_pointer(folder / name) for name in sorted(filter(_may_be_a_pointer, files))}


def read_pointer(path: Path) -> str | None:
    """Return what a pointer file says, or None if it cannot be read. A long file is something else."""
    try:
        with open(path, "rb", opener=open_to_read) as file:
            content = file.read(limits.POINTER_BYTES + 1)
    except OSError:
        return None
    if path.name == _TENSORFLOW_POINTER:  # its other lines list every save
        content = content.partition(b"\nall_model_checkpoint")[0]
    is_too_long = len(content) > limits.POINTER_BYTES
    if is_too_long and is_trainers_pointer(path.name.lower()):
        return None
    return "" if is_too_long else decode(content).strip()


def _may_be_a_pointer(name: str) -> bool:
    if is_named_best(name) and (is_text_record(name) or split_suffix(name.lower())[1] in _TEXT_SUFFIXES):
        return True
    return is_trainers_pointer(name.lower()) or name == _TENSORFLOW_POINTER


def mentions(file: str, text: str, candidate: Candidate) -> bool:
    """Whether a pointer has the candidate's name or number anywhere in it. That only ever keeps a save."""
    spelled, steps, epochs = _contents(file, text)
    name = candidate.name
    if not (steps.isdisjoint((name.step, name.number)) and epochs.isdisjoint((name.epoch, name.number))):
        return True
    stems = (posixpath.basename(entry).lower() for entry in candidate.entries)
    words = {word for stem in stems for word in (stem, posixpath.splitext(stem)[0]) if word in spelled}
    return any(re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-]|\.\d)", spelled) for word in words)


def paths_in(file: str, text: str) -> list[str]:
    """Return the text, and those of its lines and words that could be the path of a numbered save."""
    spelled = _with_its_values(file, text)
    pieces = [*(line.strip(" \t\"'") for line in spelled.splitlines()), *re.split(r"[\s,;`\"']+", spelled)]
    named = [piece for piece in pieces if re.search(r"\d", piece) and re.search(r"[^\W\d]", piece)]
    return list(dict.fromkeys([text, *reversed(named)]))[:_MOST_PATHS]


@functools.lru_cache(maxsize=1024)
def _contents(file: str, text: str) -> tuple[str, frozenset[int], frozenset[int]]:
    """Return its text in lower case, and the numbers in it that may be a step and an epoch."""
    spelled = "\n".join(_with_its_values(file, text).lower().splitlines())
    labelled = [(label, int(digits)) for label, digits in _LABELLED.findall(spelled)]
    bare = () if is_text_record(file) and not text.isdecimal() else _STANDING_ALONE.findall(spelled)
    steps = frozenset([*map(int, bare), *(n for label, n in labelled if label != "epoch")])
    epochs = frozenset(
        [*map(int, bare), *(n for label, n in labelled if not label.startswith(("step", "iter")))]
    )
    return spelled, steps, epochs


@functools.lru_cache(maxsize=1024)
def _with_its_values(file: str, text: str) -> str:
    """Add the values of JSON or YAML on lines of their own, since a name may be escaped in the text."""
    with suppress(ValueError):
        if is_text_record(file):
            return "\n".join([text, *yaml_scalars(text)])
    return text
