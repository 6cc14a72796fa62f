"""Finds, by name, the logs in or beside a run that probably hold scores which ckptd does not read."""

import functools
import os
import re
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from ckptd.layouts.sidecars import is_named_as_a_sidecar

_LOG = re.compile(
    r"swanlog|dvclive|\.aim|\.neptune|\.cometml-runs"
    r"|.*(metric|score|result|eval|history|progress|summary|stats|loss|log).*\.(csv|tsv|jsonl|ndjson|json)",
    re.IGNORECASE,
)
_TRACKER = re.compile(r"wandb|mlruns|mlflow\.db|.*\.wandb", re.IGNORECASE)
LOG_FOLDER = re.compile(
    r"(.*[-_.])?(logs?|logdir|tb|tensorboard|tfevents|events|summaries|metrics)([-_.].*)?|runs", re.IGNORECASE
)
_DEPTH = 3  # as in lightning_logs/NAME/version_0/
_MOST_FOLDERS = 20
# A folder may change again within one tick of its clock, so a listing this close to a change is repeated.
RECENT_S = 2.0


class _Entries(NamedTuple):
    logs: tuple[str, ...]
    events: tuple[str, ...]
    trackers: tuple[str, ...]
    folders: tuple[str, ...]


def is_event_file(name: str) -> bool:
    return name.lower().startswith("events.out.tfevents") and not is_named_as_a_sidecar(name)


def find_unread_log(run: Path, with_events: bool, with_trackers: bool) -> Path | None:
    """Return one log from the run or its parent, or from a folder of logs in either, if there is any."""
    waiting = deque([(run, 0), (run.parent, 0)])
    for _ in range(_MOST_FOLDERS):
        if not waiting:
            break
        folder, depth = waiting.popleft()
        logs, events, trackers, folders = _entries(folder, in_logs=depth > 0)
        if found := logs + trackers * with_trackers + events * with_events:
            return folder / found[0]
        if depth < _DEPTH:
            waiting += [(folder / name, depth + 1) for name in folders]
    return None


def _entries(folder: Path, in_logs: bool) -> _Entries:
    try:
        changed = os.stat(folder).st_ctime
        return _list(os.fspath(folder), in_logs, changed, time.time() < changed + RECENT_S)
    except OSError:
        return _Entries((), (), (), ())


@functools.lru_cache(maxsize=16384)
def _list(folder: str, in_logs: bool, changed: float, is_recent: bool) -> _Entries:
    """Cached by the last two arguments too, since thousands of runs may share one parent."""
    with os.scandir(folder) as found:
        entries = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in found]
    logs = sorted(name for name, _ in entries if _LOG.fullmatch(name))
    events = sorted(name for name, _ in entries if is_event_file(name))
    trackers = sorted(name for name, _ in entries if _TRACKER.fullmatch(name))
    folders = sorted(name for name, is_dir in entries if is_dir and (in_logs or LOG_FOLDER.fullmatch(name)))
    return _Entries(tuple(logs[:1]), tuple(events[:1]), tuple(trackers[:1]), tuple(folders[-_MOST_FOLDERS:]))
