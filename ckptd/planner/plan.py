"""The one place that decides. The daemon applies this plan, and `ls`, `why` and a dry run print it."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from msgspec import Struct

from ckptd.model.tasks import Task, TaskId
from ckptd.planner.attempts import Attempts
from ckptd.planner.disk_plan import DiskPlan, plan_disk
from ckptd.planner.inputs import VolumeSnapshot
from ckptd.planner.run_plan import RunPlan, plan_run
from ckptd.retention.space import Amount, Deletion
from ckptd.retention.watched_run import WatchedRun


class Plan(Struct, frozen=True):
    """What to read, copy and delete on one volume, and what is wrong there."""

    snapshot: VolumeSnapshot
    runs: dict[Path, RunPlan]
    disks: tuple[DiskPlan, ...]

    @property
    def tasks(self) -> list[Task]:
        """The tasks that may start now."""
        return [task for disk in self.disks for task in disk.tasks]

    @property
    def deletions(self) -> list[Deletion]:
        return [deletion for disk in self.disks for deletion in disk.deletions]

    def wants(self, work: TaskId) -> bool:
        """Whether a task or a deletion is still part of the plan, even if it may not start now."""
        return work.run in self.runs and work in self.runs[work.run].work


def make_plan(
    snapshot: VolumeSnapshot,
    attempts: Attempts,
    running: Collection[TaskId],
    now: float,
    previous: Plan | None = None,
) -> Plan:
    """Plan one volume. `previous` only saves time: the plans of unchanged runs are taken from it."""
    runs = {
        run.snapshot.path: current_plan(run, snapshot.scanned_at, previous)
        for disk in snapshot.disks
        for run in disk.runs
    }
    next_saves: dict[int, list[Amount]] = defaultdict(list)
    for disk in snapshot.disks:
        rates = [rate for run in disk.runs for rate in runs[run.snapshot.path].rates.values()]
        rates += [rate for run in disk.unloaded for rate in run.rates]
        next_saves[disk.key.device] += [rate.next_save for rate in rates if rate.live_until > now]
    disks = []
    for disk in snapshot.disks:
        amounts = next_saves[disk.key.device]
        reserve = Amount(sum(amount.bytes for amount in amounts), sum(amount.inodes for amount in amounts))
        plans = tuple(runs[run.snapshot.path] for run in disk.runs)
        disks.append(plan_disk(disk, plans, reserve, attempts, running, now))
    return Plan(snapshot, runs, tuple(disks))


def current_plan(run: WatchedRun, scanned_at: float, previous: Plan | None) -> RunPlan:
    """Plan one run, unless its previous plan still holds."""
    known = previous.runs.get(run.snapshot.path) if previous else None
    if known and known.run == run and scanned_at <= known.valid_until:
        return known
    # A run's clock is that of the last full scan, so a scrub falls due at most once for each.
    return plan_run(run, scanned_at)
