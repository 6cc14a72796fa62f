"""Decides which of the trackers' runs are a folder's. Being near it at the same time is not enough."""

import math
import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec import Struct

from ckptd.formats import limits
from ckptd.scores.event_folders import SAVES_FOLDER
from ckptd.scores.logs import FoundLog, FoundLogs, LogPlace
from ckptd.scores.trackers.mlflow_database import MlflowDatabase
from ckptd.scores.trackers.mlflow_files import MlflowFileStore
from ckptd.scores.trackers.paths import MLFLOW_ID, Kind, TrackerPath
from ckptd.scores.trackers.store import Store, TrackerRun
from ckptd.scores.trackers.wandb import WandbStore

_STORES: dict[Kind, type[Store]] = {
    "wandb": WandbStore,
    "mlflow files": MlflowFileStore,
    "mlflow database": MlflowDatabase,
}
_TRACKERS_OWN_FOLDERS = ("files", "artifacts")
_SHORTEST_GENERATED_ID = 8

# By path and by the user who reads it. A store lives as long as some folder looks at it.
_open_stores: WeakValueDictionary[tuple[str, int | None], Store] = WeakValueDictionary()
_opening = threading.Lock()


class Ties(Struct):
    """The stores that may have a folder's scores, and its runs in each."""

    runs: dict[Store, dict[TrackerRun, LogPlace]] = {}
    refusals: dict[str, str] = {}  # by tracker

    def logs_of(self, tracker: str) -> FoundLogs:
        stores = [store for store in self.runs if store.tracker == tracker]
        logs = tuple(
            FoundLog(place, partial(store.open, run), run.began, run.closed)
            for store in stores
            for run, place in self.runs[store].items()
        )
        if len(logs) > limits.LOGS_OF_A_RUN:
            return FoundLogs(refusal=f"more than {limits.LOGS_OF_A_RUN} {tracker} runs may be its own")
        starts = sorted(start for store in stores if logs for start in store.starts_without_a_folder)
        return FoundLogs(logs, self.refusals.get(tracker), tuple(starts))


def find_ties(folder: Path, paths: Iterable[TrackerPath], is_named: bool, since: float) -> Ties:
    """Look in these stores, as they were at `since` or later.

    The IDs that come with a store are the user's word if `is_named`, and otherwise what `exec` has seen.
    """
    ties, owner = Ties(), None
    with suppress(OSError):
        owner = os.stat(folder).st_uid
    for path in paths:
        with _opening:
            key = os.path.realpath(path.store), owner
            store = _open_stores[key] = _open_stores.get(key) or _STORES[path.kind](Path(path.store))
        store.refresh(since)
        tied = ties.runs.setdefault(store, {})
        listed = [run for run_id in path.ids for run in store.by_id.get(run_id, ())]
        if is_named and path.ids:
            # The trainer may have been started again since the setting was made.
            ended = max(map(store.last_sign_of, listed), default=math.inf)
            tied |= {run: place for run, place in _by_evidence(folder, store, ()) if run.began > ended}
            tied |= {run: _place(store, run) for run in listed}
            if absent := [run_id for run_id in path.ids if run_id not in store.by_id]:
                ties.refusals[store.tracker] = (
                    f"the {store.tracker} store {store.path} has no active run {absent[0]}"
                )
        else:
            ties.runs[store] = dict(_by_evidence(folder, store, listed)) | tied
        if store.refusal:
            ties.refusals[store.tracker] = store.refusal
    return ties


def _by_evidence(
    folder: Path, store: Store, witnessed: Sequence[TrackerRun]
) -> Iterator[tuple[TrackerRun, LogPlace]]:
    """Yield the weaker ties first."""
    homes = _experiment_folders(folder)
    for run in (run for home in homes for run in store.by_folder.get(home, ())):
        yield run, _place(store, run, is_own=False, is_claimant=True)
    for run in witnessed:
        yield run, _place(store, run, is_own=False, is_claimant=True)
    for run_id in (run_id for home in homes for run_id in _ids_in(home, store)):
        # People may choose a W&B ID, and then other folders may have that name too.
        is_unique = bool(MLFLOW_ID.fullmatch(run_id))
        yield from ((run, _place(store, run, is_unique, not is_unique)) for run in store.by_id[run_id])


def _place(store: Store, run: TrackerRun, is_own: bool = True, is_claimant: bool = False) -> LogPlace:
    return LogPlace(run.path, f"the {store.tracker} run", (), is_own, is_claimant)


def _experiment_folders(folder: Path) -> list[str]:
    """Return the folder, and those above it of which it is only a part, as `RUN/checkpoints` is of `RUN`."""
    folders = [folder]
    while SAVES_FOLDER.fullmatch(name := folders[-1].name) or name in _TRACKERS_OWN_FOLDERS:
        folders.append(folders[-1].parent)
    return list(map(str, folders))


def _ids_in(folder: str, store: Store) -> Iterator[str]:
    """Yield the folder's name if that is an ID, and an ID within it that no neighbour's name has too."""
    parent, name = os.path.split(folder)
    if name in store.by_id:
        yield name
    for word in re.split(r"[\W_]", name):
        if word != name and len(word) >= _SHORTEST_GENERATED_ID and word in store.by_id:
            with suppress(OSError):
                if MLFLOW_ID.fullmatch(word) or sum(word in other for other in os.listdir(parent)) == 1:
                    yield word
