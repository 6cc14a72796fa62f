"""Keeps the quiet runs of a large volume out of memory, and has them read again when they are needed.

A plan has only the totals of an unloaded run, so nothing in that run is read, copied or deleted.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from ckptd.catalog.run import Run
from ckptd.engine.managed_run import ManagedRun
from ckptd.engine.volume import Volume
from ckptd.model.files import Listing
from ckptd.model.tasks import Scrub
from ckptd.planner.attempts import Attempts
from ckptd.planner.inputs import DiskKey, RunTotals, VolumeSnapshot
from ckptd.planner.plan import Plan, current_plan, make_plan
from ckptd.planner.run_plan import RunPlan
from ckptd.retention.watched_run import WatchedRun

# Up to this many checkpoints, all stay in memory.
_ALWAYS_LOADED = 10_000
# Beyond that, the first pass works on about this many checkpoints at a time, and the other runs wait.
_IN_A_TURN = 2000
# Runs are loaded for scrubbing until at least this many checkpoints are waiting for that.
_WAITING_SCRUBS = 1000
# A disk at its threshold is short after each save, and loading all its runs each time would be slow.
_LOADED_FOR_ROOM_S = 86400.0


ClaimRun = Callable[[Run], ManagedRun]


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
        self._waiting: dict[Path, Listing] = {}
        self._in_turn: set[Path] = set()
        self._scrubbing: set[Path] = set()
        self.scrubs_in_turns = True  # or else a run stays loaded until its due scrubs are done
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

    @property
    def waiting(self) -> Collection[Path]:
        """The runs that the first pass has not come to, the latest first. No plan knows of them."""
        return self._waiting.keys()

    @property
    def waiting_checkpoints(self) -> int:
        """The number of checkpoints in the waiting runs. Any thread may ask."""
        return sum(len(listing.candidates) for listing in list(self._waiting.values()))

    def after_full_scan(self, previous: Plan, claim: ClaimRun, busy: Collection[Path]) -> None:
        """Have the quiet runs that are new to it wait, and unload what it can of the rest but `busy`."""
        volume = self._volume
        if not self._may_unload or volume.checkpoint_count <= _ALWAYS_LOADED:
            return
        roomy, since = self._disks_with_room(previous), volume.quiet_since
        for run in volume.catalog.runs.values():
            if run.is_unloaded or run.listed_at < volume.scanned_at or run.path in busy:
                continue
            if not self._could_unload(run, roomy):
                continue
            is_new = not (run.path in previous.runs or run.path in self._entries)
            if is_new and _newest_ctime(run.listing) < since:
                self._waiting.setdefault(run.path, run.listing)
            else:
                self._try_to_unload(run, previous, claim)
        self._waiting = dict(sorted(self._waiting.items(), key=lambda item: -_newest_ctime(item[1])))

    def take_turns(self, previous: Plan, claim: ClaimRun, busy: Collection[Path], pass_began: float) -> None:
        """Unload the runs that have finished their turn, and let waiting runs take their place.

        Those with nothing to do are read, planned and dropped one by one, so they take up no room.
        """
        if not (self._waiting or self._in_turn):
            return
        runs, roomy = self._volume.catalog.runs, self._disks_with_room(previous)
        self._end_turns(previous, claim, busy, roomy)
        # A run that has changed has a trainer at work, and waits no longer.
        listed = ((path, listing) for path, listing in self._waiting.items() if path in runs)
        self._waiting = {path: listing for path, listing in listed if runs[path].listing is listing}
        room = self.room_beside(busy)
        while self._waiting and room > 0:
            batch = self._take_waiting(room)
            self._volume.scan([path for path in batch if runs[path].listed_at < pass_began])
            for run in self._runs_at(batch):
                if self._could_unload(run, roomy):
                    self._try_to_unload(run, previous, claim)
                if not run.is_unloaded:
                    self._in_turn.add(run.path)
                    room -= len(run.listing.candidates)

    def room_beside(self, busy: Collection[Path]) -> int:
        """Return how many more checkpoints may have their turn while these runs have work."""
        runs = self._runs_at(self._in_turn.intersection(busy))
        return _IN_A_TURN - sum(len(run.listing.candidates) for run in runs)

    def _end_turns(
        self, previous: Plan, claim: ClaimRun, busy: Collection[Path], roomy: set[DiskKey]
    ) -> None:
        for run in self._runs_at(self._in_turn.difference(busy)):
            plan = previous.runs.get(run.path)
            if plan and self._is_idle(plan) and self._could_unload(run, roomy):
                self._try_to_unload(run, previous, claim)
        self._in_turn = {run.path for run in self._runs_at(self._in_turn) if not run.is_unloaded}

    def _take_waiting(self, count: int) -> list[Path]:
        """Take the next runs off the waiting list, until they have this many checkpoints."""
        taken = []
        while self._waiting and count > 0:
            path = next(iter(self._waiting))
            count -= len(self._waiting.pop(path).candidates)
            taken.append(path)
        return taken

    def _runs_at(self, paths: Iterable[Path]) -> list[Run]:
        """Return the runs at these paths, without any that has gone."""
        runs = self._volume.catalog.runs
        return [runs[path] for path in paths if path in runs]

    def _disk_of(self, run: Run) -> DiskKey:
        return DiskKey(run.listing.device, self._volume.policy_of(run).disk)

    def _could_unload(self, run: Run, roomy: Collection[DiskKey]) -> bool:
        policy = self._volume.policy_of(run)
        # A mirror changes though the run does not, and with several metrics a plan depends on other runs.
        return self._disk_of(run) in roomy and not policy.mirror.to and len(policy.keep.metric) <= 1

    def _try_to_unload(self, run: Run, previous: Plan, claim: ClaimRun) -> None:
        volume, managed = self._volume, claim(run)
        snapshot = run.snapshot()
        if managed.role != "owner" or not run.is_quiet_since(volume.quiet_since):
            return
        policy, root = volume.policy_of(run), volume.root_of(run)
        watched = WatchedRun(snapshot, policy, root, managed.role, watched_since=volume.watched_since)
        plan = current_plan(watched, volume.scanned_at, previous)
        if self._is_idle(plan) and self._may_unload and self._may_unload(plan):
            managed.unload(plan)
        if run.is_unloaded:
            self._entries[run.path] = _Entry(run, self._disk_of(run), plan.totals, plan.scrub_at)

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
        """Return the unloaded and waiting runs of each disk that is short of room, since it needs them."""
        short = [disk.disk for disk in plan.disks if not disk.has_ample_room]
        self._short_at |= {disk.key: time.time() for disk in short}
        paths = [totals.path for disk in short for totals in disk.unloaded]
        for path in paths:
            self._entries[path].run.expire()
        keys = {disk.key for disk in short}
        for run in self._runs_at(self._waiting) if short else ():
            if self._disk_of(run) in keys:
                del self._waiting[run.path]
                paths.append(run.path)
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
        may_scrub_later = self.scrubs_in_turns and snapshot.path not in self._scrubbing
        has_work = (
            any(not (isinstance(task, Scrub) and may_scrub_later) for task in plan.tasks)
            or any(not surplus.waits_for_need for surplus in plan.surplus)
            or plan.unwanted
        )
        is_reported = plan.problems or snapshot.other_series or plan.stalls_at < math.inf or not plan.is_ready
        return bool(snapshot.series) and not (has_work or is_reported)


def _newest_ctime(listing: Listing) -> float:
    return max((candidate.changed for candidate in listing.candidates), default=0.0)
