"""Suggests the `scores` setting for saves that no tracker's run is shown to have written."""

import json
import os
import time
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import islice, pairwise
from pathlib import Path

from ckptd.scores.matching import ROUNDING_S
from ckptd.scores.trackers.store import Store, TrackerRun
from ckptd.scores.trackers.ties import Ties

_MOST_EXAMINED, _MOST_SHOWN = 50, 3


def advise(folder: Path, ties: Ties, times: Sequence[float]) -> str | None:
    """Name the runs that may have written saves at these sorted times, unless all is clear."""
    for store, tied in ties.runs.items():
        free = (run for run in reversed(store.runs) if run in tied or not _saves_elsewhere(run, folder))
        earlier = list(islice((run for run in free if run.began <= times[-1] + ROUNDING_S), _MOST_EXAMINED))
        ends = {run: store.last_sign_of(run) for run in earlier}
        alive = [run for run in earlier if bisect_left(times, run.began) < bisect_right(times, ends[run])]
        settled = {run for run, place in tied.items() if place.is_own or run in alive}
        # After a copy, no save has the time of any run.
        likely = sorted({*alive, *settled} or tied or earlier[:1], key=lambda run: run.began)
        damaged = (run for run in reversed(store.runs) if run.defect and (run in likely or not alive))
        if broken := next((run for run in damaged if store.last_sign_of(run) >= times[0]), None):
            return f"restore the {store.tracker} run {broken.path} if it has the scores: it {broken.defect}"
        if any(later.began < ends[run] for later, run in pairwise(alive)):
            choices = " or ".join(_choice(store, [run]) for run in alive[:_MOST_SHOWN])
            choices += " or another run" * (len(alive) > _MOST_SHOWN)
        elif not settled.issuperset(likely):
            choices = _choice(store, likely)
        elif evaluators := [run for run in tied if run not in settled and run.began > times[-1]]:
            choices = _choice(store, evaluators[-1:])
        else:
            continue
        lasting = "" if tied else ", and have later runs log their folder as `output_dir`"
        return f"if {store.tracker} has its scores, set {choices} for this folder alone{lasting}"
    return None


def _saves_elsewhere(run: TrackerRun, folder: Path) -> bool:
    return any(os.path.isdir(other) and not folder.is_relative_to(other) for other in run.folders)


def _choice(store: Store, runs: Sequence[TrackerRun]) -> str:
    ids = dict.fromkeys(run.id for run in runs)
    path = runs[0].path if len(ids) == 1 else f"{store.path}#{','.join(ids)}"
    began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(runs[0].began))
    about = ", ".join(filter(None, [runs[0].name, f"started {began}"]))
    return f"`scores: {json.dumps(path, ensure_ascii=False)}` ({about})"
