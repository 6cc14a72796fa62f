"""The cache of converted weights. An export is named after its source's bytes, so it cannot go stale."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from ckptd.export.publishing import finished_export
from ckptd.model.snapshot import CachedExport
from ckptd.store.files import remove_tree
from ckptd.store.locks import work_lock
from ckptd.store.state import StateFolder, entries_of
from ckptd.store.usage import bytes_under


def fill_export(state: StateFolder, folder: Path, write: Callable[[Callable[[], None]], Path]) -> Path:
    """Return a cached export's weights, made by `write` if need be. That is given a call to show progress.

    Of several processes that want the same export, one writes it and the others wait.
    """
    state.make_folder(state.exports)
    state.make_folder(folder)
    with work_lock(folder / ".lock") as lock:
        if done := finished_export(folder):
            return done
        for name in set(os.listdir(folder)) - {".lock"}:
            remove_tree(folder / name)
        return write(lock.beat)


def list_exports(state: StateFolder, known: Mapping[Path, CachedExport]) -> dict[Path, CachedExport]:
    """List the cache. A finished export never changes, so one in `known` is not measured again."""
    exports = {}
    for name in entries_of(state.exports):
        folder = state.exports / name
        before = known.get(folder)
        if before and before.weights and os.path.exists(f"{state.run}/{before.weights}"):
            exports[folder] = before
            continue
        weights = finished_export(folder)
        exports[folder] = CachedExport(
            folder, state.relative(weights) if weights else None, bytes_under([folder])
        )
    return exports
