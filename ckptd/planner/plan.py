"""The one place that decides. The daemon applies this plan, and `ls`, `why` and a dry run print it."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ckptd.model.tasks import Task, TaskId
from ckptd.planner.attempts import Attempts
from ckptd.planner.disk_plan import DiskPlan, plan_disk
from ckptd.planner.inputs import VolumeSnapshot
from ckptd.planner.run_plan import RunPlan, plan_run
from ckptd.retention.space import Amount, Deletion


@dataclass(frozen=True)
class Plan:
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
        return [each for disk in self.disks for each in disk.deletions]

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
    runs = {}
    for run in (run for disk in snapshot.disks for run in disk.runs):
        known = previous.runs.get(run.snapshot.path) if previous else None
        is_current = known and known.run == run and snapshot.scanned_at <= known.valid_until
        # A run's clock is that of the last full scan, so a scrub falls due at most once for each.
        runs[run.snapshot.path] = known if known and is_current else plan_run(run, snapshot.scanned_at)
    next_saves: dict[int, list[Amount]] = defaultdict(list)
    for plan in runs.values():
        live = (rate.next_save for rate in plan.rates.values() if rate.live_until > now)
        next_saves[plan.snapshot.listing.device] += live
    disks = []
    for disk in snapshot.disks:
        amounts = next_saves[disk.key.device]
        reserve = Amount(sum(each.bytes for each in amounts), sum(each.inodes for each in amounts))
        plans = tuple(runs[run.snapshot.path] for run in disk.runs)
        disks.append(plan_disk(disk, plans, reserve, attempts, running, now))
    return Plan(snapshot, runs, tuple(disks))
