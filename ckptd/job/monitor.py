"""Watches a run while its trainer runs: for the first new save, for NaN, and for a stall."""

import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckptd.errors import CkptdError, Damaged
from ckptd.events import log
from ckptd.history.selection import resume_order
from ckptd.history.wording import describe_findings
from ckptd.job.lineage import NextLaunch
from ckptd.job.processes import JobProcesses
from ckptd.job.start import ExecRequest
from ckptd.job.tracker_witness import TrackerWitness
from ckptd.model.checkpoint import Series
from ckptd.model.files import Candidate
from ckptd.model.findings import State
from ckptd.model.snapshot import RunSnapshot
from ckptd.resume.results import HeldCheckpoint
from ckptd.resume.select_series import Snapshots, select_among
from ckptd.resume.target import Target
from ckptd.store.usage import bytes_under
from ckptd.units import format_duration

# What a trainer that is to be started again gets between SIGTERM and SIGKILL.
RESTART_GRACE_S = 10.0
_TICK_S = 0.5
_LOOK_S, _LONGEST_LOOK_S = 2.0, 60.0
_SHORTEST_START_S = 60.0
_TEMPORARY = re.compile(r"(?<![a-z])(tmp|temp|partial|part|saving|incomplete)(?![a-z])", re.IGNORECASE)


class Fault(NamedTuple):
    """Why a launch counts as failed, and the exit code if it was the last."""

    message: str
    exit_code: int


class Monitor:
    """Watches one launch on a thread of its own. `judged` gives the runs as the daemon last saw them."""

    def __init__(
        self,
        target: Target,
        request: ExecRequest,
        point: HeldCheckpoint | None,
        judged: Callable[[], Iterable[RunSnapshot]],
    ) -> None:
        self._target, self._request, self._point, self._judged = target, request, point, judged
        self._next_launch = NextLaunch(target, request.query, point)
        self._before = self._saves()
        self._latest = {*self._before, *(_unfinished_in(run.path) for run in target.runs)}
        self._witness = TrackerWitness()
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None
        self._fault: Fault | None = None
        # It shows that the run has had a save. One is only looked for if a restart or a mirror needs that.
        self.known_save = point.path if point else None

    def start(self, processes: JobProcesses) -> None:
        self._thread = threading.Thread(target=self._watch, args=(processes,), daemon=True)
        self._thread.start()

    def stop(self) -> Fault | None:
        """Return the reason for which it stopped the trainer, if it did."""
        self._ended.set()
        if self._thread:
            self._thread.join(RESTART_GRACE_S)
        if self._awaits_the_first_save():
            self._look_for_a_whole_save(self._judged())
        if not (self._thread and self._thread.is_alive()):
            if self._next_launch.is_awaited:
                self._has_saved()
            self._record_trackers()
        return self._fault

    def nonfinite_among(self, snapshots: Iterable[RunSnapshot]) -> Fault | None:
        """Return the fault if the last save that could be judged has NaN or Inf, and is this launch's."""
        for series in self._own_series(snapshots):
            newest_first = sorted(resume_order(series), key=lambda save: -save.sequence)
            last = next((c for c in newest_first if c.state in (State.GOOD, State.NONFINITE)), None)
            if last and last.state is State.NONFINITE and last.candidate.version not in self._before:
                return Fault(f"saved {last.path}, in which {describe_findings(last)}", Damaged.exit_code)
        return None

    def _watch(self, processes: JobProcesses) -> None:
        stall_after = self._request.restarts_after_stall or math.inf
        # Before its first save, a launch also has to load its model and its data.
        allowed = max(2 * stall_after, _SHORTEST_START_S)
        idle, looked_at = 0.0, time.monotonic()
        while not self._fault and not self._ended.wait(_TICK_S):
            idle += _TICK_S  # not by the clock, which also runs while a job is suspended or a mount hangs
            awaits_a_save = self._point or self._next_launch.is_awaited or self._awaits_the_first_save()
            period = min(stall_after / 10, _LOOK_S if awaits_a_save else _LONGEST_LOOK_S)
            is_wanted = awaits_a_save or stall_after < math.inf
            if is_wanted and (idle >= allowed or time.monotonic() >= looked_at + period):
                if self._has_saved():
                    idle, allowed = 0.0, stall_after
                looked_at = time.monotonic()
            if self._witness.look(processes):
                self._record_trackers()
            if self._request.restarts and idle % _LOOK_S == 0:
                processes.follow()
            if self._ended.is_set():
                return
            if idle >= allowed:
                self._fault = Fault(f"saved nothing for {format_duration(idle)}", CkptdError.exit_code)
            elif self._request.restarts_on_nonfinite:
                self._fault = self.nonfinite_among(self._judged())
        if self._fault:
            log.warning(f"stopping the trainer, since it {self._fault.message}")
            processes.end(RESTART_GRACE_S)

    def _record_trackers(self) -> None:
        if not self._witness.has_news:
            return
        with suppress(OSError):
            self._target.catalog.scan()
        saves = self._saves()
        new = (saves[key] for key in saves.keys() - self._before.keys())
        folders = {save.run for save in new if not save.name.is_final}
        if len(folders) != 1:
            return  # nothing shows which log goes with which folder
        run = self._target.catalog.runs[folders.pop()]
        # Where the state folder belongs shows only in a whole save.
        if any(save.may_be_usable for save in self._request.query.prober.probe(run).checkpoints.values()):
            self._witness.record(run)

    def _awaits_the_first_save(self) -> bool:
        return bool(self._request.restarts or self._request.policy.mirror.to) and not self.known_save

    def _look_for_a_whole_save(self, snapshots: Iterable[RunSnapshot]) -> None:
        saves = (save for series in self._own_series(snapshots) for save in series.available)
        whole = (c.full_path for c in saves if c.share or (c.may_be_usable and c.description.has_weights))
        self.known_save = next(whole, None)

    def _has_saved(self) -> bool:
        """List the run again, and release the resume point once a save shows that it has been loaded."""
        point = self._point
        is_one_run = not (self._next_launch.is_awaited or self._request.restarts_after_stall)
        with suppress(OSError):
            self._target.catalog.scan([point.run] if point and is_one_run else None)
        self._next_launch.look(self._ended.is_set())
        saves = self._saves()
        if self._awaits_the_first_save():
            self._look_for_a_whole_save(map(self._request.query.prober.probe, self._target.runs))
        new = (saves[key] for key in saves.keys() - self._before.keys())
        if point and any(
            save.run in self._next_launch.folders and save.name.series == point.series for save in new
        ):
            point.release()
            self._point = None
        own = (
            self._own_series(run.snapshot() for run in self._target.runs)
            if self._request.query.series
            else None
        )
        signs = set[object](saves if own is None else (c.candidate.version for s in own for c in s.available))
        signs.update(_unfinished_in(run.path) for run in self._target.runs)
        has_saved, self._latest = bool(signs - self._latest - {None}), signs
        return has_saved

    def _own_series(self, snapshots: Iterable[RunSnapshot]) -> list[Series]:
        """Return those that `--series` names or, without it, all."""
        by_path = {snapshot.path: snapshot for snapshot in snapshots}
        if not (names := self._request.query.series):
            return [series for snapshot in by_path.values() for series in snapshot.series]
        found = Snapshots(self._target.path, sorted(by_path), by_path.__getitem__, by_path.__getitem__)
        return [view.series for group in select_among(found, names) for view in found.views_of(group)]

    def _saves(self) -> dict[object, Candidate]:
        return {save.version: save for run in self._target.runs for save in run.listing.candidates}


def _unfinished_in(run: Path) -> object:
    """Return what changes while a save is being written under a temporary name."""
    with suppress(OSError):
        if names := list(filter(_TEMPORARY.search, os.listdir(run))):
            return run, bytes_under(run / name for name in names)
    return None
