"""Chooses the small files and the links beside a run's saves that a trainer may need too."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ckptd.layouts.entries import Kind, is_ignored, kinds_in
from ckptd.layouts.names import is_named_best, is_temporary, is_tensor_file
from ckptd.layouts.part_names import MODEL_PART_WORDS, WEIGHT_WORDS, is_container, is_named_state, words_in
from ckptd.layouts.scan import parse_entry
from ckptd.layouts.unrecognised import could_be_a_save, is_folder_of_saves
from ckptd.mirror.records import is_plain_path
from ckptd.model.files import path_in
from ckptd.model.mirror import Commit, Pointer

LARGEST_BYTES = 64 << 20
MOST_BYTES = 128 << 20
MOST_FILES = 200
# These may have their size in their names, where any other number may be a step.
_TOKENIZER = re.compile(r"tokeni[sz]er|vocab|spm|sentencepiece|bpe", re.IGNORECASE)
_SETTINGS = re.compile(r"config|processor|args|hparams|meta|norm|stats|label|assets", re.IGNORECASE)
_LOG = re.compile(r"\.(log|out|err|lock|pid)$|tfevents|^core(\.\d+)?$", re.IGNORECASE)
_SECRET = re.compile(
    r"\.(env|pem)$|^id_(rsa|ecdsa|ed25519)|credential|secret|passw|(^|[_.-])(token|(api)?keys?)($|[_.-])",
    re.IGNORECASE,
)
_NUMBERS = re.compile(r"\d+(\.\d+)?")


def list_assets(run: Path, taken: Collection[str], ignore: Sequence[str], has_parent: bool) -> list[str]:
    """Return their paths from the run. `taken` has the entries that are saves or pointers."""
    names = list(_files_in(run, "", taken, ignore))
    if has_parent and is_folder_of_saves(run.name):
        names += _files_in(run, "../", taken, ignore)
    sizes = {}
    for name in names:
        with suppress(OSError):
            sizes[name] = os.lstat(path_in(run, name)).st_size
    chosen, total = [], 0
    for name in sorted(sizes, key=lambda name: (not _is_named_asset(name), sizes[name], name)):
        if sizes[name] <= LARGEST_BYTES and total + sizes[name] <= MOST_BYTES:
            chosen.append(name)
            total += sizes[name]
    return chosen[:MOST_FILES]


def links_from_above(run: Path, commit: Commit) -> dict[str, Pointer]:
    """Return the symlinks like `../latest.pt` as they would be if this were the latest save."""
    found = {}
    for name in (
        name for name, kind in _kinds_in(run.parent).items() if kind == "link" and is_plain_path(name)
    ):
        target = Path(os.path.realpath(run.parent / name))
        for entry in commit.entries if target.parent == run else ():
            is_its_like = _NUMBERS.sub("", entry) == _NUMBERS.sub("", target.name)
            moves_on = is_its_like and bool(words_in(name) & {"last", "latest"}) and not is_named_best(name)
            if entry == target.name or moves_on:
                found[f"../{name}"] = Pointer(f"{run.name}/{entry}", is_link=True)
    return found


def _kinds_in(folder: Path) -> dict[str, Kind]:
    try:
        return kinds_in(folder)
    except OSError:
        return {}


def _files_in(run: Path, folder: str, taken: Collection[str], ignore: Sequence[str]) -> Iterator[str]:
    for name, kind in _kinds_in(path_in(run, folder)).items():
        path, is_folder = folder + name, kind == "folder"
        if path in taken or not is_plain_path(name) or is_ignored(path_in(run, path), is_folder, ignore):
            continue
        if is_temporary(name) or parse_entry(name, is_folder) or _SECRET.search(name):
            continue
        if is_folder and folder in ("", "../") and _is_named_asset(name):
            yield from _files_in(run, f"{path}/", taken, ignore)
        elif kind == "file" and not (_LOG.search(name) or _may_be_a_save(name)):
            yield path


def _may_be_a_save(name: str) -> bool:
    """Whether it may belong to an unrecognised save, or to one that began after the run was listed."""
    if _is_named_asset(name):
        return False
    if name.lower().endswith(".pkl") and not _NUMBERS.search(name):
        return is_named_state(name) or not words_in(name).isdisjoint(WEIGHT_WORDS | MODEL_PART_WORDS)
    return is_tensor_file(name) or is_container(name) or could_be_a_save(name)


def _is_named_asset(name: str) -> bool:
    return bool(_TOKENIZER.search(name) or (_SETTINGS.search(name) and not _NUMBERS.search(name)))
