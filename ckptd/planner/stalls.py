"""Finds the runs that were saving while they were watched, and have stopped."""

import math
import shlex
from collections.abc import Iterator, Sequence

from ckptd.model.checkpoint import Location
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.snapshot import RunSnapshot
from ckptd.planner.inputs import RunTotals
from ckptd.retention.watched_run import WatchedRun
from ckptd.units import format_duration


def stalls_at(run: WatchedRun) -> float:
    """Return when the run will count as stalled if it does not save, or infinity if it never will."""
    if not run.policy.stall_after:
        return math.inf
    last, job = last_save(run.snapshot), run.snapshot.job_end
    is_finished = job and job.finished and last <= job.latest_file_time(run.snapshot.settle)
    return math.inf if last < run.watched_since or is_finished else last + run.policy.stall_after


def stall_problems(
    stalled: Sequence[WatchedRun], every: Sequence[RunTotals], now: float
) -> Iterator[Problem]:
    """Yield a problem for each of `stalled`, unless its training has gone on in another folder."""
    for run in stalled:
        path, last = run.snapshot.path, last_save(run.snapshot)
        relatives = (totals for totals in every if totals.launch.is_same_training(run.snapshot.launch))
        if all(totals.last_save <= last for totals in relatives):
            fix = f"check the trainer; if it has finished, run `ckptd accept {shlex.quote(str(path))}`"
            if any(series.suspicions for series in run.snapshot.series):  # that would accept those instead
                fix = "check whether the trainer hangs"
            message = f"has saved nothing for {format_duration(now - last)}"
            yield Problem(ProblemCode.STALLED, str(path), message, fix)


def last_save(snapshot: RunSnapshot) -> float:
    own = (save for save in snapshot.checkpoints.values() if save.location is Location.RUN)
    return max((save.written for save in own), default=-math.inf)
