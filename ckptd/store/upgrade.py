"""Brings a state folder of version 0.1.0 or 0.2.0 up to date.

They stored a save's records under a key that they had guessed from its name, such as `/100/None/None`.
Now each record lies under the path of an entry. Commands that only read use `upgrade_in_memory`, and the
first one that writes calls `upgrade`.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ckptd.discover.spelling import save_name
from ckptd.model.files import DEFAULT_SERIES, hashed_id
from ckptd.model.own_files import STATE_FOLDER
from ckptd.model.records import MANIFEST_SCHEMA, Manifest
from ckptd.model.structs import replace
from ckptd.names.parser import words_in
from ckptd.names.words import FIXED_WORDS
from ckptd.store import documents
from ckptd.store.deletion import recover
from ckptd.store.files import remove_tree
from ckptd.store.guard import is_guard_key
from ckptd.store.locks import move_lock
from ckptd.store.state import ANNOTATION, HOLDS, StateFolder, StoredRecords, entries_of


class PendingUpgrade(Struct, frozen=True):
    """What has to change in one state folder."""

    entries: dict[str, list[str]]  # by their former key
    # Version 0.1.0 does not know a state folder that has moved, and may have made a `.ckptd` beside it.
    second_state: Path | None
    # Version 0.2.0 put a false save into the quarantine of a retired run, for 0.1.0 to see.
    false_save: Path


def pending_upgrade(state: StateFolder, stored: StoredRecords, names: Iterable[str]) -> PendingUpgrade | None:
    """Return None if the folder is up to date. `names` has the entries of all saves, wherever they lie."""
    usual, false_save = state.run / STATE_FOLDER, state.quarantine / "retired"
    has_second = usual != state.path and os.path.isdir(usual) and not os.path.islink(usual)
    outdated = [manifest for manifest in stored.manifests.values() if manifest.schema < MANIFEST_SCHEMA]
    has_only_marks = not stored.manifests and (stored.annotations or stored.holds)
    if not (outdated or has_only_marks or has_second or os.path.isdir(false_save)):
        return None
    entries = defaultdict[str, set[str]](set)
    for manifest in outdated:
        entries[manifest.key].update(_entries_of(manifest))
    for name in names:
        entries[_former_key(name)].add(name)
    moved = {key: sorted(found) for key, found in entries.items() if key not in found}
    return PendingUpgrade(moved, usual if has_second else None, false_save)


def _entries_of(manifest: Manifest) -> list[str]:
    files = [member.name for member in manifest.members]
    if is_guard_key(manifest.key) or any(file.startswith(f"{manifest.key}/") for file in files):
        return [manifest.key]
    own = [file.partition("/")[0] for file in files if not file.startswith("../")]
    return [name for name in own if name in files] or own or [manifest.key]


def _former_key(entry: str) -> str:
    """Return the key that a file had by its name alone. Its marks may have outlasted its manifest."""
    if not (name := save_name(entry, False)):
        return entry
    series, fixed = (
        "" if name.series == DEFAULT_SERIES else name.series,
        sorted(words_in(entry) & FIXED_WORDS),
    )
    return "/".join(map(str, [series, *fixed, name.step, name.epoch, name.number]))


def _upgraded(manifest: Manifest, pending: PendingUpgrade) -> Manifest:
    key = _entries_of(manifest)[0] if manifest.key in pending.entries else manifest.key
    return replace(manifest, key=key, schema=MANIFEST_SCHEMA)


def upgrade_in_memory(stored: StoredRecords, pending: PendingUpgrade) -> None:
    """Change the records in memory as `upgrade` changes their files."""
    for manifest in [manifest for manifest in stored.manifests.values() if manifest.schema < MANIFEST_SCHEMA]:
        upgraded = _upgraded(stored.manifests.pop(manifest.key), pending)
        stored.manifests.setdefault(upgraded.key, upgraded)
    for key, entries in pending.entries.items():
        for entry in entries:
            if note := stored.annotations.get(key):
                stored.annotations.setdefault(entry, replace(note, key=entry))
            if folders := stored.holds.get(hashed_id(key)):
                stored.holds[hashed_id(entry)] = stored.holds.get(hashed_id(entry), ()) + folders
            for damaged in (stored.damaged_annotations, stored.damaged_manifests):
                if hashed_id(key) in damaged:
                    damaged.add(hashed_id(entry))


def upgrade(state: StateFolder, pending: PendingUpgrade) -> None:
    """Change the files. The manifests go last, so that an upgrade that was cut short is still pending."""
    if pending.second_state:
        _take_over(StateFolder(state.run, pending.second_state), state)
    remove_tree(pending.false_save)
    stored = state.load()
    for key, entries in pending.entries.items():
        note, holds = state.file_of(key, ANNOTATION), state.file_of(key, HOLDS)
        for entry in entries:
            if key in stored.annotations and entry not in stored.annotations:
                state.write(replace(stored.annotations[key], key=entry))
            elif hashed_id(key) in stored.damaged_annotations:
                documents.replace_file(state.file_of(entry, ANNOTATION), b"")
            for name in entries_of(holds):
                state.make_folder(folder := state.file_of(entry, HOLDS))
                with suppress(FileNotFoundError):  # its holder has just released it
                    documents.replace_file(folder / name, (holds / name).read_bytes(), staging=state.saves)
        state.remove_file(note)
        remove_tree(holds)
    for manifest in stored.manifests.values():
        if (upgraded := _upgraded(manifest, pending)) != manifest:
            if upgraded.key == manifest.key or upgraded.key not in stored.manifests:
                state.write(upgraded)
            if upgraded.key != manifest.key:
                state.forget(manifest.key)


def links_in_reasons(reasons: Iterable[str]) -> tuple[str, ...]:
    """Return the links to a save, which an earlier index has only in its reasons for keeping that save."""
    return tuple(reason.removesuffix(" links to it") for reason in reasons if reason.endswith(" links to it"))


def _take_over(old: StateFolder, state: StateFolder) -> None:
    """Move a second state folder's marks and saves into `state`, and leave a link in its place."""
    recover(old, is_daemon=True)
    state.create()
    with move_lock(old, is_daemon=True):
        holds = [old.saves / name for name in entries_of(old.saves) if name.endswith(HOLDS)]
        notes = [old.saves / name for name in entries_of(old.saves) if name.endswith(ANNOTATION)]
        folders = (*holds, old.guard, old.quarantine, old.trash)
        for source in (*notes, *(folder / name for folder in folders for name in entries_of(folder))):
            target = state.path / source.relative_to(old.path)
            state.make_folder(target.parent)
            is_there = os.path.lexists(target)
            if not is_there or (source.is_file() and source.stat().st_mtime > target.stat().st_mtime):
                os.replace(source, target)
        # Nothing is removed, since a deletion that was cut short may have left a checkpoint in it.
        os.rename(old.path, state.path / f"older-{time.time_ns()}")
        os.symlink(state.relative(state.path), old.path)
