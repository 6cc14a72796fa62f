"""Chooses the small files and the links beside a run's saves that a trainer may need too."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckptd.discover.entries import is_ignored
from ckptd.discover.scan import list_folder
from ckptd.discover.spelling import save_name
from ckptd.formats.small import read_small
from ckptd.formats.text import decode
from ckptd.layouts.credentials import holds_a_credential
from ckptd.layouts.model_files import is_settings_file, trainer_files
from ckptd.layouts.sidecars import is_sidecar, readable_names_in
from ckptd.mirror.remote.records import is_plain_path
from ckptd.model.files import NameFacts, path_in
from ckptd.model.mirror import Commit, Pointer
from ckptd.model.own_files import state_folders_of
from ckptd.model.tasks import AssetSearch
from ckptd.names.kinds import is_folder_of_saves, is_named_best, is_named_latest, is_temporary
from ckptd.units import format_size

LARGEST_BYTES = 64 << 20
MOST_BYTES = 128 << 20
MOST_FILES = 200
_NUMBERS = re.compile(r"\d+(\.\d+)?")

_UNKNOWN = "these are no known part of a model, so they are not mirrored unless `mirror.include` names them"
_SECRET = (
    "these seem to hold a password or a token, so they are not mirrored unless `mirror.include` names them"
)
_TOO_MUCH = (
    f"these are not mirrored, since a save takes along at most {MOST_FILES} files and "
    f"{format_size(MOST_BYTES)}, and no file above {format_size(LARGEST_BYTES)}"
)


class Assets(NamedTuple):
    """What lies beside a save, by its path from the run."""

    wanted: list[str]
    left_out: dict[str, str]  # with the reasons


def list_assets(search: AssetSearch, commit: Commit) -> Assets:
    run, ignore, taken = search.run, commit.options.ignore, {*search.saves, *search.taken, *commit.entries}
    homes = ["", "../"] if search.has_parent and is_folder_of_saves(run.name) else [""]
    if "../" in homes:  # such as the final model, which is sent as a run of its own
        above = list_folder(run.parent, commit.options, lambda *_: NameFacts(), is_root=True).candidates
        taken |= {f"../{entry}" for candidate in above for entry in candidate.entries}
    known = trainer_files(run, search.saves)
    known += [f"../{name}" for name in trainer_files(run.parent, ())] if "../" in homes else []
    included = [home + name for home in homes for name in _matches(path_in(run, home), search.include)]
    # What the user has named comes first, should there be too much.
    names = [name for name in dict.fromkeys([*included, *known]) if _is_free(run, name, taken, ignore)]
    assets, total = Assets([], {}), 0
    for name in names:
        with suppress(OSError):
            size = os.stat(path := path_in(run, name)).st_size
            if size > LARGEST_BYTES or total + size > MOST_BYTES or len(assets.wanted) == MOST_FILES:
                assets.left_out[name] = _TOO_MUCH
            elif name not in included and _holds_a_credential(path):
                assets.left_out[name] = _SECRET
            else:
                assets.wanted.append(name)
                total += size
    taken |= {*assets.wanted, *assets.left_out}
    others = (name for home in homes for name in _others_in(run, home, taken, ignore))
    assets.left_out.update(dict.fromkeys(sorted(others), _UNKNOWN))
    return assets


def _matches(folder: Path, patterns: Sequence[str]) -> Iterator[str]:
    """Yield the files that the patterns name, and those in the folders that they name."""
    for pattern in (pattern for pattern in patterns if is_plain_path(pattern.rstrip("/"))):
        with suppress(ValueError):
            for match in sorted(folder.glob(pattern)):
                files = sorted(match.rglob("*")) if match.is_dir() else [match]
                yield from (str(file.relative_to(folder)) for file in files if file.is_file())


def _is_free(run: Path, name: str, taken: Collection[str], ignore: Sequence[str]) -> bool:
    """Whether a file is no part of a save, not even of one that began after the run was listed."""
    own, above = name.removeprefix("../"), "../" if name.startswith("../") else ""
    first, has_folder, _ = own.partition("/")
    if not is_plain_path(own) or is_temporary(own) or path_in(run, above + first) == run:
        return False
    if above + first in taken or name in taken or save_name(first, bool(has_folder)):
        return False
    folders = [path_in(run, above + str(folder)) for folder in Path(own).parents[:-1]]
    return not any(is_ignored(path, path in folders, ignore) for path in (path_in(run, name), *folders))


def _holds_a_credential(path: Path) -> bool:
    return is_settings_file(path.name) and holds_a_credential(decode(read_small(path, LARGEST_BYTES)))


def _others_in(run: Path, folder: str, taken: Collection[str], ignore: Sequence[str]) -> Iterator[str]:
    """Yield what is neither sent nor ignored. A folder of which nothing is sent has one name."""
    # `without` spares the run's own saves, which may be thousands, the test for a sidecar.
    for name in readable_names_in(path_in(run, folder), without=() if folder else taken):
        if (entry := folder + name) in taken:
            continue
        is_folder = (path := path_in(run, entry)).is_dir()
        if not is_plain_path(name) or is_temporary(name) or is_ignored(path, is_folder, ignore):
            continue
        is_a_pointer = path.is_symlink() and Path(os.path.realpath(path)).is_relative_to(run)
        is_a_run = is_folder and (
            is_folder_of_saves(name) or any(map(os.path.isdir, state_folders_of(path).values()))
        )
        if is_a_pointer or is_a_run or save_name(name, is_folder):
            continue
        if is_folder and any(other.startswith(f"{entry}/") for other in taken):
            yield from _others_in(run, f"{entry}/", taken, ignore)
        else:
            yield f"{entry}/" if is_folder else entry


def links_from_above(run: Path, commit: Commit) -> dict[str, Pointer]:
    """Return the symlinks like `../latest.pt` as they would be if this were the latest save."""
    found = {}
    for name in filter(is_plain_path, _links_in(run.parent)):
        target = Path(os.path.realpath(run.parent / name))
        for entry in commit.entries if target.parent == run else ():
            is_its_like = _NUMBERS.sub("", entry) == _NUMBERS.sub("", target.name)
            moves_on = is_its_like and is_named_latest(name) and not is_named_best(name)
            if entry == target.name or moves_on:
                found[f"../{name}"] = Pointer(f"{run.name}/{entry}", is_link=True)
    return found


def leads_into_the_run(name: str, link: str) -> bool:
    """Whether a symlink with this path from the run would mean the same on another machine."""
    return is_plain_path(os.path.normpath(os.path.join(os.path.dirname(name), link)))


def _links_in(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return [
                entry.name for entry in entries if entry.is_symlink() and not is_sidecar(folder, entry.name)
            ]
    except OSError:
        return []
