"""Copies of good saves, kept where a trainer's rotation and overwriting do not reach."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ckptd.layouts.members import list_candidate
from ckptd.layouts.names import is_temporary, stem_of
from ckptd.model import Baseline, Candidate, Declared, Naming, SaveName
from ckptd.store import documents
from ckptd.store.deletion import disguise, remove_tree, sync_save
from ckptd.store.locks import one_mover
from ckptd.store.state import StateFolder, entries_of, save_id
from ckptd.verify.page_cache import WriteBehind

_RECORD = "record.json"
_FICLONE = 0x40049409


@dataclass(frozen=True)
class Record:
    key: str  # of the original
    name: SaveName
    names: dict[str, str]  # the original's entries, by those of the copy
    baseline: Baseline  # under the copy's own names
    declared: Declared | None = None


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
            if (candidate := _candidate(state, state.guard / name, record.name, record.declared)).members:
                yield Guarded(state.guard / name, record, candidate)


def make_copy(
    state: StateFolder, save: Candidate, baseline: Baseline, progress: Callable[[int], None]
) -> Guarded:
    """The copy counts only once it is checked and `commit` has run."""
    folder = guard_folder(state, save.key, baseline.identity)
    state.make_folder(state.guard)
    remove_tree(folder)
    state.make_folder(folder)
    names = {
        entry: f"save{n or ''}{entry.removeprefix(stem_of(entry))}" for n, entry in enumerate(save.entries)
    }
    if save.is_folder:
        names = {save.entries[0]: "save"}
    # A hard link shares any overwriting, which is how fixed names are saved.
    copies = _copy_entries(save, names, folder, save.name.naming is not Naming.FIXED, progress)
    digests = {state.relative(target): baseline.digests[name] for name, target in copies.items()}
    candidate = _candidate(state, folder, save.name, save.declared)
    originals = {state.relative(folder / name): entry for entry, name in names.items()}
    baseline = replace(baseline, members=candidate.members, digests=digests)
    return Guarded(folder, Record(save.key, save.name, originals, baseline, save.declared), candidate)


def copy_into_run(state: StateFolder, save: Candidate, names: dict[str, str]) -> None:
    """Give a trainer its own copy of a good save, under `names`, which must be free."""
    staging = state.path / "copying"
    with one_mover(state):
        remove_tree(staging)
        state.make_folder(staging)
        try:
            disguised = {entry: disguise(name) for entry, name in names.items()}
            for target in _copy_entries(save, disguised, staging, False, lambda _: None).values():
                documents.sync_path(target)
            for name in names.values():
                if not os.path.lexists(state.run / name):
                    os.rename(staging / disguise(name), state.run / name)
        finally:
            remove_tree(staging)


def _copy_entries(
    save: Candidate, names: dict[str, str], folder: Path, may_link: bool, progress: Callable[[int], None]
) -> dict[str, Path]:
    copies = {}
    for member in save.members:
        entry = next((entry for entry in names if f"{member.name}/".startswith(f"{entry}/")), None)
        if entry and not is_temporary(member.name):
            copies[member.name] = target = folder / f"{names[entry]}{member.name.removeprefix(entry)}"
            target.parent.mkdir(parents=True, exist_ok=True)
            _duplicate(save.run / member.name, target, may_link, progress)
    return copies


def commit(copy: Guarded) -> None:
    sync_save(copy.candidate)
    documents.replace_file(copy.folder / _RECORD, documents.encode(copy.record))


def _candidate(state: StateFolder, folder: Path, name: SaveName, declared: Declared | None) -> Candidate:
    entries = tuple(
        state.relative(folder / entry) for entry in entries_of(folder) if entry.startswith("save")
    )
    listed = list_candidate(state.run, f"guard/{folder.name}", replace(name, naming=Naming.FIXED), entries)
    return replace(listed, declared=declared)


def _duplicate(source: Path, target: Path, may_link: bool, progress: Callable[[int], None]) -> None:
    if may_link:
        with suppress(OSError):
            os.link(os.path.realpath(source), target)
            return
    with source.open("rb") as original, open(os.open(target, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as copy:
        try:
            fcntl.ioctl(copy.fileno(), _FICLONE, original.fileno())
        except OSError:  # this filesystem has no reflinks
            behind = WriteBehind(copy)
            while chunk := original.read(1 << 20):
                progress(behind.write(chunk))
            behind.sync()
    shutil.copystat(source, target)
