"""Folders such as `training_states/` that hold a part of the saves in another folder, such as `models/`."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from ckptd.layouts.entries import kinds_in
from ckptd.layouts.part_names import HELPER_WORDS, LEAD_WORDS, WEIGHT_WORDS, is_named_state, words_in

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


def is_side_folder_beside(run: Path, folder: Path) -> bool:
    """Whether, by their names, `folder` could lie beside `run` and hold parts of its saves."""
    return folder.parent == run.parent and _is_named_as_main(run.name) and _is_named_as_side(folder.name)


def main_folder_of(folder: Path) -> Path | None:
    """Return the folder whose saves this one may hold parts of."""
    if not _is_named_as_side(folder.name):
        return None
    mains = list(filter(_is_named_as_main, _folders_in(folder.parent)))
    return folder.parent / mains[0] if len(mains) == 1 else folder.parent


def is_one_rank(folder: Path) -> bool:
    """Whether a folder is one of several such as `rank_0` and `rank_1`. Those of adapters start higher."""
    if not (match := _RANK_FOLDER.fullmatch(folder.name)):
        return False
    other = "0" if int(match[2]) else "1"
    return any(os.path.isdir(folder.with_name(match[1] + n)) for n in (other, other.zfill(len(match[2]))))
