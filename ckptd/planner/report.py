"""A plan as the status file tells it: each disk, each run, and every problem."""

from collections import Counter

from ckptd.model.files import DiskUsage
from ckptd.model.own_files import PAUSE_FILE
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.status import Report, VolumeStatus
from ckptd.model.tasks import Guard
from ckptd.planner.disk_plan import DiskPlan
from ckptd.planner.plan import Plan
from ckptd.planner.stalls import stall_problems
from ckptd.retention.space import room_left
from ckptd.units import format_size

# With this many unverified checkpoints in one series, reading has fallen behind.
_BACKLOG = 3


def build_report(plan: Plan) -> Report:
    runs = [plan.runs[path] for path in sorted(plan.runs)]
    totals = sorted(
        (run_totals for disk in plan.disks for run_totals in disk.totals),
        key=lambda run_totals: run_totals.path.parts,
    )
    disk_problems = list(filter(None, (disk_problem(disk) or _backlog_problem(disk) for disk in plan.disks)))
    disk_problems += [_no_room_for(guard) for disk in plan.disks for guard in disk.guards_without_room]
    # By the last full scan, so that a save which another host has made meanwhile cannot be missed.
    now = plan.snapshot.scanned_at
    stalled = [run.run for run in runs if run.stalls_at <= now]
    run_problems = [problem for run in runs for problem in run.problems]
    run_problems += stall_problems(stalled, totals, now)
    return Report(
        ready=all(run.is_ready for run in runs),
        volumes=tuple(_disk_status(disk, plan.snapshot.scanned_at) for disk in plan.disks),
        runs=tuple(run_totals.status for run_totals in totals if run_totals.status.states),
        problems=(*plan.snapshot.problems, *disk_problems, *run_problems),
    )


def is_blocked(plan: Plan) -> bool:
    """Whether a disk threshold cannot be met."""
    return any(max(disk.missing) > 0 and disk.disk.key.limits.has_threshold for disk in plan.disks)


def disk_problem(plan: DiskPlan) -> Problem | None:
    disk, missing = plan.disk, plan.missing
    if max(missing) <= 0:
        return None
    lack = format_size(missing.bytes) if missing.bytes > 0 else f"{missing.inodes} inodes"
    goal = "the disk threshold and the next saves" if disk.key.limits.has_threshold else "the next saves"
    short, path = f"{lack} short of {goal}", str(disk.path)
    pause_files = (disk.paused.get(run.snapshot.path) for run in plan.runs if run.surplus or run.trash)
    if paused := next(filter(None, pause_files), None):
        fix = f"{'remove' if paused.name == PAUSE_FILE else 'correct'} {paused}"
        return Problem(ProblemCode.DISK_BLOCKED, path, f"{short} while paused", fix)
    if disk.stall and plan.is_stalled:
        message = f"{short}; deleting {format_size(disk.stall.promised)} gave no space back"
        fix = "empty the filesystem's bin or snapshots, or close programs that hold deleted files"
        return Problem(ProblemCode.SPACE_NOT_RETURNED, path, message, fix)
    message = f"{short} ({format_size(plan.reserve.bytes)}); saves hold {_what_holds_the_bytes(plan)}"
    return Problem(
        ProblemCode.DISK_BLOCKED,
        path,
        message,
        "lower the keep counts, unpin saves, remove other files, or add space",
    )


def _backlog_problem(plan: DiskPlan) -> Problem | None:
    """Report room that is lacking only because checkpoints arrive faster than they are verified."""
    if max(plan.short_now) <= 0:
        return None
    every = (series for run in plan.runs for series in run.snapshot.series)
    unread = [sum(save.needs_verifying for save in series.checkpoints) for series in every]
    if max(unread, default=0) < _BACKLOG:
        return None
    lack = format_size(max(0, plan.short_now.bytes))
    message = f"{lack} short of room while {sum(unread)} saves wait to be verified"
    fix = "if this lasts, raise read_limit or save less often; only a verified save lets earlier ones go"
    return Problem(ProblemCode.BACKLOG, str(plan.disk.path), message, fix)


def _no_room_for(guard: Guard) -> Problem:
    path = guard.candidate.run / guard.candidate.entries[0]
    message = (
        f"there is no room for its guard copy of {format_size(guard.bytes_needed)} beside the next saves"
    )
    return Problem(ProblemCode.GUARD_FAILED, str(path), message, "the save itself is unharmed; make room")


def _what_holds_the_bytes(plan: DiskPlan) -> str:
    sizes: Counter[str] = Counter()
    leaving = {deletion.checkpoint for deletion in plan.deletions}
    for run in plan.runs:
        for key, checkpoint in run.snapshot.checkpoints.items():
            if checkpoint in leaving:
                continue
            reasons = (
                *(hold.reason for hold in checkpoint.holds),
                *(reason.code.value for reason in run.reasons[key]),
            )
            sizes[next(iter(reasons), "surplus that cannot be deleted yet")] += checkpoint.size
    return ", ".join(f"{format_size(size)} ({reason})" for reason, size in sizes.most_common(4)) or "nothing"


def _disk_status(plan: DiskPlan, scanned_at: float) -> VolumeStatus:
    disk, budget = plan.disk, plan.disk.key.limits.budget
    usage = disk.usage or DiskUsage(0, 0)
    reclaimable = sum(totals.reclaimable for totals in plan.totals)
    room, trash = room_left(disk.key.limits, usage), [size for totals in plan.totals for size in totals.trash]
    growth = sum(totals.growth for totals in plan.totals)
    return VolumeStatus(
        path=str(disk.path),
        filesystem=disk.filesystem,
        total=usage.total,
        free=usage.free,
        reserved=plan.reserve.bytes,
        reclaimable=reclaimable,
        missing=plan.missing.bytes,
        budget=budget,
        budget_used=None if budget is None else usage.used_by_runs,
        next_save_fits=room >= plan.reserve.bytes,
        full_in_s=round(max(0, room + reclaimable + sum(trash)) / growth) if growth else None,
        paused=disk.path in disk.paused,
        last_scan=scanned_at,
        deleted=0,
        deleted_bytes=0,
        trash_saves=len(trash),
        trash_bytes=sum(trash),
    )
