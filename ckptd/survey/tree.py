"""The runs under some folders, kept up to date by listing them again."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckptd.catalog.pointers import linked_entries
from ckptd.layouts.scan import list_folder
from ckptd.model.files import Listing, ReadOptions
from ckptd.store import documents
from ckptd.store.state import StateFolder
from ckptd.store.volumes import mount_of
from ckptd.survey.run import Run


class Tree:
    """`roots` are resolved paths. With `inherit`, a run's stored view fills in what a root's leaves unset."""

    def __init__(
        self,
        roots: Mapping[Path, ReadOptions],
        inherit: bool = False,
        elsewhere: Collection[Path] = (),
        deep: bool = True,
        progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.roots, self._inherit, self._deep, self._progress = dict(roots), inherit, deep, progress
        self._not_below = {*roots, *elsewhere}
        self.listings: dict[Path, Listing] = {}
        self.runs: dict[Path, Run] = {}
        self._linked: dict[Path, dict[str, str]] = {}
        self._settle_by_device: dict[int, float] = {}

    def root_of(self, path: Path) -> Path | None:
        return next((folder for folder in (path, *path.parents) if folder in self.roots), None)

    def scan(self, hints: Iterable[Path] | None = None) -> None:
        """Everything, or only the folders that hold `hints` and whatever is new below them."""
        waiting = list(self.roots if hints is None else self._folders_of(set(hints)))
        listed: dict[Path, tuple[float, ReadOptions]] = {}
        links_changed = False
        while waiting:
            folder = waiting.pop()
            if folder in listed:
                continue
            listed_at, old = time.time(), self.listings.get(folder)
            listing, view = self._list(folder)
            listed[folder] = listed_at, view
            self.listings[folder] = (
                old if old and old == listing and not (old.error or listing.error) else listing
            )
            links_changed |= listing.links != (old.links if old else ())
            for name in set(old.subfolders).difference(listing.subfolders) if old else ():
                links_changed |= self._drop(folder / name)
            below = (folder / name for name in listing.subfolders if self._deep)
            waiting += [
                p for p in below if p not in self._not_below and (hints is None or p not in self.listings)
            ]
            self._progress()
        before = self._linked
        if links_changed:
            self._linked = linked_entries(self.listings.values())
        for folder in listed.keys() & self.listings.keys():
            self._refresh(self.listings[folder], *listed[folder])
        for path, run in self.runs.items() if links_changed else ():
            if path not in listed and before.get(path) != self._linked.get(path):
                run.refresh(run.listing, run.listed_at, self._linked.get(path, {}))

    def _folders_of(self, hints: set[Path]) -> set[Path]:
        folders = {path for path, run in self.runs.items() if not hints.isdisjoint(run.scores.stamps)}
        for hint in hints:
            known = [
                folder for folder in (hint, *hint.parents) if folder in self.listings or folder in self.roots
            ]
            folders.update(known[:1])
            # A folder that was empty when it was listed may by now have turned into a save.
            folders.update(folder for folder in known[1:3] if known[0] not in self.runs)
        return folders

    def _list(self, folder: Path) -> tuple[Listing, ReadOptions]:
        view = self.roots[self.root_of(folder) or folder]
        listing = list_folder(folder, view.layouts, self.listings.get(folder))
        if self._inherit and listing.has_state and listing.state:
            with suppress(OSError, ValueError, documents.NewerSchema):
                stored = documents.read(StateFolder(folder, listing.state).options, ReadOptions)
                if stored.layouts and not view.layouts:
                    listing = list_folder(folder, stored.layouts)
                given = {
                    name: value
                    for name in ReadOptions.__slots__
                    if (value := getattr(view, name)) not in (None, ())
                }
                view = replace(stored, **given)
        return listing, view

    def _refresh(self, listing: Listing, listed_at: float, view: ReadOptions) -> None:
        folder = listing.path
        if not listing.is_run:
            self.runs.pop(folder, None)
            return
        if listing.device not in self._settle_by_device:
            self._settle_by_device[listing.device] = mount_of(folder).settle
        if folder not in self.runs or self.runs[folder].view != view:
            self.runs[folder] = Run(listing, view, self._settle_by_device[listing.device])
        self.runs[folder].refresh(listing, listed_at, self._linked.get(folder, {}))
        self._progress()

    def _drop(self, folder: Path) -> bool:
        """Whether any symlink went with it."""
        if folder in self.roots or not (listing := self.listings.pop(folder, None)):
            return False
        self.runs.pop(folder, None)
        below = [self._drop(folder / name) for name in listing.subfolders]
        return bool(listing.links) or any(below)
