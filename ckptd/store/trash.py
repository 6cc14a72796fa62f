"""Keeps deleted saves for a while, so that a wrong rule or a wrong guess can be taken back.

A save passes through a `moving-*` folder on its way in and out, and one rename of that folder commits
each move. After a crash, whatever lies in such a folder goes back to where it came from.
"""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from ckptd.history.changes import tensor_times
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.files import hashed_id
from ckptd.model.records import Annotation, Cutoff, Manifest, WriteOrder
from ckptd.model.snapshot import Trashed
from ckptd.model.structs import replace
from ckptd.store import documents
from ckptd.store.copying import keep_as_private
from ckptd.store.files import entry_from, flat_name, move_back, remove_tree
from ckptd.store.holds import Refused
from ckptd.store.locks import move_lock
from ckptd.store.state import StateFolder, entries_of
from ckptd.store.stored_save import StoredSave
from ckptd.store.usage import bytes_under

MOVING = "moving-"
_RECORD = ".record.json"  # no entry of a run is called so
_COPY_PREFIX = ".copy-"  # a whole folder from `guard/`


def move_to_trash(
    state: StateFolder, victim: Checkpoint, sequence: int, check: Callable[[Path, tuple[str, ...]], None]
) -> None:
    """Move a save in, if `check` accepts its entries once they are out of the run. Raises OSError.

    The caller must have `move_lock`.
    """
    name = f"{time.time_ns()}-{hashed_id(victim.key)}"
    folder = state.path / f"{MOVING}{name}"
    record = replace(StoredSave.of(victim), last_sequence=sequence)
    if victim.origin:
        sources = {_COPY_PREFIX + victim.origin.folder.name: victim.origin.folder}
    else:
        sources = {flat_name(entry): state.run / entry for entry in victim.candidate.entries}
    try:
        state.create()
        state.make_folder(state.trash)
        state.make_folder(folder)
        keep_as_private(folder, victim.candidate)
        documents.replace_file(folder / _RECORD, documents.encode(record), sync=False)
        for entry, source in sources.items():
            os.rename(source, folder / entry)
        check(folder, tuple(sources))
        os.rename(folder, state.trash / name)
    finally:
        finish_moves(state)


def undelete(state: StateFolder, item: Trashed, cutoff: Cutoff | None) -> str | None:
    """Bring a save back, and return its key if that is on record. Raises `Refused` or OSError.

    `cutoff` is a rejection or an acceptance that it has missed.
    """
    with move_lock(state):
        homes = _homes(state, item.folder)
        if not homes:
            raise Refused("it has just left the trash")
        if taken := [home for home in homes.values() if os.path.lexists(home)]:
            raise Refused(f"there is another {taken[0].name} now; move that away first")
        for home in homes.values():
            home.parent.mkdir(exist_ok=True)
        if record := _record_in(item.folder):
            restored = replace(record, manifest=_as_restored(record.manifest), note=_note_for(record, cutoff))
            restored.write_back(state, record.manifest.key)
        folder, moved = state.path / f"{MOVING}{item.folder.name}", []
        os.rename(item.folder, folder)
        try:
            for entry, home in homes.items():
                os.rename(folder / entry, home)
                moved.append(entry)
        except OSError:
            for entry in moved:
                os.rename(homes[entry], folder / entry)
            os.rename(folder, item.folder)
            raise
        remove_tree(folder)
    return record.manifest.key if record else None


def _note_for(record: StoredSave, cutoff: Cutoff | None) -> Annotation | None:
    manifest, note = record.manifest, record.note
    if cutoff:
        written_ns = max(tensor_times(manifest.members), default=0)
        note = note or Annotation(manifest.key, manifest.identity, written_ns, signature=manifest.signature)
        note = replace(note, rejected=cutoff.reason, judged_at=cutoff.time)
    return note


def _as_restored(manifest: Manifest) -> Manifest:
    """Return the manifest of a save that is to be verified again, and counts as restored."""
    place = WriteOrder(manifest.place.sequence, time.time())
    return replace(
        manifest,
        place=place,
        reading=None,
        baseline=manifest.baseline and replace(manifest.baseline, place=place),
        sighting=manifest.sighting and replace(manifest.sighting, place=place),
    )


def unfinished_moves(state: StateFolder) -> list[Path]:
    return [state.path / name for name in entries_of(state.path) if name.startswith(MOVING)]


def finish_moves(state: StateFolder) -> None:
    """Put back whatever is on its way in or out. The caller must have `move_lock`."""
    for folder in unfinished_moves(state):
        for entry, home in _homes(state, folder).items():
            move_back(folder / entry, home, state.run)
        remove_tree(folder)


def _homes(state: StateFolder, folder: Path) -> dict[str, Path]:
    """Return where each entry in the folder belongs."""
    homes = {}
    for name in entries_of(folder):
        if name.startswith(_COPY_PREFIX):
            homes[name] = state.guard / name.removeprefix(_COPY_PREFIX)
        elif name != _RECORD and not name.startswith(documents.TEMPORARY_PREFIX):
            homes[name] = state.run / entry_from(name)
    return homes


def list_trash(state: StateFolder, known: Mapping[Path, Trashed]) -> dict[Path, Trashed]:
    """Return what is in the trash, the first deleted first. One that is in `known` is not read again."""
    found = {}
    for folder in (state.trash / name for name in entries_of(state.trash)):
        with suppress(ValueError, PermissionError):  # not one of ckptd's, or of another user's private run
            found[folder] = known.get(folder) or _describe(state, folder)
    return found


def _describe(state: StateFolder, folder: Path) -> Trashed:
    deleted_at = int(folder.name.partition("-")[0]) / 1e9
    if record := _record_in(folder):
        step = record.epoch if record.step is None else record.step
        size = sum(member.size for member in record.manifest.members)
        facts = record.last_sequence, record.manifest.series, record.scores
        return Trashed(folder, record.names, step, size, deleted_at, *facts)
    names = tuple(map(state.relative, _homes(state, folder).values())) or (state.relative(folder),)
    return Trashed(folder, names, None, bytes_under([folder]), deleted_at, 0)


def _record_in(folder: Path) -> StoredSave | None:
    try:
        return documents.read(folder / _RECORD, StoredSave)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
