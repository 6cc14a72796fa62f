"""Moves a state folder to a name that a trainer's upload to the Hugging Face Hub leaves out."""

import os
from contextlib import suppress

from ckptd.layouts.names import UNPUBLISHED_STATE_FOLDER
from ckptd.store.deletion import empty_trash, recover
from ckptd.store.locks import move_lock
from ckptd.store.state import StateFolder


def move_out_of_upload(state: StateFolder) -> StateFolder:
    """Return the state folder under its new name. Raises OSError."""
    moved = StateFolder(state.run, state.run / UNPUBLISHED_STATE_FOLDER)
    if os.path.isdir(state.path) and not os.path.lexists(moved.path):
        recover(state, is_daemon=True)
        with suppress(OSError):
            empty_trash(state)
        with move_lock(state, is_daemon=True):
            os.rename(state.path, moved.path)
            # Scripts may know the index by its old path. The upload follows no link to a folder.
            os.symlink(UNPUBLISHED_STATE_FOLDER, state.path)
    moved.create()
    return moved
