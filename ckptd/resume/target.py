"""What a path that someone typed stands for: a tree of runs, one run, or one checkpoint."""

import os
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from msgspec import Struct

from ckptd.catalog.passed_over import is_listed
from ckptd.catalog.run import Run
from ckptd.catalog.tree import Catalog
from ckptd.discover.side_folders import main_folder_of
from ckptd.discover.spelling import save_name
from ckptd.errors import TryAgain, UsageError
from ckptd.model.files import NameFacts, ReadOptions, path_in
from ckptd.model.own_files import state_folders_of
from ckptd.model.snapshot import RunSnapshot
from ckptd.names.kinds import is_folder_of_saves
from ckptd.names.parser import parse
from ckptd.rights import real_path

StrPath = str | os.PathLike[str]

# From a file inside a guard copy up to its run.
_LEVELS_UP = 5


class Target(Struct):
    """A resolved path, with the catalog of what lies at or around it."""

    path: Path
    catalog: Catalog
    key: str | None = None  # set if the path is one checkpoint, or lies inside one

    @property
    def runs(self) -> list[Run]:
        return [self.catalog.runs[path] for path in sorted(self.catalog.runs)]

    def rescan(self, run: Run) -> Run | None:
        """List a run again. Return None if it is no longer one."""
        self.catalog.scan([run.path])
        self.check_listable(run.path)
        return self.catalog.runs.get(run.path)

    def unlistable(self, *folders: Path) -> dict[Path, OSError]:
        """Return those of the folders, or of all below the path, that exist and could not be listed."""
        listings = self.catalog.listings
        errors = {folder: listings[folder].error for folder in folders or listings if folder in listings}
        absent = FileNotFoundError, NotADirectoryError
        return {folder: error for folder, error in errors.items() if error and not isinstance(error, absent)}

    def check_listable(self, *folders: Path) -> None:
        """Raise TryAgain if a folder could not be listed, since it must never pass for an empty one."""
        for folder, error in self.unlistable(*folders).items():
            raise TryAgain(
                f"{folder} cannot be listed: {error.strerror}; check its permissions and its mount"
            )

    def the_checkpoint(self) -> tuple[Run, str]:
        """Return the run and key of the checkpoint that the path names. Raises UsageError."""
        if not os.path.lexists(self.path):
            raise UsageError(f"{self.path} does not exist")
        if self.key is None:
            raise UsageError(f"{self.path} is not a save; `ckptd ls` lists those of a run")
        return self.runs[0], self.key


def resolved(path: StrPath) -> Path:
    if not os.fspath(path):
        raise UsageError("the path is empty")
    return real_path(os.path.expanduser(path))


def has_state(folder: Path) -> bool:
    return any(map(os.path.isdir, state_folders_of(folder).values()))


def locate(typed: StrPath, options: ReadOptions, deep: bool = True, in_a_hurry: bool = False) -> Target:
    """Find what a path stands for. Without `deep`, the folders below it are not searched for runs."""
    path = resolved(typed)
    if not os.path.lexists(path):
        _check_links_lead_somewhere(Path(os.path.abspath(os.path.expanduser(typed))))
    by_contents = None
    if os.path.lexists(path) and not has_state(path):
        for inner, folder in pairwise((path, *path.parents[:_LEVELS_UP])):
            if not (has_state(folder) or options.layouts or _may_name_a_checkpoint(inner)):
                continue
            for run in filter(None, (main_folder_of(folder), folder)):
                catalog = _scanned(run, options, deep=False, in_a_hurry=in_a_hurry)
                if run in catalog.runs and (key := _key_of(path, catalog.runs[run].snapshot())):
                    if has_state(run) or key not in (catalog.runs[run].listing.facts or NameFacts()).series:
                        return Target(path, catalog, key)
                    by_contents = Target(path, catalog, key)  # unless its folder is itself a save
    return by_contents or Target(path, _scanned(path, options, deep, in_a_hurry))


def locate_save(typed: StrPath, options: ReadOptions) -> Target:
    """Like `locate`, but a save that only lives on as a guard copy is found by the name that it had.

    In a hook, the hook's own checkpoint means the version that its event was about.
    """
    path = resolved(typed)
    wanted = os.environ.get("CKPTD_IDENTITY") if os.environ.get("CKPTD_CHECKPOINT") == str(path) else None
    if (os.path.lexists(path) and not wanted) or not (run := next(filter(has_state, path.parents[:2]), None)):
        return locate(typed, options)
    catalog = _scanned(run, options, deep=False, in_a_hurry=False)
    saves = catalog.runs[run].snapshot().candidates.values() if run in catalog.runs else ()
    named = [save for save in saves if any(path.is_relative_to(path_in(run, name)) for name in save.names)]
    for save in (save for save in named if wanted in (None, save.manifest.identity)):
        return Target(save.full_path if save.origin else path, catalog, save.key)
    if wanted and any(save.has_fixed_name for save in named):
        raise UsageError(f"{path} was overwritten while the hook ran, and that version has no guard copy")
    return locate(typed, options)


def _may_name_a_checkpoint(path: Path) -> bool:
    is_folder = os.path.isdir(path)
    return not is_folder or bool(save_name(path.name, True) or parse(path.name, True).numbers)


def _check_links_lead_somewhere(path: Path) -> None:
    """Raise TryAgain if a link on the way is broken, so that an absent mount cannot pass for a new run."""
    for folder in (path, *path.parents):
        if os.path.islink(folder) and not os.path.exists(folder):
            raise TryAgain(f"{folder} links to {os.path.realpath(folder)}, which is missing; check its mount")


def _scanned(folder: Path, options: ReadOptions, deep: bool, in_a_hurry: bool) -> Catalog:
    catalog = Catalog({folder: options}, inherit=True, deep=deep, in_a_hurry=in_a_hurry)
    catalog.scan()
    # Reading follows a link such as `checkpoints`. Any other may lead to the run that this one started from.
    links = [
        entry.path for listing in catalog.listings.values() for entry in listing.passed_over if entry.is_link
    ]
    for link in (link for link in links if deep and is_folder_of_saves(link.name)):
        with suppress(UsageError):  # a link that root may not follow stays among what is passed over
            target = resolved(link)
            if not (is_listed(catalog, target) or folder.is_relative_to(target)):
                catalog.add_root(target, options)
    return catalog


def _key_of(path: Path, snapshot: RunSnapshot) -> str | None:
    """Return the key of the checkpoint that `path` is, or lies in."""
    inside = f"{os.path.relpath(path, snapshot.path)}/"
    for checkpoint in snapshot.candidates.values():
        if any(inside.startswith(f"{entry}/") for entry in checkpoint.candidate.entries):
            return checkpoint.key
    return None
