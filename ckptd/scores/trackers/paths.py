"""Recognises trackers' stores and runs by their paths, and finds the stores above a folder."""

import functools
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from ckptd.scores.unread_logs import RECENT_S

WANDB_RUN = re.compile(r"(offline-)?run-\d{8}_\d{6}-(?P<id>.+)", re.DOTALL)
MLFLOW_ID = re.compile(r"[0-9a-f]{32}")
_DATABASE = re.compile(r".*\.(db|sqlite3?)", re.IGNORECASE | re.DOTALL)
_USUAL_STORES = ("wandb", ".wandb", "mlflow.db", "mlruns.db", "mlruns")
_LEVELS = 5  # as in mlruns/EXPERIMENT/ID/artifacts/checkpoints

Kind = Literal["wandb", "mlflow files", "mlflow database"]


class TrackerPath(NamedTuple):
    """A store, with the IDs of some of its runs if those are meant."""

    kind: Kind
    store: str
    ids: tuple[str, ...] = ()


def parse_tracker_path(text: str) -> TrackerPath | None:
    """Parse a store, the folder or log of one run, or `STORE#ID,ID`. Return None for any other path."""
    folder, name = os.path.split(os.path.normpath(text))
    if name.endswith(".wandb") and WANDB_RUN.fullmatch(os.path.basename(folder)):
        folder, name = os.path.split(folder)
    if match := WANDB_RUN.fullmatch(name):
        return TrackerPath("wandb", folder, (match["id"],))
    if MLFLOW_ID.fullmatch(name) and os.path.basename(folder).isdecimal():
        return TrackerPath("mlflow files", os.path.dirname(folder), (name,))
    name, _, listed = name.partition("#")
    ids, store = tuple(filter(None, map(str.strip, listed.split(",")))), os.path.join(folder, name)
    if name in ("wandb", ".wandb"):
        return TrackerPath("wandb", store, ids)
    if _DATABASE.fullmatch(name):
        return TrackerPath("mlflow database", store, ids)
    is_file_store = name == "mlruns" or (ids and all(map(MLFLOW_ID.fullmatch, ids)))
    return TrackerPath("mlflow files", store, ids) if is_file_store else None


def named_tracker_path(run: Path, setting: str) -> TrackerPath | None:
    """Return what `scores` names, if that is a tracker's. It may be relative to a folder above the run."""
    if not (named := parse_tracker_path(os.path.expanduser(setting))):
        return None
    stores = [os.path.normpath(folder / named.store) for folder in (run, *run.parents[:_LEVELS])]
    return named._replace(store=next(filter(os.path.exists, stores), stores[0]))


def setting_among_others(run: Path, setting: str) -> str:
    """Return `scores` for one of several runs that share it. One tracker's run cannot be all of theirs."""
    named = named_tracker_path(run, setting)
    return named.store if named and named.ids and not Path(named.store).is_relative_to(run) else setting


def stores_above(run: Path) -> Iterator[TrackerPath]:
    """Yield the stores in and above a run, except other users', which could claim any score for it."""
    folder, owners = os.fspath(run), None
    for _ in range(_LEVELS + 1):
        try:
            info = os.stat(folder)
        except OSError:
            return
        owners = owners or (info.st_uid, 0)
        is_recent = time.time() < info.st_ctime + RECENT_S
        found = stores_in(folder) if is_recent else _cached_stores_in(folder, info.st_ctime)
        yield from (store for store, owner in found if owner in owners)
        if folder == (folder := os.path.dirname(folder)):
            return


def stores_in(folder: str) -> Iterator[tuple[TrackerPath, int]]:
    """Yield those that have the usual names, each with its owner."""
    for name in _USUAL_STORES:
        path = os.path.join(folder, name)
        with suppress(OSError):
            info, store = os.stat(path), parse_tracker_path(path)
            if store and stat.S_ISDIR(info.st_mode) != (store.kind == "mlflow database"):
                yield store, info.st_uid


@functools.lru_cache(maxsize=16384)
def _cached_stores_in(folder: str, changed: float) -> tuple[tuple[TrackerPath, int], ...]:
    """Cached by its time too, so that an unchanged folder costs one `stat`."""
    return tuple(stores_in(folder))


def is_written_at_each_row(path: str) -> bool:
    """Whether MLflow opens, makes or removes this file whenever it logs a value."""
    return bool(
        _DATABASE.fullmatch(path.removesuffix("-journal")) or re.search(r"/[0-9a-f]{32}/metrics/", path)
    )
