"""The runs under some folders, kept up to date by listing them again."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import asdict

from ckptd.catalog.pointers import linked_entries, linked_in_run
from ckptd.catalog.remembered_links import RememberedLink, may_be_missed, read_remembered_links
from ckptd.catalog.rule_files import RuleFiles, with_scores_confined
from ckptd.catalog.run import Run
from ckptd.discover.pointer_files import read_pointer
from ckptd.discover.scan import list_folder, list_links
from ckptd.discover.side_folders import main_folder_of
from ckptd.layouts.layout import launch_by_name
from ckptd.model.files import Listing, NameFacts, ReadOptions
from ckptd.model.folder_rules import NO_RULES, FolderRules, RuleFault
from ckptd.model.structs import replace
from ckptd.names.kinds import is_folder_of_saves
from ckptd.rights import rights_of
from ckptd.scores.trackers.paths import setting_among_others
from ckptd.store import documents
from ckptd.store.state import StateFolder
from ckptd.store.volumes import mount_of


class Catalog:
    """The listings of some folder trees, and a `Run` for each run in them.

    `roots` are resolved paths. With `inherit`, a run's stored options fill in what its root's leave unset.
    Folders in `elsewhere` are left to another catalog. Without `deep`, only the roots are listed.
    With `all_links`, symlinks are also looked for in hidden and temporary folders, and in the rest of a
    watched path that a root lies in, as deleting requires. Those that a run's index remembers count too.
    `in_a_hurry` leaves trackers and long event files unread. It is for callers that neither rank nor delete.
    With `lazy`, a run's records are not read along with its listing, but when they are first needed.
    """

    def __init__(
        self,
        roots: Mapping[Path, ReadOptions],
        inherit: bool = False,
        elsewhere: Collection[Path] = (),
        deep: bool = True,
        progress: Callable[[], None] = lambda: None,
        all_links: bool = False,
        in_a_hurry: bool = False,
        lazy: bool = False,
    ) -> None:
        self._all_links, self._in_a_hurry, self._lazy = all_links, in_a_hurry, lazy
        self.roots, self._inherit, self._deep, self._progress = dict(roots), inherit, deep, progress
        self._not_below = {*roots, *elsewhere}
        self.listings: dict[Path, Listing] = {}
        self.runs: dict[Path, Run] = {}
        self._linked: dict[Path, dict[str, str]] = {}
        self._settle_by_device: dict[int, float] = {}
        self._root_of_listed: dict[Path, Path] = {}
        self._modified: dict[Path, int | None] = {}
        self._state_modified: dict[Path, object] = {}
        self._rules: dict[Path, FolderRules] = {}  # of the folders that have any
        above = {
            Path(options.rules_from): replace(options, rules_from=None)
            for options in self.roots.values()
            if all_links and options.rules_from and not self.root_of(Path(options.rules_from))
        }
        # The rest of the watched paths that the roots lie in. Only its links are used.
        self._around = (
            Catalog(above, elsewhere=roots, progress=progress, all_links=True, lazy=True) if above else None
        )
        self._remembered: dict[Path, list[RememberedLink]] = {}  # by run

    def add_root(self, root: Path, options: ReadOptions) -> None:
        """List another tree as well."""
        self.roots[root] = options
        self._not_below.add(root)
        self.scan([root])

    def root_of(self, path: Path) -> Path | None:
        return next((folder for folder in (path, *path.parents) if folder in self.roots), None)

    def scan(self, hints: Iterable[Path] | None = None, skipped: Collection[Path] = ()) -> Collection[Path]:
        """List everything but `skipped` again, or the folders with `hints` and what is new below them.

        Return the folders that were listed.
        """
        hints = None if hints is None else set(hints)
        waiting = list(self.roots if hints is None else self._folders_of(hints))
        listed: dict[Path, tuple[float, ReadOptions, FolderRules]] = {}
        links_changed, files = self._scan_around(hints), RuleFiles()
        while waiting:
            folder = waiting.pop()
            if folder in listed:
                continue
            rules = files.of(folder, self._top_of(folder))
            has_new_rules = rules != self._rules.get(folder, NO_RULES)
            if folder in skipped and not has_new_rules and (kept := self.listings.get(folder)):
                below = (folder / name for name in self._folders_in(kept))
                waiting += [path for path in below if path not in self._not_below]
                continue
            listed_at, old = time.time(), self.listings.get(folder)
            if old:
                folder = old.path  # comparing every candidate's run is much quicker if it is the same object
            with rights_of(folder):
                listing, options, in_force = self._list(folder, rules, files)
            listed[folder] = listed_at, options, in_force
            if has_new_rules:
                self._rules[folder] = rules
            self.listings[folder] = (
                old if old and old == listing and not (old.error or listing.error) else listing
            )
            links_changed |= listing.links != (old.links if old else ())
            for name in set(self._folders_in(old) if old else ()).difference(self._folders_in(listing)):
                links_changed |= self._drop(folder / name)
            below = (folder / name for name in self._folders_in(listing) if self._deep)
            lists_all = hints is None or has_new_rules
            waiting += [
                p for p in below if p not in self._not_below and (lists_all or p not in self.listings)
            ]
            self._progress()
        before = self._linked
        if links_changed:
            around = self._around.listings.values() if self._around else ()
            self._linked = linked_entries([*self.listings.values(), *around])
        shared = self._shared_score_settings()
        for folder in listed.keys() & self.listings.keys():
            listed_at, options, rules = listed[folder]
            if options.scores and options.scores in shared:
                options = replace(options, scores=setting_among_others(folder, options.scores))
            self._refresh(self.listings[folder], listed_at, options, rules)
        if not links_changed:
            return listed
        for path, run in self.runs.items():
            linked = linked_in_run(run.listing, self._linked)
            if path not in listed and linked != linked_in_run(run.listing, before):
                run.refresh(run.listing, run.listed_at, self._links_into(run.listing))
        return listed

    def _links_into(self, listing: Listing) -> dict[str, str]:
        """Return the entries of a run that links lead to, each with one of its links."""
        found = linked_in_run(listing, self._linked)
        if not (remembered := self._remembered.get(listing.path)):
            return found
        missed = (link for link in remembered if may_be_missed(link, listing.path, self._is_searched))
        links = tuple((str(link.path), str(link.save)) for link in missed)
        return linked_in_run(listing, linked_entries([Listing(listing.path, links=links)])) | found

    def _is_searched(self, path: Path) -> bool:
        return bool(self.root_of(path) or (self._around and self._around.root_of(path)))

    @property
    def rule_faults(self) -> list[RuleFault]:
        every = (*self._rules.values(), *(run.rules for run in self.runs.values()))
        return list(dict.fromkeys(fault for rules in every for fault in rules.faults))

    def has_changed(self, run: Path) -> bool:
        """Whether a name has come or gone in a run or its state folder since it was listed."""
        state = self.runs[run].state
        return _modified(run) != self._modified.get(run) or self._state_modified.get(run) != _state_stamp(
            state
        )

    def changed_folders(self) -> set[Path]:
        """Return the folders whose entries or pointer files have changed since they were listed."""
        return {
            folder
            for folder, listing in self.listings.items()
            if _modified(folder) != self._modified.get(folder)
            or any(read_pointer(folder / name) != text for name, text in listing.pointer_texts.items())
        } | (self._around.changed_folders() if self._around else set())

    def _scan_around(self, hints: set[Path] | None) -> bool:
        """List the rest of the watched paths above the roots. Return True if a link there has changed."""
        if not (around := self._around) or (hints is not None and hints.isdisjoint(around.listings)):
            return False
        before = around._links()
        around.scan(None if hints is None else hints & around.listings.keys())
        return around._links() != before

    def _links(self) -> list[tuple[str, str]]:
        return [link for listing in self.listings.values() for link in listing.links]

    def _shared_score_settings(self) -> set[str]:
        """Return the `scores` settings that each apply to several runs."""
        if not (self._rules or any(options.scores for options in self.roots.values())):
            return set()
        groups: dict[str, set[str]] = defaultdict(set)
        for folder, listing in self.listings.items():
            given = self.roots[self._root_of_listed[folder]].scores
            setting = self._rules.get(folder, NO_RULES).value("scores", given)
            if setting and len(groups[setting]) < 2 and any(not c.name.is_final for c in listing.candidates):
                groups[setting].add(launch_by_name(folder).group)
        return {setting for setting, found in groups.items() if len(found) > 1}

    def _folders_in(self, listing: Listing) -> tuple[str, ...]:
        return listing.subfolders + listing.link_folders if self._all_links else listing.subfolders

    def _folders_of(self, hints: set[Path]) -> set[Path]:
        folders = {path for path, run in self.runs.items() if not hints.isdisjoint(run.scores.tables.stamps)}
        for hint in hints:
            known = [
                folder for folder in (hint, *hint.parents) if folder in self.listings or folder in self.roots
            ]
            folders.update(known[:1])
            # A folder that was empty when it was listed may by now have turned into a save.
            folders.update(folder for folder in known[1:3] if known[0] not in self.runs)
        return folders | self._sharing_saves_with(folders)

    def _sharing_saves_with(self, folders: set[Path]) -> set[Path]:
        """Return the listed folders that are side folders of these, or have one of these as theirs."""
        sides = (side for path in folders & self.listings.keys() for side in self.listings[path].side_folders)
        return {*sides, *filter(None, map(main_folder_of, folders))} & self.listings.keys()

    def _top_of(self, folder: Path) -> Path:
        """Return the highest folder whose `.ckptd.yaml` counts for this one."""
        if folder not in self._root_of_listed:
            self._root_of_listed[folder] = self.root_of(folder) or folder
        root = self._root_of_listed[folder]
        return Path(above) if (above := self.roots[root].rules_from) else root

    def _list(
        self, folder: Path, rules: FolderRules, files: RuleFiles
    ) -> tuple[Listing, ReadOptions, FolderRules]:
        """Return the listing, with the options and the rules that hold for it in the end."""
        given, top = self.roots[self._root_of_listed[folder]], self._top_of(folder)
        self._modified[folder] = _modified(folder)
        parent = self.listings.get(folder.parent) if self._all_links else None
        if parent and folder.name in parent.link_folders and folder not in self.roots:
            return list_links(folder), given, rules
        is_root, first, options = folder in self.roots, rules.read_options(given) if rules else given, given
        listing = list_folder(folder, first, _recall, self.listings.get(folder), is_root)
        if self._inherit and listing.has_state and listing.state:
            options = _with_stored(given, StateFolder(folder, listing.state))
            if options.rules_from and top.is_relative_to(options.rules_from):
                top = Path(options.rules_from)
                rules = files.of(folder, top)
        if self._inherit and given.metrics and not given.has_configured_metrics:
            rules = rules.without("keep.metric")
        if rules and listing.is_run:
            rules = with_scores_confined(rules, folder)
        if rules or options.rules_from or options.has_configured_metrics:
            options = rules.read_options(options)
            options = replace(options, rules_from=str(top) if rules else None, has_configured_metrics=False)
        if (options.layouts, options.ignore) != (first.layouts, first.ignore):
            listing = list_folder(folder, options, _recall, is_root=is_root)
        if is_root and listing.side_folders:
            outside = (
                candidate
                for candidate in listing.candidates
                if any(e.startswith("../") for e in candidate.entries)
            )
            reason = f"a part of it lies outside the watched path; watch {folder.parent} to have it pruned"
            listing = replace(
                listing, kept=(*listing.kept, *((candidate.key, reason) for candidate in outside))
            )
        if listing.candidates and not is_root and self._lies_in_a_run(folder):
            listing = replace(listing, lies_in_a_run=True)
        return listing, options, rules

    def _lies_in_a_run(self, folder: Path) -> bool:
        above = self.listings.get(folder.parent)
        if not (above and above.is_run and above.state) or is_folder_of_saves(folder.name):
            return False
        has_saves = any(not candidate.name.is_final for candidate in above.candidates)
        return has_saves or os.path.exists(StateFolder(above.path, above.state).retirement)

    def _refresh(self, listing: Listing, listed_at: float, options: ReadOptions, rules: FolderRules) -> None:
        folder = listing.path
        if not listing.is_run:
            self.runs.pop(folder, None)
            return
        if listing.device not in self._settle_by_device:
            self._settle_by_device[listing.device] = mount_of(folder).settle
        if not (run := self.runs.get(folder)) or (run.options, run.rules) != (options, rules):
            settle = self._settle_by_device[listing.device]
            self.runs[folder] = Run(listing, options, settle, self._in_a_hurry, rules)
            if run:
                self.runs[folder].take_records_of(run)
        stamp = _state_stamp(state := self.runs[folder].state)
        if self._all_links and listing.has_state and stamp != self._state_modified.get(folder):
            self._remembered[folder] = read_remembered_links(state)
        self._state_modified[folder] = stamp
        self.runs[folder].refresh(listing, listed_at, self._links_into(listing))
        if not self._lazy:
            self.runs[folder].load()
        self._progress()

    def _drop(self, folder: Path) -> bool:
        """Forget a folder that is gone. Return True if any symlink went with it."""
        if folder in self.roots or not (listing := self.listings.pop(folder, None)):
            return False
        self.runs.pop(folder, None)
        self._state_modified.pop(folder, None)
        self._rules.pop(folder, None)
        self._remembered.pop(folder, None)
        del self._modified[folder], self._root_of_listed[folder]
        below = [self._drop(folder / name) for name in self._folders_in(listing)]
        return bool(listing.links) or any(below)


def _with_stored(given: ReadOptions, state: StateFolder) -> ReadOptions:
    """Fill in what is not given from how the run's owner last read it."""
    with suppress(OSError, ValueError, documents.NewerSchema):
        values = asdict(given)
        stored = documents.read(state.options, ReadOptions)
        return replace(stored, **{name: value for name, value in values.items() if value not in (None, ())})
    return given


def _recall(run: Path, state: Path) -> NameFacts:
    return StateFolder(run, state).name_facts()


def _state_stamp(state: StateFolder) -> object:
    return _modified(state.path), _modified(state.saves)


def _modified(folder: Path) -> int | None:
    try:
        return os.stat(folder).st_ctime_ns
    except OSError:
        return None
