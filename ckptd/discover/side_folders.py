"""Folders such as `training_states/` that hold a part of the saves in another folder, such as `models/`."""

import heapq
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from ckptd.discover.entries import Entries, Kind, kinds_in
from ckptd.model.files import Candidate, path_in
from ckptd.model.own_files import STATE_FOLDER
from ckptd.names.kinds import is_named_state
from ckptd.names.parser import words_in
from ckptd.names.words import HELPER_WORDS, LEAD_WORDS, PART_WORDS, WEIGHT_WORDS

_TIMES_COMPARED = 5
_TOGETHER_S = 600.0
_RANK_FOLDER = re.compile(r"(rank[-_]?)(\d{1,6})", re.IGNORECASE)


def _is_named_as_side(name: str) -> bool:
    if name.startswith(".") or any(map(str.isdigit, name)):
        return False
    words = words_in(name)
    is_helper = bool(words & HELPER_WORDS) and words <= HELPER_WORDS | WEIGHT_WORDS
    return is_helper or (is_named_state(name) and len(words) <= 2)


def _is_named_as_main(name: str) -> bool:
    if not name.replace("_", "").isalpha():
        return False
    words = words_in(name)
    return bool(words) and words <= WEIGHT_WORDS | LEAD_WORDS


def _folders_in(folder: Path) -> list[str]:
    try:
        return [name for name, kind in kinds_in(folder).items() if kind == "folder"]
    except OSError:
        return []


def side_folders_of(run: Path, own_folders: Collection[str]) -> list[str]:
    """Return, as paths from the run, the folders in it and beside it that may hold parts of its saves."""
    found = (
        [] if sum(map(_is_named_as_main, own_folders)) == 1 else list(filter(_is_named_as_side, own_folders))
    )
    if _is_named_as_main(run.name):
        beside = _folders_in(run.parent)
        if list(filter(_is_named_as_main, beside)) == [run.name]:
            found += [f"../{name}" for name in beside if _is_named_as_side(name)]
    return sorted(name for name in found if not os.path.ismount(run / name))


def entries_in(run: Path, side_folders: Sequence[str], ignore: Sequence[str]) -> dict[str, Kind]:
    """Return the files and the folders in the side folders, by their paths from the run."""
    found: dict[str, Kind] = {}
    for side in side_folders:
        path = path_in(run, side)
        # One that is already looked after as a run stays one, if it can be resumed from alone.
        if is_named_state(side) or not os.path.lexists(path / STATE_FOLDER / "index.json"):
            with suppress(OSError):
                inside = Entries.of(path, kinds := kinds_in(path), ignore)
                found |= {f"{side}/{name}": kinds[name] for name in inside.files | inside.folders}
    return found


def is_side_folder_beside(run: Path, folder: Path) -> bool:
    """Whether, by their names, `folder` could lie beside `run` and hold parts of its saves."""
    return folder.parent == run.parent and _is_named_as_main(run.name) and _is_named_as_side(folder.name)


def main_folder_of(folder: Path) -> Path | None:
    """Return the folder whose saves this one may hold parts of."""
    if not _is_named_as_side(folder.name):
        return None
    mains = list(filter(_is_named_as_main, _folders_in(folder.parent)))
    return folder.parent / mains[0] if len(mains) == 1 else folder.parent


def other_part_beside(folder: Path, saves: Sequence[Candidate], joined: Collection[str]) -> str | None:
    """Return a folder such as `decoder` beside `encoder`, if it is written to when this one is."""
    if not (saves and _is_named_as_a_part(folder.name)):
        return None
    own = heapq.nlargest(_TIMES_COMPARED, (member.mtime_ns / 1e9 for s in saves for member in s.members[:1]))
    for name in filter(_is_named_as_a_part, sorted(_folders_in(folder.parent))):
        if words_in(name) != words_in(folder.name) and f"../{name}" not in joined:
            with suppress(OSError), os.scandir(folder.parent / name) as entries:
                times = (entry.stat().st_mtime for entry in entries if not entry.name.startswith("."))
                if any(abs(time - own_time) < _TOGETHER_S for time in times for own_time in own):
                    return name
    return None


def _is_named_as_a_part(name: str) -> bool:
    words = words_in(name)
    return bool(words & PART_WORDS) and words <= PART_WORDS | WEIGHT_WORDS


def is_one_rank(folder: Path) -> bool:
    """Whether a folder is one of several such as `rank_0` and `rank_1`. Those of adapters start higher."""
    if not (match := _RANK_FOLDER.fullmatch(folder.name)):
        return False
    other = "0" if int(match[2]) else "1"
    return any(os.path.isdir(folder.with_name(match[1] + n)) for n in (other, other.zfill(len(match[2]))))
