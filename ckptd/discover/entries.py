"""The names in one folder, sorted by what they are. Those that the user ignores are left out."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Literal

from msgspec import Struct, field

from ckptd.discover.members import list_candidate
from ckptd.layouts.sidecars import is_sidecar
from ckptd.model.files import Candidate, CheckpointName, NameFacts
from ckptd.model.own_files import STATE_FOLDER, UNPUBLISHED_STATE_FOLDER
from ckptd.names.parser import words_in
from ckptd.names.words import LATEST_WORDS

Kind = Literal["link", "folder", "file", "other"]


def kinds_in(folder: Path) -> dict[str, Kind]:
    """Return what each entry is. Pipes and devices are "other", since opening one could wait for ever."""
    with os.scandir(folder) as found:
        return {entry.name: _kind_of(entry) for entry in found if not is_sidecar(folder, entry.name)}


def _kind_of(entry: os.DirEntry[str]) -> Kind:
    if entry.is_symlink():
        return "link"
    return "folder" if entry.is_dir() else "file" if entry.is_file() else "other"


def is_ignored(path: PurePath, is_folder: bool, patterns: Sequence[str]) -> bool:
    """Whether the end of `path` matches a pattern. One that ends in a slash matches only folders."""
    return any(path.match(pattern) for pattern in patterns if is_folder or not pattern.endswith("/"))


def entries_taken_by(saves: Iterable[Candidate]) -> set[str]:
    return {entry for save in saves for entry in save.entries}


class Entries(Struct, frozen=True):
    """A folder's entries, and what one scan learns of them.

    The linked ones are only those that lead to something which no scan of the folder finds.
    """

    folder: Path
    ignore: Sequence[str]
    files: set[str] = set()
    folders: set[str] = set()
    hidden_folders: set[str] = set()
    linked_files: set[str] = set()
    linked_folders: set[str] = set()
    ignored_files: set[str] = set()
    broken_links: set[str] = set()
    side_entries: dict[str, Kind] = {}  # by their paths from the folder

    links: list[str] = []  # every symlink in the folder and in its saves
    listed: list[Candidate] = []  # all that was looked at, whether a save or not
    facts: NameFacts = field(default_factory=NameFacts)
    kept: dict[str, str] = {}  # by entry: why its save must stay
    held_back: set[str] = set()  # these hold weights, but are named as something else

    def is_folder(self, name: str) -> bool:
        return name in self.folders or name in self.linked_folders or self.side_entries.get(name) == "folder"

    def ignores(self, names: Iterable[str]) -> bool:
        return self.ignored_files.issuperset(names)

    @property
    def has_latest_link(self) -> bool:
        return any(words_in(os.path.basename(link)) & LATEST_WORDS for link in self.links)

    def candidate(self, name: CheckpointName, entries: Sequence[str]) -> Candidate:
        """List the files of these entries, the main one first."""
        is_link = any(entry in self.linked_files or entry in self.linked_folders for entry in entries)
        self.listed.append(list_candidate(self.folder, entries[0], name, tuple(entries), self.links, is_link))
        return self.listed[-1]

    def fingerprint(self) -> int:
        """Return a number that changes whenever a name comes or goes."""
        groups = self.files, self.folders, self.linked_files, self.linked_folders, self.ignored_files
        return hash((*map(frozenset, groups), frozenset(self.side_entries.items())))

    @staticmethod
    def of(folder: Path, kinds: Mapping[str, Kind], ignore: Sequence[str]) -> "Entries":
        entries = Entries(
            folder, ignore, links=[f"{folder}/{name}" for name in kinds if kinds[name] == "link"]
        )
        for name, kind in kinds.items():
            if kind == "file":
                names = entries.files
            elif kind == "folder" and name != UNPUBLISHED_STATE_FOLDER:
                names = entries.hidden_folders if name.startswith(".") else entries.folders
            elif kind == "link" and not is_scanned(target := Path(os.path.realpath(folder / name)), folder):
                names = entries.linked_folders if os.path.isdir(target) else entries.linked_files
                if not os.path.exists(target):
                    names = entries.broken_links
            else:
                continue
            is_file = names is entries.files or names is entries.linked_files
            if not (ignore and is_ignored(folder / name, not is_file, ignore)):
                names.add(name)
            elif kind == "file":
                entries.ignored_files.add(name)
        return entries


def is_scanned(target: Path, root: Path) -> bool:
    """Whether a link's target exists, and is ckptd's own or would be found by a scan of `root`."""
    if not target.is_relative_to(root) or not os.path.exists(target):
        return False
    parts = target.relative_to(root).parts
    return any(part.startswith(STATE_FOLDER) for part in parts) or not any(p.startswith(".") for p in parts)
