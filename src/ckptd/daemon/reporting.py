"""From wards and pools to their lines in the status file."""

import errno
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ckptd.daemon.pools import Pool
from ckptd.daemon.pruning import Pruner
from ckptd.daemon.status import RunStatus, SeriesStatus, VolumeStatus
from ckptd.daemon.ward import Ward
from ckptd.history.choice import best, by_recency, main_series, newest_good, ranking_metrics, resume_point
from ckptd.model import Checkpoint, Problem, Series, State
from ckptd.retention.outlook import lasting_growth
from ckptd.retention.room import Amount
from ckptd.store.deletion import pause_file
from ckptd.store.volumes import Mount
from ckptd.survey.tree import Tree
from ckptd.units import format_size


def run_status(ward: Ward) -> RunStatus:
    series = {each.name: _series_status(ward, each) for each in ward.series}
    main = [series[each.name] for each in main_series(ward.series)]
    resume, top = (main[0].resume, main[0].best) if len(main) == 1 else (None, None)
    states = Counter(
        "quarantined" if each.quarantined else str(each.state) for each in ward.checkpoints.values()
    )
    size = sum(each.size for each in ward.checkpoints.values())
    backlog = states[State.UNVERIFIED]
    return RunStatus(
        str(ward.run.path), ward.role, resume, top, backlog, size, dict(states), tuple(series.values())
    )


def _series_status(ward: Ward, series: Series) -> SeriesStatus:
    resume, top, newest = resume_point(series), best(series, ward.run.view.metrics), newest_good(series)
    metric = next(iter(ranking_metrics(series, ward.run.view.metrics)), None)
    pace = ward.paces.get(series.name)
    return SeriesStatus(
        series.name,
        resume.path if resume else None,
        resume.step if resume else None,
        top.path if top else None,
        str(metric) if metric else None,
        metric.score(top.metrics) if metric and top else None,
        newest.written if newest else None,
        pace.interval if pace else None,
        bool(pace and pace.live_until > time.time()),
    )


def knows_its_resume_points(ward: Ward) -> bool:
    for series in ward.series if ward.role != "follower" else ():
        first = next(
            (c for c in by_recency(series) if c.may_be_usable and (c.resumable or not c.probed)), None
        )
        if first and first.state is State.UNVERIFIED:
            return False
    return True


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
    size, inodes = sum(c.footprint.bytes for c in coming), sum(c.footprint.inodes for c in coming)
    return Amount(max(0, missing.bytes - size), max(0, missing.inodes - inodes))


def _is_unknown(saves: tuple[Checkpoint, ...]) -> bool:
    awaits_its_first = not any(each.usable for each in saves) and any(each.may_be_usable for each in saves)
    return awaits_its_first or not all(each.probed for each in saves)


def volume_status(
    pool: Pool, mount: Mount, pruner: Pruner, missing: Amount, last_scan: float
) -> VolumeStatus:
    now, space, budget = time.time(), pool.space, pool.disk.budget
    paused = pause_file(pool.path) is not None
    reclaimable = sum(each.checkpoint.footprint.bytes for ward in pool.wards for each in ward.surplus)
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
            "disk-blocked", str(pool.path), f"{lack} short of {goal} while paused", f"remove {paused}"
        )
    if pruner.stall and not pruner.stall.is_over(pool):
        message = f"{lack} short of {goal}; deleting {format_size(pruner.stall.promised)} gave no space back"
        fix = "empty the filesystem's bin or snapshots, or close programs that hold deleted files"
        return Problem("space-not-returned", str(pool.path), message, fix)
    holders: Counter[str] = Counter()
    for ward in pool.wards:
        for key, checkpoint in ward.checkpoints.items():
            reason = next(iter((*checkpoint.holds, *ward.reasons[key])), "surplus that cannot go")
            holders[reason.split()[0] if reason.startswith(("latest", "best")) else reason] += checkpoint.size
    held = (
        ", ".join(f"{format_size(size)} for {reason}" for reason, size in holders.most_common(4)) or "nothing"
    )
    message = f"{lack} short of {goal} ({format_size(pool.reserve.bytes)}); checkpoints hold {held}"
    return Problem(
        "disk-blocked", str(pool.path), message, "keep fewer, unpin, remove other files, or add space"
    )


def mount_problems(tree: Tree, devices: dict[Path, int]) -> Iterator[Problem]:
    """Where a mount has gone, its empty mount point is left. That must not pass for a root with no runs."""
    for root in tree.roots:
        listing = tree.listings[root]
        if listing.error or devices.get(root) == listing.device:
            continue
        if any(run.is_relative_to(root) for run in tree.runs):
            devices[root] = listing.device
        elif root in devices:
            message = "is on another filesystem than before, and its runs are not there"
            yield Problem(
                "mount-changed", str(root), message, "mount it again; nothing of theirs is forgotten"
            )


def listing_problems(tree: Tree) -> Iterator[Problem]:
    for path, listing in tree.listings.items():
        if not (error := listing.error):
            continue
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            fix = (
                "run ckptd as the user who trains"
                if isinstance(error, PermissionError)
                else "check the mount"
            )
            yield Problem("folder-unreadable", str(path), f"cannot be listed: {error.strerror}", fix)
        elif path in tree.roots:
            fix = "check the path and its mount; it is picked up as soon as it appears"
            yield Problem("root-missing", str(path), "is not there, or is no folder", fix)
