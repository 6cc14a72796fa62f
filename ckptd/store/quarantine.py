"""Moves bad saves out of a trainer's sight, and back. Nothing here deletes one without being asked."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from ckptd.discover.members import list_candidate
from ckptd.model.checkpoint import Checkpoint, Location, Origin
from ckptd.model.files import CheckpointName, hashed_id
from ckptd.model.position import UNKNOWN, Position
from ckptd.model.reasons import MAY_BE_A_SHARE
from ckptd.model.records import CheckpointInfo
from ckptd.model.structs import PartlyCompared, replace
from ckptd.store import documents
from ckptd.store.deletion import check_movable
from ckptd.store.files import entry_from, flat_name, folder_fd, remove_tree
from ckptd.store.holds import Refused, deletion_marker, is_pinned
from ckptd.store.locks import move_lock
from ckptd.store.state import StateFolder, entries_of
from ckptd.store.stored_save import StoredSave

_RECORD, _ENTRY_PREFIX = "record.json", "_"


class Quarantined(PartlyCompared, frozen=True):
    """A checkpoint in quarantine, with its record."""

    record: StoredSave
    checkpoint: Checkpoint

    NOT_COMPARED = ("checkpoint",)

    @property
    def folder(self) -> Path:
        assert self.checkpoint.origin
        return self.checkpoint.origin.folder


def quarantine(
    state: StateFolder,
    checkpoint: Checkpoint,
    pointers: dict[str, tuple[str, str]],
    keeps_its_name: bool = False,
) -> Path:
    """Move a checkpoint out of the run, and return its new folder.

    `pointers` gives the old and new content of each pointer that must stop naming it. With
    `keeps_its_name`, the whole of the same save takes its place and its pin.
    """
    if checkpoint.is_a_share and not (checkpoint.rejected or checkpoint.share):
        raise Refused("it is one node's share of a save, and may be the only copy")
    candidate = checkpoint.candidate
    record = replace(StoredSave.of(checkpoint), pointers={name: old for name, (old, _) in pointers.items()})
    folder = state.quarantine / f"{hashed_id(candidate.key)}-{time.time_ns()}"
    with move_lock(state):
        check_movable(candidate)
        if not keeps_its_name and any(is_pinned(state, entry) for entry in candidate.entries):
            raise Refused("it is pinned; copy it elsewhere and `ckptd unpin` it")
        # Loading a bad save goes wrong anyway, and a dead trainer's lease must not block its restart.
        with deletion_marker(state, candidate.key, despite_leases=True, despite_pin=keeps_its_name):
            state.make_folder(state.quarantine)
            state.make_folder(folder)
            documents.replace_file(folder / _RECORD, documents.encode(record))
            # First, since several trainers answer a pointer to nothing by starting from scratch.
            for name, (_, new) in pointers.items():
                _point(state, name, new)
            with folder_fd(state.run) as run, folder_fd(folder) as target:
                # The file that a trainer would pick goes first, so a crash leaves nothing that looks usable.
                for entry in sorted(candidate.entries, key=lambda entry: entry != checkpoint.path):
                    os.rename(entry, _ENTRY_PREFIX + flat_name(entry), src_dir_fd=run, dst_dir_fd=target)
        state.forget(candidate.key)
    return folder


def list_quarantined(state: StateFolder, damaged: list[Path]) -> Iterator[Quarantined]:
    """Yield what is in quarantine. The records that cannot be used are added to `damaged`."""
    for name in entries_of(state.quarantine):
        folder = state.quarantine / name
        entries = tuple(entry for entry in entries_of(folder) if entry.startswith(_ENTRY_PREFIX))
        try:
            record = documents.read(folder / _RECORD, StoredSave)
        except FileNotFoundError:  # it is being made or deleted
            continue
        except ValueError:
            damaged += [folder / _RECORD] if entries else []
            continue
        if entries:
            names = {state.relative(folder / entry): entry_from(entry[1:]) for entry in entries}
            key = next((name for name in names.values() if name == record.path), min(names.values()))
            yield Quarantined(record, _checkpoint(state, record, Origin(folder, key), names))


def _checkpoint(state: StateFolder, record: StoredSave, origin: Origin, names: dict[str, str]) -> Checkpoint:
    manifest = record.manifest
    name = CheckpointName(manifest.series, record.naming)
    return Checkpoint(
        candidate=replace(
            list_candidate(state.run, f"quarantine/{origin.folder.name}", name, tuple(names)),
            original_names=tuple(names.values()),
        ),
        manifest=manifest,
        description=CheckpointInfo("quarantined", state.relative(origin.folder)),
        state=record.state,
        location=Location.QUARANTINE,
        origin=origin,
        step=record.step,
        findings=record.findings,
        written=manifest.quiet_since,
        sequence=manifest.place.sequence,
        position=Position(record.position or UNKNOWN),
        ever_whole=record.ever_whole,
        annotation=record.note,
        protections=(MAY_BE_A_SHARE,) if record.may_be_a_share else (),
    )


def release(state: StateFolder, item: Quarantined) -> None:
    """Move a checkpoint back into its run. Pointers go back too, unless the trainer has saved since."""
    key = item.checkpoint.names[0]
    with move_lock(state):
        if taken := [name for name in item.checkpoint.names if os.path.lexists(state.run / name)]:
            raise Refused(f"a later save is called {taken[0]}; move that one away first")
        item.record.write_back(state, key)
        with folder_fd(item.folder) as source, folder_fd(state.run) as run:
            for name in item.checkpoint.names:
                os.rename(_ENTRY_PREFIX + flat_name(name), name, src_dir_fd=source, dst_dir_fd=run)
        saves = [manifest for manifest in state.load().manifests.values() if manifest.missing_since is None]
        if all(manifest.quiet_since <= item.record.time or manifest.key == key for manifest in saves):
            for name, old in item.record.pointers.items():
                _point(state, name, old)
        remove_tree(item.folder)  # only the record is left


def _point(state: StateFolder, name: str, content: str) -> None:
    pointer = state.run / name
    if pointer.parent != state.run:
        return
    if pointer.is_symlink():
        link = state.path / f"{documents.TEMPORARY_PREFIX}{time.time_ns()}"
        os.symlink(content, link)
        os.replace(link, pointer)
    elif pointer.is_file():
        documents.replace_file(pointer, os.fsencode(content), staging=state.path)
