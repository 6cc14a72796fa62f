"""Deletes a checkpoint so that, after a crash at any point, it is whole or gone.

Its entries are renamed to `aside-*`, checked once more, and renamed to `trash-*`. The first of those
second renames commits the deletion: `recover` finishes one that got so far, and undoes any other.
A deletion that can be taken back goes through `trash.py` instead, with the same checks.
"""

import errno
import functools
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ckptd.discover.members import list_candidate, relist
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import Candidate, hashed_id, path_in
from ckptd.model.own_files import PAUSE_FILE
from ckptd.model.records import Manifest
from ckptd.model.structs import replace
from ckptd.rights import own_rights, rights_of
from ckptd.store import documents, journal
from ckptd.store.files import (
    IN_A_FOLDER,
    LONGEST_NAME,
    entry_from,
    flat_name,
    folder_fd,
    move_back,
    remove_tree,
)
from ckptd.store.holds import Overtaken, Refused, check_not_held, clear_marker, deletion_marker
from ckptd.store.journal import JournalEntry
from ckptd.store.locks import move_lock
from ckptd.store.state import DELETION_MARKER, MANIFEST, StateFolder, entries_of
from ckptd.store.trash import MOVING, finish_moves, move_to_trash, unfinished_moves
from ckptd.store.volumes import disk_usage, filesystem_of, mount_point_in, revalidate

# A name in the run, or in a side folder that lies in the run or beside it.
_ENTRY = re.compile(r"((\.\./)?[^./][^/]*/)?[^./][^/]*")
_ASIDE, _GONE = "aside", "trash"  # every release removes the latter, which has nothing to do with `trash/`
_FULL_BYTES, _FULL_INODES = 1 << 20, 16

# Takes a folder, and the names in it to which a checkpoint's entries have been moved. Raises `Refused`.
_Check = Callable[[Path, tuple[str, ...]], None]


def pause_files(folders: Iterable[Path]) -> dict[Path, Path]:
    """Return, for each folder in which deletion is paused, the file in or above it that says so."""

    @functools.cache
    def nearest(folder: str) -> str | None:
        if os.path.lexists(file := os.path.join(folder, PAUSE_FILE)):
            return file
        return None if folder == os.path.dirname(folder) else nearest(os.path.dirname(folder))

    return {folder: Path(file) for folder in folders if (file := nearest(str(folder)))}


def check_movable(candidate: Candidate) -> None:
    if candidate.is_link:
        raise Refused("it is a link to a save that lies elsewhere")
    if not all(map(_ENTRY.fullmatch, candidate.entries)):
        raise Refused("it is not an entry of the run")
    paths = [path_in(candidate.run, entry) for entry in candidate.entries]
    if any(os.path.realpath(folder) != str(folder) for folder in {candidate.run, *(p.parent for p in paths)}):
        raise Refused("its run has been replaced by a symlink")
    if mounted := mount_point_in(paths):
        raise Refused(f"{mounted} is a mount point")
    revalidate([candidate])
    if relist(candidate).members != candidate.members:
        raise Overtaken("it has changed")


def delete_checkpoint(
    state: StateFolder,
    victim: Checkpoint,
    anchors: Sequence[Checkpoint],
    reason: str,
    trash_sequence: int | None = None,
) -> bool:
    """Delete a checkpoint, wherever it lies, and write that in the journal. Raises `Refused` or OSError.

    `anchors` are its series' resume point and newest good checkpoint, and its successor, already synced.
    With the run's highest sequence as `trash_sequence`, it goes to the trash. Return whether it did.
    """

    def last_check() -> None:
        # Apart from the policy, so that a bug in a rule is not enough to lose the last good checkpoint.
        if not anchors or any(anchor.key == victim.key for anchor in anchors):
            raise Refused("no other good save would be left")
        if changed := [anchor for anchor in anchors if _has_changed(anchor.candidate)]:
            raise Overtaken(f"{changed[0].path}, which was to take its place, has changed")

    with move_lock(state, is_daemon=True):
        _check_not_paused(state, victim.names)
        last_check()
        holding = _holding_folders(state)[0]
        with deletion_marker(state, victim.key):
            check = _check_after_moving(state, victim, last_check)
            is_in_trash = trash_sequence is not None and _try_trash(state, victim, trash_sequence, check)
            if not is_in_trash and victim.origin:
                _give_up_own_folder(state, victim.origin.folder)
            elif not is_in_trash:
                _give_up_entries(state, holding, victim.candidate, check)
    entry = JournalEntry(time.time(), "deleted", victim.names, reason, victim.step, victim.size)
    if victim.location is Location.GUARD:  # the checkpoint itself may still be in the run
        entry = replace(entry, event="deleted-copy")
    else:
        entry = replace(entry, identity=victim.manifest.identity, signature=victim.manifest.signature)
        if victim.may_be_usable:
            entry = entry.of_a_good_save(victim.candidate.name.series, victim.metrics)
    is_journalled = journal.append(state, entry)
    with suppress(OSError):  # the deletion stands, and `remove_deleted` tries again
        _empty(state, holding)
    if not is_journalled:  # the disk may have been full until now
        journal.append(state, entry)
    return is_in_trash


def _has_changed(anchor: Candidate) -> bool:
    with own_rights(), rights_of(anchor.run):  # that of `retire` is an export, which only root may see
        revalidate([anchor])
        return relist(anchor).members != anchor.members


def discard_unless_held(state: StateFolder, folder: Path, key: str | None) -> None:
    """Remove a cached export or other folder that holds no checkpoint. The leases on `key` cover it."""
    with move_lock(state, is_daemon=True), deletion_marker(state, key or folder.name, despite_pin=True):
        _check_not_paused(state)
        trash = _give_up_own_folder(state, folder)
    with rights_of(state.run):
        remove_tree(trash)


def _check_not_paused(state: StateFolder, entries: Iterable[str] = ()) -> None:
    for paused in pause_files({state.run, *(path_in(state.run, entry).parent for entry in entries)}).values():
        raise Overtaken(f"deletion is paused by {paused}")


def _check_after_moving(state: StateFolder, victim: Checkpoint, last_check: Callable[[], None]) -> _Check:
    """Check that a checkpoint can be moved, and return the check for its entries once they have been."""
    candidate = victim.candidate
    if victim.origin:  # no trainer writes there
        return lambda *_: None
    check_movable(candidate)
    before = _own_files(state.run, candidate, candidate.entries)

    def check(folder: Path, entries: tuple[str, ...]) -> None:
        moved = _own_files(folder, candidate, entries)
        is_same = moved == before and set(moved) <= {member[1:] for member in candidate.members}
        if not is_same and filesystem_of(state.run).is_object_store:
            # It renames by copying, which gives each file a new time and inode.
            is_same = [size for size, _, _ in moved] == [size for size, _, _ in before]
        if not is_same:
            raise Overtaken("it has changed")
        for entry in candidate.entries:  # another process may take another one for the main entry
            check_not_held(state, entry)
        last_check()

    return check


def _try_trash(state: StateFolder, victim: Checkpoint, sequence: int, check: _Check) -> bool:
    """Move it to the trash. Return False if not even its record fits, so that its room is needed now."""
    if filesystem_of(state.run).is_object_store:  # there, renaming a folder is no single step
        return False
    try:
        move_to_trash(state, victim, sequence, check)
    except OSError as error:
        if not _is_out_of_room(state, error):
            raise
        return False
    return True


def _is_out_of_room(state: StateFolder, error: OSError) -> bool:
    """Whether the disk is full for more than a moment. Some quotas show only in the error."""
    usage = disk_usage(state.run)
    is_full = usage and (
        usage.free < _FULL_BYTES or (usage.total_inodes and usage.free_inodes < _FULL_INODES)
    )
    return error.errno == errno.EDQUOT or bool(is_full and error.errno == errno.ENOSPC)


def _give_up_entries(state: StateFolder, holding: Path, victim: Candidate, check: _Check) -> None:
    """Move a checkpoint out of its run, check everything once more, and commit."""
    aside = {entry: _name(state, _ASIDE, hashed_id(victim.key), entry) for entry in victim.entries}
    if any(_entry_of(state, name) != entry for entry, name in aside.items()):
        raise Refused("its name is too long to be moved while its manifest cannot be written")
    with folder_fd(state.run) as run, folder_fd(holding) as hold:
        try:
            for entry, name in aside.items():
                os.rename(entry, name, src_dir_fd=run, dst_dir_fd=hold)
            check(holding, tuple(aside.values()))
            first = aside[victim.entries[0]]
            os.rename(first, first.replace(_ASIDE, _GONE, 1), src_dir_fd=hold, dst_dir_fd=hold)
        finally:
            _resolve(state, holding)


def _give_up_own_folder(state: StateFolder, folder: Path) -> Path:
    """Take a folder out of the state folder's use with one rename, and return where it went."""
    if folder.parent not in (state.guard, state.quarantine, state.exports, state.trash):
        raise Refused(f"{folder} is not one of ckptd's own folders")
    trash = state.path / _name(state, _GONE, "own", f"{folder.parent.name}-{folder.name}")
    remove_tree(trash)
    with folder_fd(folder.parent) as parent:
        os.rename(folder.name, trash, src_dir_fd=parent)
    return trash


def _own_files(folder: Path, candidate: Candidate, entries: tuple[str, ...]) -> list[tuple[int, int, int]]:
    """Return the stamps of its files. Symlinks are left out, since a relative one breaks when it moves."""
    links: list[str] = []
    members = list_candidate(folder, candidate.key, candidate.name, entries, links).members
    return sorted(member[1:] for member in members if f"{folder}/{member.name}" not in links)


def has_leftovers(state: StateFolder) -> bool:
    """Whether a deletion or a write was cut short, or is under way. It lists each folder once."""
    starts = _prefix(state, _ASIDE), _prefix(state, _GONE), documents.TEMPORARY_PREFIX, MOVING
    # One search of all names is much quicker than a test of each, and no name holds a slash.
    names = "/".join(["", *entries_of(state.home), *entries_of(state.path), *entries_of(state.saves), ""])
    return any(f"/{start}" in names for start in starts) or f"{DELETION_MARKER}/" in names


def recover(state: StateFolder, is_daemon: bool = False) -> None:
    """Clean up after a mover that died."""
    is_marked = any(name.endswith(DELETION_MARKER) for name in entries_of(state.saves))
    is_aside = any(_leftovers(state, holding, _ASIDE) for holding in _holding_folders(state))
    if not (is_marked or is_aside or unfinished_moves(state)):
        return
    with move_lock(state, is_daemon):
        finish_moves(state)
        for holding in _holding_folders(state):
            _resolve(state, holding)
        for name in entries_of(state.saves):
            if name.endswith(DELETION_MARKER):
                clear_marker(state.saves / name)


def remove_deleted(state: StateFolder) -> None:
    """Remove what has been deleted. Raises OSError if something stays, as an open file on NFS does."""
    for holding in _holding_folders(state):
        _empty(state, holding)


def _empty(state: StateFolder, holding: Path) -> None:
    if _leftovers(state, holding, _ASIDE):
        return  # these are the only record that their deletion was committed
    for path in _leftovers(state, holding, _GONE):
        with rights_of(state.run):
            remove_tree(path)


def _holding_folders(state: StateFolder) -> list[Path]:
    """Return where entries wait while they are deleted. A full disk may have no state folder yet."""
    is_folder = os.path.isdir(state.path) and not os.path.islink(state.path)
    return [state.path, state.home] if is_folder else [state.home]


def _prefix(state: StateFolder, stage: str) -> str:
    return f".ckptd.{stage}.{hashed_id(state.path.name)[:6]}."


def _name(state: StateFolder, stage: str, identifier: str, entry: str) -> str:
    """Return what an entry is called while it is deleted. A name that is too long gives way to its hash."""
    name = f"{_prefix(state, stage)}{identifier}.{flat_name(entry)}"
    return (
        name
        if len(os.fsencode(name)) <= LONGEST_NAME
        else f"{_prefix(state, stage)}{identifier}..{hashed_id(entry)}"
    )


def _entry_of(state: StateFolder, name: str) -> str | None:
    """Undo `_name`. A hash is looked up in the checkpoint's manifest, which may be lost."""
    identifier, encoded = name.split(".", 5)[4:]
    if encoded.startswith(IN_A_FOLDER) or not encoded.startswith("."):
        return entry_from(encoded)
    for suffix in (MANIFEST, DELETION_MARKER):  # on a full disk, the manifest serves as the marker
        with suppress(OSError, ValueError, documents.NewerSchema):
            manifest = documents.read(state.saves / f"{identifier}{suffix}", Manifest)
            entries = (manifest.key, *(member.name.partition("/")[0] for member in manifest.members))
            return {f".{hashed_id(entry)}": entry for entry in entries}.get(encoded)
    return None


def _leftovers(state: StateFolder, holding: Path, stage: str) -> list[Path]:
    prefix = _prefix(state, stage)
    return [holding / name for name in entries_of(holding) if name.startswith(prefix)]


def _resolve(state: StateFolder, holding: Path) -> None:
    """Finish each deletion that was committed, and undo the others."""
    committed = {path.name.split(".")[4] for path in _leftovers(state, holding, _GONE)}
    for path in _leftovers(state, holding, _ASIDE):
        entry = _entry_of(state, path.name)
        if path.name.split(".")[4] in committed:
            os.rename(path, holding / path.name.replace(_ASIDE, _GONE, 1))
        else:
            move_back(path, state.run / entry if entry else None, state.run)
