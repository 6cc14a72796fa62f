"""Moves a state folder to a name that a trainer's upload to the Hugging Face Hub leaves out."""

import os
import time
from contextlib import suppress
from pathlib import Path

from ckptd.layouts.names import STATE_FOLDER
from ckptd.store.deletion import recover, remove_deleted
from ckptd.store.locks import move_lock
from ckptd.store.state import ANNOTATION, HOLDS, StateFolder, entries_of


def move_out_of_upload(run: Path, to: Path) -> StateFolder:
    """Return the state folder under its new name. Raises OSError."""
    old, moved = StateFolder(run, run / STATE_FOLDER), StateFolder(run, to)
    moved.make_parents()
    if os.path.isdir(old.path) and not os.path.islink(old.path):
        recover(old, is_daemon=True)
        with suppress(OSError):
            remove_deleted(old)
        with move_lock(old, is_daemon=True):
            if os.path.lexists(moved.path):
                _take_over(old, moved)
            else:
                os.rename(old.path, moved.path)
            # Scripts and older releases know the old path. The upload follows no link to a folder.
            os.symlink(moved.relative(to), old.path)
    moved.create()
    if moved.path.parent != run:  # no save says that it is needed, so programs still expect the usual path
        with suppress(FileExistsError):
            os.symlink(moved.relative(to), old.path)
    return moved


def _take_over(old: StateFolder, state: StateFolder) -> None:
    """Move an older release's holds, annotations and checkpoints into `state`, and the rest out of use."""
    state.create()
    holds = [old.saves / name for name in entries_of(old.saves) if name.endswith(HOLDS)]
    notes = [old.saves / name for name in entries_of(old.saves) if name.endswith(ANNOTATION)]
    inside = [
        folder / name
        for folder in (*holds, old.guard, old.quarantine, old.trash)
        for name in entries_of(folder)
    ]
    for source in (*notes, *inside):
        target = state.path / source.relative_to(old.path)
        state.make_folder(target.parent)
        is_there = os.path.lexists(target)
        if not is_there or (source.is_file() and source.stat().st_mtime > target.stat().st_mtime):
            os.replace(source, target)
    # Nothing is removed, since a deletion that was cut short may have left a checkpoint in it.
    os.rename(old.path, state.path / f"older-{time.time_ns()}")
