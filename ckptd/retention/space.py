"""How much room a disk needs, and which surplus saves pay for it."""

import heapq
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ckptd.config.settings import Disk
from ckptd.history.changes import RECENT_WRITES
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.files import DiskUsage, Footprint
from ckptd.model.findings import State
from ckptd.model.tasks import TaskId

_MOST_STUCK = 0.75
_INTERVALS_TO_WAIT = 3
_LIVE_AT_LEAST_S = 3600.0
_LIVE_AFTER_FIRST_SAVE_S = 86400.0


class Amount(NamedTuple):
    """An amount of room on a disk."""

    bytes: int = 0
    inodes: int = 0


class SaveRate(Struct, frozen=True):
    """What a series' recent saves say about its next one."""

    next_save: Amount
    interval: float | None
    patience: float  # how long after a save the next is expected at the latest
    live_until: float


class Surplus(Struct, frozen=True):
    """A checkpoint that nothing keeps. With `waits_for_need`, it stays until its room is needed."""

    checkpoint: Checkpoint
    waits_for_need: bool
    needs_archive: bool = False
    awaits_mirror: bool = False  # the mirror still wants it
    to_trash: bool = False
    gives_way: bool = False  # a guard copy that is wanted, but not at the price of a failed save

    @property
    def deletion_id(self) -> TaskId:
        return TaskId.of("delete", self.checkpoint.candidate)


class Deletion(Struct, frozen=True):
    """A surplus checkpoint that is to go, and the bytes that this frees."""

    surplus: Surplus
    frees: int

    @property
    def checkpoint(self) -> Checkpoint:
        return self.surplus.checkpoint


class SpacePlan(Struct, frozen=True):
    """The deletions that make room."""

    deletions: tuple[Deletion, ...]
    missing: Amount  # what is still lacking once the deletions are done


def save_rate(series: Series) -> SaveRate | None:
    """Estimate the size of the next checkpoint, the time between them, and how long to expect another."""
    own = series.at(Location.RUN)
    whole = [save for save in own if save.state not in (State.WRITING, State.INCOMPLETE)]
    recent = [save for save in whole if not save.has_fixed_name][:RECENT_WRITES]
    # A fixed name is rewritten too, and where that is done by rename it needs its size once more.
    groups = [recent, [save for save in whole if save.has_fixed_name]]
    if not whole:
        return None
    size = sum(max((max(c.size, c.candidate.footprint.bytes) for c in group), default=0) for group in groups)
    inodes = sum(
        max((c.candidate.footprint.inodes + len(c.candidate.footprint.shared) for c in group), default=0)
        for group in groups
    )
    under_way = sum(save.candidate.footprint.bytes for save in own if save.state is State.WRITING)
    times = sorted({*(save.written for save in recent), *series.recent_writes})[-RECENT_WRITES:]
    gaps = [later - earlier for earlier, later in pairwise(times)]
    interval = statistics.median_low(gaps) if gaps else None
    patience = max(_INTERVALS_TO_WAIT * max(gaps), _LIVE_AT_LEAST_S) if gaps else _LIVE_AFTER_FIRST_SAVE_S
    live_until = max(save.written for save in own) + patience
    return SaveRate(Amount(max(0, size - under_way), inodes), interval, patience, live_until)


def room_left(disk: Disk, space: DiskUsage) -> int:
    """Return the bytes that can be written before a save fails. A budget stands for a quota."""
    return space.free if disk.budget is None else min(space.free, disk.budget - space.used_by_runs)


def space_needed(disk: Disk, space: DiskUsage, reserve: Amount) -> Amount:
    """What must be freed for the thresholds to hold once `reserve` is written. Negative is room to spare."""
    lacking = [reserve.bytes - space.free]
    if disk.min_free:
        lacking.append(disk.min_free.of(space.total) + reserve.bytes - space.free)
    if disk.budget is not None:
        lacking.append(space.used_by_runs + reserve.bytes - disk.budget)
    floor = disk.min_free_inodes.of(space.total_inodes) if disk.min_free_inodes else 0
    return Amount(max(lacking), floor + reserve.inodes - space.free_inodes if space.total_inodes else 0)


def plan_space(surplus: Sequence[Surplus], needed: Amount) -> SpacePlan:
    """Choose what to delete to free `needed`. The order is fixed, so more free space never deletes more."""
    links: Counter[int] = Counter(
        shared.inode for spare in surplus for shared in spare.checkpoint.candidate.footprint.shared
    )

    def is_worthwhile(footprint: Footprint) -> bool:
        """Deleting a name whose blocks another name keeps would lose history and gain next to nothing."""
        stuck = sum(link.bytes for link in footprint.shared if links[link.inode] < link.links)
        return stuck <= _MOST_STUCK * (footprint.bytes + sum(link.bytes for link in footprint.shared))

    at_once = [spare for spare in surplus if not spare.waits_for_need]
    worthwhile = [
        spare
        for spare in surplus
        if spare.waits_for_need and is_worthwhile(spare.checkpoint.candidate.footprint)
    ]
    gone: Counter[int] = Counter()
    deletions = []
    missing_bytes, missing_inodes = needed
    in_order = sorted(_in_fair_order(worthwhile), key=_worth)
    for spare in (*at_once, *in_order):
        if spare.waits_for_need and missing_bytes <= 0 and missing_inodes <= 0:
            break
        footprint = spare.checkpoint.candidate.footprint
        last_links = []
        for link in footprint.shared:
            gone[link.inode] += 1
            last_links += [link] if gone[link.inode] == link.links else []
        frees = footprint.bytes + sum(link.bytes for link in last_links)
        deletions.append(Deletion(spare, frees))
        missing_bytes, missing_inodes = (
            missing_bytes - frees,
            missing_inodes - footprint.inodes - len(last_links),
        )
    return SpacePlan(tuple(deletions), Amount(missing_bytes, missing_inodes))


def _worth(surplus: Surplus) -> int:
    """Bad saves go first, then copies that only wait for a mirror, and last the saves that do."""
    if surplus.checkpoint.location is Location.GUARD:
        return 1
    return 3 if surplus.awaits_mirror else 2 if surplus.checkpoint.may_be_usable else 0


def _in_fair_order(surplus: list[Surplus]) -> Iterator[Surplus]:
    """Bad saves first. Then always the oldest save of the run that has the most history to spare."""
    yield from (spare for spare in surplus if not spare.checkpoint.may_be_usable)
    by_run: dict[Path, list[Surplus]] = {}
    for spare in sorted(surplus, key=lambda spare: (spare.checkpoint.sequence, spare.checkpoint.position)):
        if spare.checkpoint.may_be_usable:
            by_run.setdefault(spare.checkpoint.candidate.run, []).append(spare)
    queue = [(-sum(spare.checkpoint.size for spare in spares), run, 0) for run, spares in by_run.items()]
    heapq.heapify(queue)
    while queue:
        minus_bytes, run, index = heapq.heappop(queue)
        yield by_run[run][index]
        if index + 1 < len(by_run[run]):
            heapq.heappush(queue, (minus_bytes + by_run[run][index].checkpoint.size, run, index + 1))
