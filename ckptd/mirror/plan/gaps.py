"""What a run's mirror still lacks when ckptd is about to exit."""

from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from ckptd.history.selection import anchors_of
from ckptd.mirror.plan.mirror_plan import MirrorPlan
from ckptd.mirror.plan.uploads import why_not_mirrored
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.findings import DAMAGED, State
from ckptd.model.nodes import NodeMarker
from ckptd.model.snapshot import RunSnapshot
from ckptd.retention.watched_run import WatchedRun
from ckptd.units import format_count, format_nodes


class Gap(NamedTuple):
    """One reason why the loss of the disk would lose something."""

    path: Path
    message: str
    may_close: bool = False  # more time could mend it
    is_urgent: bool = False  # it is worth waiting for after SIGTERM
    bytes: int = 0  # that are still to be sent


def gaps_in(run: WatchedRun, plan: MirrorPlan, cutoff: float) -> Iterator[Gap]:
    """Yield what a listed mirror lacks, in all series. Saves written after `cutoff` are left out."""
    snapshot = run.snapshot.as_whole
    path, place = snapshot.path, plan.view.place
    if plan.is_overtaken:
        yield Gap(path, f"another machine has gone on in {place}, so the saves from here count as older")
        return
    unsent = [save for save in plan.unsent if save.manifest.quiet_since <= cutoff]
    for save in unsent:
        if save.usable and (why := why_not_mirrored(run, save)):
            yield Gap(path, f"{save.path} cannot be mirrored: {why}")
    if waiting := [save for save in unsent if not (save.usable and why_not_mirrored(run, save))]:
        newest = max(waiting, key=lambda save: save.written)
        others = f", and {format_count(len(waiting) - 1, 'earlier save')}" if len(waiting) > 1 else ""
        if newest.share and newest.share.waits_for:
            others += f"; it waits for {format_nodes(newest.share.waits_for)}"
        urgent = plan.comparison.ahead | plan.comparison.resume_points()
        is_urgent = any(save.key in urgent for save in waiting)
        size = sum(save.size for save in waiting)
        yield Gap(path, f"{place} lacks {newest.path}{others}", True, is_urgent, size)
    for save in _not_sendable(snapshot, plan.view.marker):
        what = f"the final model {save.path}" if save.is_final else save.path
        yield Gap(path, f"{what} is {save.state}, and is not sent; to do without it, `ckptd reject` it")
    if plan.notes:
        yield Gap(path, f"{place} lacks recent pins, scores or rejections", may_close=True, is_urgent=True)
    for save in () if plan.is_led_elsewhere else _left_out(snapshot, plan):
        if save.manifest.quiet_since <= cutoff:
            yield Gap(path, f"{place} lacks {save.path}, since its own saves count as later ones")


def _not_sendable(snapshot: RunSnapshot, marker: NodeMarker | None) -> Iterator[Checkpoint]:
    """Yield a final model that is not good, and a latest save that may be good but cannot be read."""
    for series in snapshot.series:
        for save in takewhile(lambda save: not save.usable, series.at(Location.RUN)):
            is_lost = save.state is State.UNREADABLE or (save.is_final and save.state in DAMAGED)
            # The trainer may have written all of it, on a node whose ckptd could not say so.
            if save.share and (not marker or save.share.writer == marker.node):
                is_lost |= save.state in (State.WRITING, State.INCOMPLETE, State.CORRUPT)
            if is_lost and not save.is_set_aside:
                yield save


def _left_out(snapshot: RunSnapshot, plan: MirrorPlan) -> Iterator[Checkpoint]:
    """Yield the resume points that the mirror's rules do not ask for, though it has nothing as recent."""
    latest = {
        series.name: max((save.written for save in series.checkpoints if save.usable), default=0.0)
        for series in plan.comparison.stored
    }
    for series in snapshot.series:
        for save in dict.fromkeys(anchors_of(series)):
            is_covered = save.key in plan.comparison.mirrored or save in plan.unsent
            is_own = save.location is Location.RUN
            if is_own and not is_covered and save.written > latest.get(series.name, 0.0):
                yield save
