"""What the planner is given: the snapshots of a volume's runs, with their policies and their disks."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ckptd.config.settings import Disk
from ckptd.model.files import DiskUsage, PassedOver
from ckptd.model.launch import Launch
from ckptd.model.problems import Problem
from ckptd.model.status import RunStatus
from ckptd.retention.space import SaveRate
from ckptd.retention.watched_run import WatchedRun


class Stall(Struct, frozen=True):
    """Deletions gave no space back, so no more are made for room until `until` or until it shows up."""

    promised: int
    free_plus_checkpoint_bytes: int  # before those deletions
    pause: float
    until: float

    def has_come_back(self, free_plus_checkpoint_bytes: int) -> bool:
        return free_plus_checkpoint_bytes >= self.free_plus_checkpoint_bytes - 0.75 * self.promised


class DiskKey(NamedTuple):
    """Runs that share a filesystem and its thresholds share one plan for room."""

    device: int
    limits: Disk


class RunTotals(Struct, frozen=True):
    """What the report, and the plan for a disk that has room, take from one run's plan."""

    path: Path
    launch: Launch
    status: RunStatus
    rates: tuple[SaveRate, ...]
    growth: float  # bytes a second that no rule will give up again
    reclaimable: int
    trash: tuple[int, ...]  # the size of each save in it
    last_save: float


class DiskSnapshot(Struct, frozen=True):
    """The runs under one `DiskKey`, and how full their filesystem is."""

    key: DiskKey
    path: Path
    filesystem: str
    usage: DiskUsage | None  # None if it cannot be measured
    runs: tuple[WatchedRun, ...]
    # By folder, the pause file or faulty `.ckptd.yaml` that stops deletion in it.
    paused: Mapping[Path, Path] = {}
    stall: Stall | None = None
    unloaded: tuple[RunTotals, ...] = ()  # quiet runs, which are not among `runs`

    @property
    def free_plus_checkpoint_bytes(self) -> int:
        """Free space plus the checkpoints' own. Only a deletion that gives no space back lowers this sum."""
        every = (series for run in self.runs for series in run.snapshot.series)
        footprints = [
            c.candidate.footprint for series in every for c in (*series.checkpoints, *series.duplicates)
        ]
        linked = {link.inode: link.bytes for footprint in footprints for link in footprint.shared}
        own = sum(footprint.bytes for footprint in footprints) + sum(linked.values())
        own += sum(trashed.bytes for run in self.runs for trashed in run.snapshot.trash)
        return (self.usage.free if self.usage else 0) + own


class VolumeSnapshot(Struct, frozen=True):
    """Everything under the watched paths that one thread looks after."""

    disks: tuple[DiskSnapshot, ...]
    scanned_at: float  # when the last full scan began
    problems: tuple[Problem, ...] = ()
    passed_over: tuple[PassedOver, ...] = ()
