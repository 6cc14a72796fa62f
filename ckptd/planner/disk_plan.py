"""The plan for one disk: which surplus goes now, and which copies there is room for."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from ckptd.model.checkpoint import Checkpoint
from ckptd.model.tasks import Archive, Export, Guard, MirrorTask, Sync, Task, TaskId
from ckptd.planner.attempts import Attempts, lock_id, mirror_id
from ckptd.planner.copies import Discard
from ckptd.planner.inputs import DiskSnapshot, RunTotals
from ckptd.planner.run_plan import RunPlan
from ckptd.retention.space import Amount, Deletion, Surplus, plan_space, room_left, space_needed

# Surplus may wait for days once it is archived. After this long, the archive is checked again.
_ARCHIVE_TRUSTED_S = 300.0
# Room is ample if this many more saves of each live series fit, and this share of the disk besides.
_AMPLE_SAVES, _AMPLE_SHARE = 10, 0.02


@dataclass(frozen=True)
class DiskPlan:
    """The plan for one disk. A dry run shows `deletions`, of which some may wait, as for their archive."""

    disk: DiskSnapshot
    runs: tuple[RunPlan, ...]
    reserve: Amount  # the next checkpoint of every live series on the filesystem
    deletions: tuple[Deletion, ...]
    due_deletions: tuple[Deletion, ...]
    discards: tuple[Discard, ...]
    tasks: tuple[Task, ...]  # those that may start now
    guards_without_room: tuple[Guard, ...]
    is_stalled: bool
    short_now: Amount  # the room that is still lacking after these deletions
    missing: Amount  # the part of `short_now` that no later plan will free either

    @property
    def totals(self) -> list[RunTotals]:
        return [*(run.totals for run in self.runs), *self.disk.unloaded]

    @property
    def has_ample_room(self) -> bool:
        """Whether it is far from its thresholds, so that the plan depends on no unloaded run's surplus."""
        usage, limits = self.disk.usage, self.disk.key.limits
        if not usage:
            return False
        copies = sum(task.bytes_needed for run in self.runs for task in run.tasks)
        size = min(usage.total, limits.budget or usage.total)
        margin = Amount(
            _AMPLE_SAVES * self.reserve.bytes + 2 * copies + int(_AMPLE_SHARE * size),
            _AMPLE_SAVES * self.reserve.inodes + int(_AMPLE_SHARE * usage.total_inodes),
        )
        return max(space_needed(limits, usage, margin)) <= 0


def plan_disk(
    disk: DiskSnapshot,
    runs: tuple[RunPlan, ...],
    reserve: Amount,
    attempts: Attempts,
    running: Collection[TaskId],
    now: float,
) -> DiskPlan:
    stall = disk.stall
    is_stalled = bool(
        stall and now < stall.until and not stall.has_come_back(disk.free_plus_checkpoint_bytes)
    )
    needed = space_needed(disk.key.limits, disk.usage, reserve) if disk.usage else Amount()
    free = disk.usage.free - reserve.bytes if disk.usage else 0
    room = room_left(disk.key.limits, disk.usage) - reserve.bytes if disk.usage else 0
    owned = [run for run in runs if run.run.role == "owner" and run.snapshot.path not in disk.paused]
    tasks = [
        _with_margin(task, attempts)
        for run in runs
        for task in run.tasks
        if task.id not in running and _may_start(task, attempts, now)
        if not (isinstance(task, Sync) and task.deletions and task.run in disk.paused)
    ]
    discards = [each for run in owned for each in run.unwanted]
    lacking = Amount(needed.bytes - sum(each.bytes for each in discards), needed.inodes)

    is_pressed = max(lacking.bytes + sum(task.bytes_needed for task in tasks), lacking.inodes) > 0
    surplus = [
        each
        for run in owned
        for each in run.surplus
        if (not each.waits_for_need or (is_pressed and not is_stalled)) and _may_go(each, attempts, now)
    ]
    deletions = _make_room(surplus, lacking, tasks, free)
    if any(each.surplus.awaits_mirror for each in deletions):  # an export is not worth that
        deletions = _make_room(surplus, lacking, [each for each in tasks if isinstance(each, Guard)], free)
    left = plan_space(surplus, lacking).missing if max(lacking) > 0 else Amount()
    missing = _still_missing(runs, left)
    expendable = [each for run in owned for each in run.expendable]
    if expendable and any(each.surplus.awaits_mirror for each in deletions):
        deletions = tuple(each for each in deletions if not each.surplus.awaits_mirror)
        discards += expendable  # they can be made again, and the next plan sees whether that was enough
    elif missing.bytes and not deletions:
        discards += expendable
    missing = Amount(max(0, missing.bytes - sum(each.bytes for each in expendable)), missing.inodes)
    tasks += _archives_to_check(runs, deletions, attempts, running, now)
    fitting = tuple(_that_fit(tasks, spare=-needed.bytes, free=free, room=room))
    guards = [] if deletions or discards else [task for task in tasks if isinstance(task, Guard)]
    without_room = tuple(task for task in guards if task not in fitting)
    if disk.usage and not (deletions or discards):
        copies = [each for run in owned for each in run.spare_copies if _may_go(each, attempts, now)]
        deletions = _giving_way(copies, room, without_room)
    return DiskPlan(
        disk=disk,
        runs=runs,
        reserve=reserve,
        deletions=deletions,
        due_deletions=tuple(each for each in deletions if _is_due(each.surplus, attempts, now)),
        discards=tuple(each for each in discards if attempts.is_due(lock_id(each.run), now)),
        tasks=fitting,
        guards_without_room=() if deletions else without_room,
        is_stalled=is_stalled,
        short_now=left,
        missing=missing,
    )


def _may_start(task: Task, attempts: Attempts, now: float) -> bool:
    if isinstance(task, MirrorTask) and not attempts.is_due(mirror_id(task.run), now):
        return False
    return attempts.is_due(task.id, now) and not (
        isinstance(task, Archive) and attempts.has_succeeded(task.id)
    )


def _with_margin(task: Task, attempts: Attempts) -> Task:
    """Double the room needed by an export that was made and then dropped.

    Its estimate counts only the tensors, so with no margin it could be made and dropped again.
    """
    was_dropped = isinstance(task, Export) and attempts.has_succeeded(task.id)
    return replace(task, bytes_needed=2 * task.bytes_needed) if was_dropped else task


def _archive_id(surplus: Surplus) -> TaskId:
    return TaskId.of(Archive.kind, surplus.checkpoint.candidate)


def _archives_to_check(
    runs: tuple[RunPlan, ...],
    deletions: tuple[Deletion, ...],
    attempts: Attempts,
    running: Collection[TaskId],
    now: float,
) -> list[Task]:
    """Return the archive tasks of these deletions that succeeded too long ago. Repeating one is quick."""
    ids = (_archive_id(each.surplus) for each in deletions if each.surplus.needs_archive)
    old = {each for each in ids if attempts.has_succeeded(each) and not _is_archived(each, attempts, now)}
    return [task for run in runs if old for task in run.tasks if task.id in old and task.id not in running]


def _is_archived(archive: TaskId, attempts: Attempts, now: float) -> bool:
    return attempts.has_succeeded(archive, since=now - _ARCHIVE_TRUSTED_S)


def _work_of(surplus: Surplus) -> tuple[TaskId, TaskId]:
    return surplus.deletion_id, lock_id(surplus.checkpoint.candidate.run)


def _may_go(surplus: Surplus, attempts: Attempts, now: float) -> bool:
    """Whether the plan may count on it. Other surplus pays for one that cannot be archived or deleted."""
    if surplus.needs_archive and attempts.has_failed(_archive_id(surplus)):
        return False
    return not any(attempts.is_blocked(work, now) for work in _work_of(surplus))


def _is_due(surplus: Surplus, attempts: Attempts, now: float) -> bool:
    is_archived = not surplus.needs_archive or _is_archived(_archive_id(surplus), attempts, now)
    return is_archived and all(attempts.is_due(work, now) for work in _work_of(surplus))


def _make_room(surplus: list[Surplus], lacking: Amount, tasks: list[Task], free: int) -> tuple[Deletion, ...]:
    """Plan deletions for the threshold and for the copies too, but never for a copy that still cannot fit."""
    guards = [task.bytes_needed for task in tasks if isinstance(task, Guard)]
    for extra in (sum(task.bytes_needed for task in tasks), sum(guards)):
        plan = plan_space(surplus, Amount(lacking.bytes + extra, lacking.inodes))
        if plan.missing.bytes <= 0 or not extra:
            return plan.deletions
    made_anyway = sum(size for size in guards if size <= free)
    return plan_space(surplus, Amount(lacking.bytes + made_anyway, lacking.inodes)).deletions


def _giving_way(copies: list[Surplus], room: int, without_room: Sequence[Guard]) -> tuple[Deletion, ...]:
    """Return the guard copies that go for the next saves, or else the old ones that go for a new copy."""
    if room < 0:
        return plan_space(copies, Amount(-room)).deletions
    for guard in without_room:
        old = [each for each in copies if _is_earlier_version(each.checkpoint, guard)]
        if (plan := plan_space(old, Amount(guard.bytes_needed - room))).missing.bytes <= 0:
            return plan.deletions
    return ()


def _is_earlier_version(copy: Checkpoint, guard: Guard) -> bool:
    is_of_its_series = (
        copy.candidate.run == guard.run and copy.candidate.name.series == guard.candidate.name.series
    )
    return is_of_its_series and (not copy.has_fixed_name or copy.names[0] == guard.candidate.entries[0])


def _that_fit(tasks: list[Task], spare: int, free: int, room: int) -> Iterator[Task]:
    """Yield the tasks that there is room for. `spare` is the room above the threshold."""
    for task in tasks:
        # A guard copy may become the last good checkpoint, so it may dip below the threshold.
        limit = (room if task.is_automatic else free) if isinstance(task, Guard) else spare
        if not task.bytes_needed or task.bytes_needed <= limit:
            spare, free, room = (each - task.bytes_needed for each in (spare, free, room))
            yield task


def _still_missing(runs: tuple[RunPlan, ...], missing: Amount) -> Amount:
    """Take from `missing` what will come free once checkpoints have been read and have settled."""
    if max(missing) <= 0:
        return Amount()
    coming = [each for run in runs for each in run.soon_surplus]
    coming += [each.checkpoint for run in runs if run.run.role == "follower" for each in run.surplus]
    footprints = [each.candidate.footprint for each in coming]
    # A checkpoint that is about to be replaced may still be linked from its own guard copy.
    size = sum(each.bytes + sum(link.bytes for link in each.shared) for each in footprints)
    inodes = sum(each.inodes for each in footprints)
    return Amount(max(0, missing.bytes - size), max(0, missing.inodes - inodes))
