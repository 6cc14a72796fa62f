"""Writes commands for a person to copy, in which every name stays one word."""

import os
import shlex
from collections.abc import Collection, Iterable
from pathlib import Path


def command_line(words: Iterable[object]) -> str:
    return " ".join(map(_quoted, map(str, words)))


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # A page or a terminal would change a line break or a stray byte, and the copy would name something else.
    return "$'" + "".join(char if _is_plain(char) else _as_bytes(char) for char in word) + "'"


def _is_plain(char: str) -> bool:
    return char.isprintable() and char not in "\\'!"


def _as_bytes(char: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(char))


def covering(chosen: Collection[Path], others: Iterable[Path], roots: Collection[Path]) -> list[Path]:
    """Return the fewest folders, none above `roots`, that hold the chosen runs and none of the others.

    A chosen run that has one of the others below it is left out.
    """
    shared = {folder for run in others for folder in (run, *run.parents)}
    shared.update(folder for root in roots for folder in root.parents if not _lies_in(folder, roots))
    tops: dict[Path, list[Path]] = {}
    for run in chosen:
        if free := [folder for folder in (run, *run.parents) if folder not in shared]:
            tops.setdefault(free[-1], []).append(run)
    # No higher than it takes, since a folder may get further runs before the command is given.
    return sorted(Path(os.path.commonpath(runs)) for runs in tops.values())


def _lies_in(folder: Path, roots: Collection[Path]) -> bool:
    return any(map(folder.is_relative_to, roots))
