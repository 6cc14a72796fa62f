"""Keeps the quiet runs of a large volume out of memory, and has them read again when they are needed.

A plan has only the totals of an unloaded run, so nothing in that run is read, copied or deleted.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from ckptd.catalog.run import Run
from ckptd.engine.managed_run import ManagedRun
from ckptd.engine.volume import Volume
from ckptd.model.tasks import Scrub
from ckptd.planner.attempts import Attempts
from ckptd.planner.inputs import DiskKey, RunTotals, VolumeSnapshot
from ckptd.planner.plan import Plan, current_plan, make_plan
from ckptd.planner.run_plan import RunPlan
from ckptd.retention.watched_run import WatchedRun

# Up to this many checkpoints, all stay in memory.
_ALWAYS_LOADED = 10_000
# Runs are loaded for scrubbing until at least this many checkpoints are waiting for that.
_WAITING_SCRUBS = 1000
# A disk at its threshold is short after each save, and loading all its runs each time would be slow.
_LOADED_FOR_ROOM_S = 86400.0


class _Entry(NamedTuple):
    run: Run
    disk: DiskKey
    totals: RunTotals
    scrub_at: float


class Unloader:
    """Decides which of a volume's runs are in memory. Without `may_unload`, all are."""

    def __init__(self, volume: Volume, may_unload: Callable[[RunPlan], bool] | None) -> None:
        self._volume, self._may_unload = volume, may_unload
        self._entries: dict[Path, _Entry] = {}
        self._scrubbing: set[Path] = set()
        self._short_at: dict[DiskKey, float] = {}

    def totals(self) -> dict[DiskKey, list[RunTotals]]:
        """Return the totals of the runs that are still unloaded."""
        runs, by_disk = self._volume.catalog.runs, defaultdict(list)
        self._entries = {
            path: unloaded
            for path, unloaded in self._entries.items()
            if unloaded.run.is_unloaded and runs.get(path) is unloaded.run
        }
        for entry in self._entries.values():
            by_disk[entry.disk].append(entry.totals)
        return by_disk

    def unload_quiet_runs(
        self, previous: Plan, claim: Callable[[Run], ManagedRun], busy: Collection[Path]
    ) -> None:
        """Unload what it can of the runs that a full scan has just listed, apart from those in `busy`.

        They are read, planned and dropped one by one, so that a start never has all in memory.
        """
        volume = self._volume
        if not self._may_unload or volume.checkpoint_count <= _ALWAYS_LOADED:
            return
        roomy, since = self._disks_with_room(previous), volume.quiet_since
        for run in volume.catalog.runs.values():
            if run.is_unloaded or run.listed_at < volume.scanned_at or run.path in busy:
                continue
            root, policy = volume.root_of(run), volume.policy_of(run)
            disk = DiskKey(run.listing.device, policy.disk)
            # A mirror changes though the run does not, and with several metrics a plan depends on other runs.
            if disk not in roomy or policy.mirror.to or len(policy.keep.metric) > 1:
                continue
            managed = claim(run)
            snapshot = run.snapshot()
            if managed.role != "owner" or not run.is_quiet_since(since):
                continue
            watched = WatchedRun(snapshot, policy, root, managed.role, watched_since=volume.watched_since)
            plan = current_plan(watched, volume.scanned_at, previous)
            if self._is_idle(plan) and self._may_unload(plan):
                managed.unload(plan)
            if run.is_unloaded:
                self._entries[run.path] = _Entry(run, disk, plan.totals, plan.scrub_at)

    def expire_for_scrubbing(self, plan: Plan) -> None:
        """Have the next full scan load the runs whose scrubs are longest overdue."""
        scrubs = [task for run in plan.runs.values() for task in run.tasks if isinstance(task, Scrub)]
        self._scrubbing, volume, now = {task.run for task in scrubs}, self._volume, time.time()
        period = min(entry.scrub or math.inf for entry in volume.entries)
        # Twice the pace that would just get through all within the period, so that a backlog shrinks.
        room = max(_WAITING_SCRUBS, 2 * volume.checkpoint_count * volume.rescan / period) - len(scrubs)
        due = [entry for entry in self._entries.values() if entry.scrub_at < now]
        for unloaded in sorted(due, key=lambda entry: entry.scrub_at):
            if room > 0:
                room -= len(unloaded.run.listing.candidates)
                self._scrubbing.add(unloaded.run.path)
                unloaded.run.expire()

    def expire_for_room(self, plan: Plan) -> list[Path]:
        """Return the unloaded runs of each disk that nears a threshold. Their surplus may have to go."""
        short = [disk.disk for disk in plan.disks if not disk.has_ample_room]
        self._short_at |= {disk.key: time.time() for disk in short}
        paths = [totals.path for disk in short for totals in disk.unloaded]
        for path in paths:
            self._entries[path].run.expire()
        return paths

    def _disks_with_room(self, previous: Plan) -> set[DiskKey]:
        """Return the disks that had ample room in the last plan, and have not lacked it lately."""
        volume, now = self._volume, time.time()
        if not previous.disks:
            previous = make_plan(
                VolumeSnapshot(tuple(volume.disks()), volume.scanned_at), Attempts(), (), now
            )
            volume.forget_usage()  # claiming the runs may yet clear away what a crash has left
        # A filesystem that is mounted below a watched path is known only through its loaded runs.
        watched = (disk for disk in previous.disks if disk.disk.path in volume.policies)
        roomy = {disk.disk.key for disk in watched if disk.has_ample_room}
        return roomy - {key for key, when in self._short_at.items() if now - when < _LOADED_FOR_ROOM_S}

    def _is_idle(self, plan: RunPlan) -> bool:
        """Whether its totals say all that there is to say while its disk has room."""
        snapshot = plan.snapshot
        may_scrub_later = snapshot.path not in self._scrubbing
        has_work = (
            any(not (isinstance(task, Scrub) and may_scrub_later) for task in plan.tasks)
            or any(not surplus.waits_for_need for surplus in plan.surplus)
            or plan.unwanted
        )
        is_reported = plan.problems or snapshot.other_series or plan.stalls_at < math.inf or not plan.is_ready
        return bool(snapshot.series) and not (has_work or is_reported)
