"""Moves a state folder to a name that a trainer's upload to the Hugging Face Hub leaves out."""

import os
from contextlib import suppress
from pathlib import Path

from ckptd.model.own_files import STATE_FOLDER
from ckptd.store.deletion import recover, remove_deleted
from ckptd.store.locks import move_lock
from ckptd.store.state import StateFolder


def move_out_of_upload(run: Path, to: Path) -> StateFolder:
    """Return the state folder under its new name. Raises OSError."""
    old, moved = StateFolder(run, run / STATE_FOLDER), StateFolder(run, to)
    moved.make_parents()
    if os.path.isdir(old.path) and not (os.path.islink(old.path) or os.path.lexists(moved.path)):
        recover(old, is_daemon=True)
        with suppress(OSError):
            remove_deleted(old)
        with move_lock(old, is_daemon=True):
            os.rename(old.path, moved.path)
            # Scripts know the old path. The upload follows no link to a folder.
            os.symlink(moved.relative(to), old.path)
    moved.create()
    if moved.path.parent != run:  # no save says that it is needed, so programs still expect the usual path
        with suppress(FileExistsError):
            os.symlink(moved.relative(to), old.path)
    return moved
