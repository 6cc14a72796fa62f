"""From a pool to its line in the status file, and to the problem if it lacks room."""

import time
from collections import Counter

from ckptd.daemon.pools import Pool
from ckptd.daemon.pruning import Pruner
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.status import VolumeStatus
from ckptd.retention.forecast import lasting_growth
from ckptd.retention.space import Amount
from ckptd.store.deletion import pause_file
from ckptd.store.volumes import Mount
from ckptd.units import format_size


def missing_after_pruning(pool: Pool, pruner: Pruner) -> Amount:
    plan = pool.plan()
    frees = sum(each.frees for each in pruner.possible(pool, plan))
    return shortfall(pool, Amount(pool.needed().bytes - frees, plan.missing.inodes))


def shortfall(pool: Pool, missing: Amount) -> Amount:
    """Of what is `missing` now, the part that will not come free by itself."""
    if max(missing) <= 0 or not pool.is_known:
        return Amount()
    every = [series.checkpoints for ward in pool.wards if ward.role != "follower" for series in ward.series]
    if any(_is_unknown(saves) for saves in every):
        return Amount()
    coming = [each for ward in pool.wards for each in ward.provisional(and_verified=True)]
    coming += [each.checkpoint for ward in pool.wards if not ward.failed for each in ward.unarchived]
    coming += [each.checkpoint for ward in pool.wards if ward.role == "follower" for each in ward.surplus]
    size, inodes = (
        sum(c.candidate.footprint.bytes for c in coming),
        sum(c.candidate.footprint.inodes for c in coming),
    )
    return Amount(max(0, missing.bytes - size), max(0, missing.inodes - inodes))


def _is_unknown(saves: tuple[Checkpoint, ...]) -> bool:
    awaits_its_first = not any(each.usable for each in saves) and any(each.may_be_usable for each in saves)
    return awaits_its_first or not all(each.probed for each in saves)


def volume_status(
    pool: Pool, mount: Mount, pruner: Pruner, missing: Amount, last_scan: float
) -> VolumeStatus:
    now, space, budget = time.time(), pool.space, pool.disk.budget
    paused = pause_file(pool.path) is not None
    reclaimable = sum(
        each.checkpoint.candidate.footprint.bytes for ward in pool.wards for each in ward.surplus
    )
    room = min(space.free, budget - space.used_by_runs if budget is not None else space.free)
    growth = sum(
        lasting_growth(series, pace, ward.policy)
        for ward in pool.wards
        for series in ward.series
        if (pace := ward.paces.get(series.name)) and pace.live_until > now
    )
    return VolumeStatus(
        str(pool.path),
        mount.kind,
        space.total,
        space.free,
        pool.reserve.bytes,
        reclaimable,
        missing.bytes,
        budget,
        space.used_by_runs if budget is not None else None,
        room >= pool.reserve.bytes,
        round(max(0, room + reclaimable) / growth) if growth else None,
        paused,
        last_scan,
        pruner.deleted,
        pruner.freed,
    )


def disk_problem(pool: Pool, pruner: Pruner, missing: Amount) -> Problem | None:
    if max(missing) <= 0:
        return None
    lack = format_size(missing.bytes) if missing.bytes > 0 else f"{missing.inodes} inodes"
    goal = "the disk threshold and the next saves" if pool.disk.has_threshold else "the next saves"
    if paused := next(filter(None, (pause_file(ward.run.path) for ward in pool.wards if ward.surplus)), None):
        return Problem(
            ProblemCode.DISK_BLOCKED,
            str(pool.path),
            f"{lack} short of {goal} while paused",
            f"remove {paused}",
        )
    if pruner.stall and not pruner.stall.is_over(pool):
        message = f"{lack} short of {goal}; deleting {format_size(pruner.stall.promised)} gave no space back"
        fix = "empty the filesystem's bin or snapshots, or close programs that hold deleted files"
        return Problem(ProblemCode.SPACE_NOT_RETURNED, str(pool.path), message, fix)
    holders: Counter[str] = Counter()
    for ward in pool.wards:
        for key, checkpoint in ward.checkpoints.items():
            reason = next(iter((*checkpoint.holds, *ward.reasons[key])), "surplus that cannot go")
            holders[reason.split()[0] if reason.startswith(("latest", "best")) else reason] += checkpoint.size
    held = (
        ", ".join(f"{format_size(size)} ({reason})" for reason, size in holders.most_common(4)) or "nothing"
    )
    message = f"{lack} short of {goal} ({format_size(pool.reserve.bytes)}); checkpoints hold {held}"
    return Problem(
        ProblemCode.DISK_BLOCKED,
        str(pool.path),
        message,
        "keep fewer, unpin, remove other files, or add space",
    )
