"""The cache of converted weights. An export is named after its source's bytes, so it cannot go stale."""

import os
from collections.abc import Callable
from pathlib import Path

from ckptd.export.publishing import finished_export
from ckptd.store.deletion import remove_tree
from ckptd.store.locks import Lock
from ckptd.store.state import StateFolder


def fill_export(state: StateFolder, folder: Path, write: Callable[[], Path]) -> Path:
    """Of several processes that want the same export, one writes it and the others wait."""
    state.make_folder(state.exports)
    state.make_folder(folder)
    lock = Lock(folder / ".lock", wait=True)
    try:
        if done := finished_export(folder):
            return done
        for name in set(os.listdir(folder)) - {".lock"}:
            remove_tree(folder / name)
        return write()
    finally:
        lock.release()
