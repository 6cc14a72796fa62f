"""Which guard copies to make, which are surplus, and which give way when room is short."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.reasons import Reason, Why
from ckptd.model.records import Verified
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.tasks import Guard, Task
from ckptd.planner.copies import Discard
from ckptd.retention.lone_copies import keep_lone_copies, ranking_of
from ckptd.retention.space import Surplus
from ckptd.retention.watched_run import WatchedRun

_MOST_AWAITED_COPIES = 2


def guard_tasks(run: WatchedRun, series: Series, wanted: Sequence[Checkpoint]) -> Iterator[Guard]:
    done = series.current_copies
    for save in wanted:
        if save.key not in done and save.manifest.identity:
            yield guard_task(run.snapshot, save, run.policy.guard is not True, ranking_of(run.policy))


def guard_task(snapshot: RunSnapshot, save: Checkpoint, is_automatic: bool, ranking: str = "") -> Guard:
    manifest, reading = save.manifest, save.manifest.reading
    assert manifest.baseline and reading
    return Guard(
        candidate=save.candidate,
        state_folder=snapshot.state_folder,
        baseline=manifest.baseline,
        verified=Verified(reading.verified_at or 0.0, reading.checks, reading.nonfinite, manifest.health),
        may_link=save.is_written_once,  # a hard link shares any overwriting
        is_automatic=is_automatic,
        ranking=ranking,
        bytes_needed=0 if save.is_written_once else save.size,
        priority=(-1,),
        is_urgent=True,
    )


def unfinished_copies(run: WatchedRun, tasks: Sequence[Task]) -> list[Discard]:
    """Return what a crash left of guard copies. One that is being made looks the same, so they wait."""
    if any(isinstance(task, Guard) for task in tasks):
        return []
    return [Discard(run.snapshot.path, folder) for folder in run.snapshot.unfinished_copies]


def surplus_copies(
    run: WatchedRun, series: Series, reasons: Mapping[str, list[Reason]], awaited: Collection[str]
) -> Iterator[Surplus]:
    """Yield the guard copies that nothing keeps. Only a few wait for a mirror, since that may be gone."""
    sending = run.mirror.sending if run.mirror else ()
    unneeded = [save for save in (*series.duplicates, *series.at(Location.GUARD)) if not reasons[save.key]]
    waiting = [save for save in unneeded if save.key in awaited]
    waiting = waiting if run.policy.guard is True else waiting[:_MOST_AWAITED_COPIES]
    for copy in unneeded:
        assert copy.origin
        read_for = copy.origin.key if copy in series.duplicates else copy.key
        awaits_mirror = copy in waiting or read_for in sending
        yield Surplus(copy, waits_for_need=awaits_mirror, awaits_mirror=awaits_mirror)


def spare_copies(run: WatchedRun, series: Series, reasons: Mapping[str, list[Reason]]) -> Iterator[Surplus]:
    """Yield the copies that `guard: auto` keeps only for as long as a trainer is at work."""
    if run.policy.guard != "auto" or not (copies := (*series.at(Location.GUARD), *series.duplicates)):
        return
    needed = {
        copy.key
        for copy, why in keep_lone_copies(series, run.policy, math.inf)
        if why.code is not Why.UNSCORED
    }
    for copy in copies:
        codes = {reason.code for reason in reasons[copy.key]}
        if codes and codes <= {Why.GUARD_COPY, Why.UNSCORED} and copy.key not in needed:
            yield Surplus(copy, waits_for_need=True, gives_way=True)
