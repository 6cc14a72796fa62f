"""Copies of good saves, kept where a trainer's rotation and overwriting do not reach."""

import fcntl
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ckptd.layouts.members import list_candidate
from ckptd.layouts.names import is_temporary, stem_of
from ckptd.model import Baseline, Candidate, Naming, SaveName
from ckptd.store import documents
from ckptd.store.deletion import remove_tree, sync_save
from ckptd.store.state import StateFolder, entries_of, save_id

_RECORD = "record.json"
_FICLONE = 0x40049409


@dataclass(frozen=True)
class Record:
    key: str  # of the original
    name: SaveName
    baseline: Baseline  # under the copy's own names


@dataclass(frozen=True)
class Guarded:
    folder: Path
    record: Record
    candidate: Candidate


def guard_folder(state: StateFolder, key: str, identity: str) -> Path:
    return state.guard / save_id(f"{key}/{identity}")


def list_guarded(state: StateFolder) -> Iterator[Guarded]:
    for name in entries_of(state.guard):
        with suppress(OSError, ValueError):
            record = documents.read(state.guard / name / _RECORD, Record)
            if (candidate := _candidate(state, state.guard / name, record.name)).members:
                yield Guarded(state.guard / name, record, candidate)


def make_copy(state: StateFolder, save: Candidate, baseline: Baseline) -> Guarded:
    """The copy counts only once it is checked and `commit` has run."""
    folder = guard_folder(state, save.key, baseline.identity)
    state.make_folder(state.guard)
    remove_tree(folder)
    state.make_folder(folder)
    names = {entry: f"save{n or ''}{entry.removeprefix(stem_of(entry))}" for n, entry in enumerate(save.entries)}
    if save.is_folder:
        names = {save.entries[0]: "save"}
    digests = {}
    for member in save.members:
        entry, slash, rest = member.name.partition("/")
        if not is_temporary(member.name):
            target = folder / f"{names[entry]}{slash}{rest}"
            target.parent.mkdir(parents=True, exist_ok=True)
            # A hard link shares any overwriting, which is how fixed names are saved.
            _duplicate(save.run / member.name, target, may_link=save.name.naming is not Naming.FIXED)
            digests[state.relative(target)] = baseline.digests[member.name]
    candidate = _candidate(state, folder, save.name)
    record = Record(save.key, save.name, replace(baseline, members=candidate.members, digests=digests))
    return Guarded(folder, record, candidate)


def commit(copy: Guarded) -> None:
    sync_save(copy.candidate)
    documents.replace_file(copy.folder / _RECORD, documents.encode(copy.record))


def _candidate(state: StateFolder, folder: Path, name: SaveName) -> Candidate:
    entries = tuple(state.relative(folder / entry) for entry in entries_of(folder) if entry.startswith("save"))
    return list_candidate(state.run, f"guard/{folder.name}", replace(name, naming=Naming.FIXED), entries)


def _duplicate(source: Path, target: Path, may_link: bool) -> None:
    if may_link:
        with suppress(OSError):
            os.link(os.path.realpath(source), target)
            return
    try:
        if sys.platform != "linux":
            raise OSError
        with source.open("rb") as original, open(os.open(target, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as copy:
            fcntl.ioctl(copy.fileno(), _FICLONE, original.fileno())
    except OSError:
        shutil.copyfile(source, target)
    shutil.copystat(source, target)
