"""Moves downloaded files into a run so that, wherever the process is killed, a save is whole or absent.

They are staged in the state folder. The list of moves is written last and commits them: `finish_restore`
carries out what is left of it.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ckptd.model.files import path_in
from ckptd.store import documents
from ckptd.store.files import remove_tree
from ckptd.store.locks import Lock, LockBusy, move_lock, work_lock
from ckptd.store.state import StateFolder

_MOVES = "moves.json"
_LOCK = "restorer.lock"


class Move(Struct, frozen=True):
    """One staged file or folder, and its name in the run. Only a pointer `replaces` what is there."""

    staged: str
    name: str
    replaces: bool = False


class Moves(Struct, frozen=True):
    """The record that commits a restore."""

    time: float
    moves: tuple[Move, ...]


def restore_lock(state: StateFolder) -> Lock:
    """Lock the restoring of a run, so that one of many ranks downloads. Raises LockBusy or OSError."""
    return work_lock(state.path / _LOCK)


def begin_restore(state: StateFolder) -> None:
    """Make an empty staging folder. The caller has the `restore_lock`."""
    clean_up_staging(state)
    state.make_folder(state.restoring)


def clean_up_staging(state: StateFolder, is_daemon: bool = False) -> None:
    """Finish a restore that was committed, or remove the files of one that was not."""
    finish_restore(state, is_daemon)
    remove_tree(state.restoring)


def commit_restore(state: StateFolder, moves: list[Move]) -> None:
    """Move the staged entries into the run, in this order."""
    for folder, _, _ in os.walk(state.restoring):
        documents.sync_path(Path(folder))
    documents.replace_file(state.restoring / _MOVES, documents.encode(Moves(time.time(), tuple(moves))))
    finish_restore(state)


def finish_restore(state: StateFolder, is_daemon: bool = False) -> bool:
    """Carry out a committed restore, and return whether there was one. Raises OSError."""
    if not os.path.lexists(state.restoring / _MOVES):
        return False
    with move_lock(state, is_daemon):
        try:
            record = documents.read(state.restoring / _MOVES, Moves)
        except (FileNotFoundError, ValueError, documents.NewerSchema):
            return True
        folders = {state.run}
        for move in record.moves:
            staged, target = state.restoring / move.staged, path_in(state.run, move.name)
            if os.path.lexists(staged) and _is_free(target, move, record.time):
                target.parent.mkdir(parents=True, exist_ok=True)
                os.rename(staged, target)
                folders.add(target.parent)
        for folder in folders:
            documents.sync_path(folder)
        os.unlink(state.restoring / _MOVES)
        remove_tree(state.restoring)
    return True


def clean_up_restore(state: StateFolder) -> None:
    """Clean up after a restore whose process has died."""
    if os.path.lexists(state.restoring):
        with suppress(LockBusy), Lock(state.path / _LOCK):
            clean_up_staging(state, is_daemon=True)


def _is_free(target: Path, move: Move, committed: float) -> bool:
    """Whether the name may be taken. A trainer may have saved since the restore was committed."""
    try:
        modified = os.lstat(target).st_mtime
    except FileNotFoundError:
        return True
    return move.replaces and modified <= committed
