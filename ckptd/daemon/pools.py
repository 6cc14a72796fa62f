"""Runs that share a filesystem and a threshold share one plan for room."""

import os
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from ckptd.config.settings import Disk
from ckptd.daemon.roster import Roster
from ckptd.daemon.ward import Ward
from ckptd.retention.space import Amount, DiskUsage, SpacePlan, plan_space, space_needed
from ckptd.store.volumes import bytes_under

PoolKey = tuple[int, Disk]


@dataclass
class Pool:
    disk: Disk
    roots: list[Path] = field(default_factory=list)
    wards: list[Ward] = field(default_factory=list)
    # The next save of every live series on the filesystem, whichever pool it is in.
    reserve: Amount = field(default_factory=Amount)
    space: DiskUsage = field(default_factory=lambda: DiskUsage(0, 0))
    is_known: bool = False

    @property
    def path(self) -> Path:
        return self.roots[0]

    @property
    def free_and_listed(self) -> int:
        """Neither a save nor a deletion changes this sum, unless the deletion gives no space back."""
        return self.space.free + sum(
            c.candidate.footprint.bytes for ward in self.wards for c in ward.checkpoints.values()
        )

    def measure(self, used_by_runs: int | None = None) -> None:
        try:
            usage = os.statvfs(self.path)
        except OSError:
            self.is_known = False
            return
        if used_by_runs is None:
            beside = [ward.run.state.path for ward in self.wards if ward.run.path in self.roots]
            used_by_runs = bytes_under([*self.roots, *beside]) if self.disk.budget is not None else 0
        free, total = usage.f_bavail * usage.f_frsize, usage.f_blocks * usage.f_frsize
        # Some FUSE filesystems report no size at all. That is not "full".
        self.space = DiskUsage(free if total else 1 << 62, total, usage.f_favail, usage.f_files, used_by_runs)
        self.is_known = True

    def needed(self, extra: int = 0) -> Amount:
        return space_needed(self.disk, self.space, Amount(self.reserve.bytes + extra, self.reserve.inodes))

    def plan(self, extra: int = 0) -> SpacePlan:
        """`extra` bytes are wanted for exports and guarded copies, which matter more than surplus saves."""
        needed = self.needed(extra) if self.is_known else Amount()
        is_pressed = max(needed) > 0
        wards = [ward for ward in self.wards if ward.role == "owner" or ward.preview]
        return plan_space(
            [each for ward in wards for each in ward.surplus if is_pressed or not each.waits_for_need], needed
        )


def group(roster: Roster) -> dict[PoolKey, Pool]:
    pools: dict[PoolKey, Pool] = {}
    for root, entry in roster.policies.items():
        if not (listing := roster.tree.listings[root]).error:
            pools.setdefault((listing.device, entry.disk), Pool(entry.disk)).roots.append(root)
    now, watched = time.time(), set(pools)
    reserved: dict[int, list[Amount]] = defaultdict(list)
    for ward in roster.wards.values():
        device, disk = ward.run.listing.device, ward.policy.disk
        pool = pools.setdefault((device, disk), Pool(disk))
        pool.wards.append(ward)
        if (device, disk) not in watched:
            pool.roots.append(ward.run.path)  # a filesystem that is mounted below a watched path
        reserved[device] += [pace.next_save for pace in ward.paces.values() if pace.live_until > now]
    for (device, _), pool in pools.items():
        pool.reserve = Amount(
            sum(each.bytes for each in reserved[device]), sum(each.inodes for each in reserved[device])
        )
    return pools
