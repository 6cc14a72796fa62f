"""The plan for one disk: which surplus goes now, and which copies there is room for."""

from collections.abc import Collection
from itertools import zip_longest

from msgspec import Struct

from ckptd.model.structs import replace
from ckptd.model.tasks import Archive, Export, Guard, MirrorTask, Sync, Task, TaskId
from ckptd.planner.attempts import Attempts, lock_id, mirror_id
from ckptd.planner.copies import Discard
from ckptd.planner.inputs import DiskSnapshot, RunTotals
from ckptd.planner.room import Margins, Spare, giving_way, make_room, nearly_full_at, that_fit
from ckptd.planner.run_plan import RunPlan
from ckptd.retention.space import Amount, Deletion, Surplus, room_left, space_needed

# Surplus may wait for days once it is archived. After this long, the archive is checked again.
_ARCHIVE_TRUSTED_S = 300.0
# Room is ample if this many more saves of each live series fit, and this share of the disk besides.
_AMPLE_SAVES, _AMPLE_SHARE = 10, 0.02


class DiskPlan(Struct, frozen=True):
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
        has_trash = any(totals.trash for totals in self.totals)
        is_crowded = has_trash and usage.free < nearly_full_at(usage, self.reserve)
        return max(space_needed(limits, usage, margin)) <= 0 and not is_crowded


def plan_disk(
    disk: DiskSnapshot,
    runs: tuple[RunPlan, ...],
    reserve: Amount,
    attempts: Attempts,
    running: Collection[TaskId],
    now: float,
) -> DiskPlan:
    stall, limits = disk.stall, disk.key.limits
    is_stalled = bool(
        stall and now < stall.until and not stall.has_come_back(disk.free_plus_checkpoint_bytes)
    )
    needed, margins = Amount(), Margins(0, 0, 0, 0)
    if usage := disk.usage:
        needed = space_needed(limits, usage, reserve)
        margins = Margins(
            above_threshold=-needed.bytes,
            above_next_saves=usage.free - reserve.bytes,
            within_quota=room_left(limits, usage) - reserve.bytes,
            above_nearly_full=usage.free - nearly_full_at(usage, reserve),
        )
    owned = [run for run in runs if run.run.role == "owner" and run.snapshot.path not in disk.paused]
    tasks = [
        _with_margin(task, attempts)
        for run in runs
        for task in run.tasks
        if task.id not in running and _may_start(task, attempts, now)
        if not (isinstance(task, Sync) and task.deletions and task.run in disk.paused)
    ]
    guards = [task for task in tasks if isinstance(task, Guard)]
    is_pressed = max(needed.bytes + sum(task.bytes_needed for task in guards), needed.inodes) > 0
    spare = Spare(
        unwanted=[discard for run in owned for discard in run.unwanted],
        # Each run gives up one save in turn.
        trash=[discard for turn in zip_longest(*(run.trash for run in owned)) for discard in turn if discard],
        exports=[discard for run in owned for discard in run.expendable],
        surplus=[
            surplus
            for run in owned
            for surplus in run.surplus
            if (not surplus.waits_for_need or (is_pressed and not is_stalled))
            and _may_go(surplus, attempts, now)
        ],
    )
    discards, deletions, short = make_room(spare, needed, margins, guards)
    tasks += _archives_to_check(runs, deletions, attempts, running, now)
    fitting = tuple(that_fit(tasks, margins))
    without_room = tuple(task for task in guards if task not in fitting)
    if usage and not (deletions or discards):
        copies = [surplus for run in owned for surplus in run.spare_copies if _may_go(surplus, attempts, now)]
        deletions = giving_way(copies, margins.within_quota, without_room)
    return DiskPlan(
        disk=disk,
        runs=runs,
        reserve=reserve,
        deletions=deletions,
        due_deletions=tuple(deletion for deletion in deletions if _is_due(deletion.surplus, attempts, now)),
        discards=tuple(discard for discard in discards if attempts.is_due(lock_id(discard.run), now)),
        tasks=fitting,
        guards_without_room=() if deletions or discards else without_room,
        is_stalled=is_stalled,
        short_now=short,
        missing=_still_missing(runs, short),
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
    ids = (_archive_id(deletion.surplus) for deletion in deletions if deletion.surplus.needs_archive)
    old = {
        task_id
        for task_id in ids
        if attempts.has_succeeded(task_id) and not _is_archived(task_id, attempts, now)
    }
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


def _still_missing(runs: tuple[RunPlan, ...], missing: Amount) -> Amount:
    """Take from `missing` what will come free once checkpoints have been read and have settled."""
    if max(missing) <= 0:
        return Amount()
    coming = [save for run in runs for save in run.soon_deleted]
    coming += [surplus.checkpoint for run in runs if run.run.role == "follower" for surplus in run.surplus]
    footprints = [save.candidate.footprint for save in coming]
    # A checkpoint that is about to be replaced may still be linked from its own guard copy.
    size = sum(footprint.bytes + sum(link.bytes for link in footprint.shared) for footprint in footprints)
    inodes = sum(footprint.inodes for footprint in footprints)
    return Amount(max(0, missing.bytes - size), max(0, missing.inodes - inodes))
