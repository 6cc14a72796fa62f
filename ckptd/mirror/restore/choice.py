"""Answers a query from the disk and the mirror together, and restores the answer if the disk lacks it."""

import os
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ckptd.errors import Damaged, MirrorUnreachable, NoCheckpoints, UsageError
from ckptd.events import log
from ckptd.history.selection import has_trained_longer
from ckptd.mirror.plan.other_run import describe_other_run
from ckptd.mirror.restore.fetcher import Fetcher
from ckptd.mirror.restore.mirrored_target import ComparedRun, MirroredTarget
from ckptd.mirror.restore.records import note_resumed
from ckptd.model.checkpoint import Checkpoint
from ckptd.resume.choice import choose_on_disk
from ckptd.resume.doubts import RecordsLost
from ckptd.resume.hold_and_verify import Choice
from ckptd.resume.query import Query
from ckptd.resume.retired import retired_error
from ckptd.resume.select_series import UnknownSeries
from ckptd.resume.target import Target, locate

_Answer = TypeVar("_Answer")


def choose_with_mirror(target: Target, query: Query, is_quiet: bool) -> Choice:
    """Return what `choose_on_disk` does once the disk has the answer. Raises a CkptdError."""
    try:
        return _choose_among_both(target, query, is_quiet)
    except MirrorUnreachable as error:
        return without_the_mirror(error, query, lambda: choose_on_disk(target, query, is_quiet))


def _choose_among_both(target: Target, query: Query, is_quiet: bool) -> Choice:
    assert query.mirror
    mirrored = MirroredTarget(target, query.mirror, query.options, query.reader)
    mirrored.check_is_of_this_path()
    fetcher = Fetcher(mirrored, query, query.is_for_a_trainer, partial(check_may_come_back, target, query))
    fetcher.fetch()
    # Verifying may show that the disk's save is bad, and the mirror's is then the next in line.
    while True:
        try:
            narrowed = target if query.across_runs else _narrowed(target, fetcher.first)
            choice = choose_on_disk(narrowed, query, is_quiet)
        except RecordsLost:
            raise
        except (NoCheckpoints, UnknownSeries, Damaged) as error:
            if not fetcher.fetch():
                raise fetcher.why_none(error) from None
            continue
        try:
            has_fetched = fetcher.fetch()
        except BaseException:
            choice.release()
            raise
        if not has_fetched:
            fetcher.warn_of_skipped(choice.checkpoint)
            if (
                query.is_for_a_trainer
                and not query.is_tentative
                and (run := mirrored.runs.get(choice.run.path))
            ):
                note_resumed(run)
            return choice
        choice.release()


def check_may_come_back(target: Target, query: Query, run: ComparedRun, save: Checkpoint) -> None:
    """Raise if the save is of a run that was retired, or seems to be no part of the disk's run."""
    for own in target.runs:
        retirement = own.cache.records.retirement
        if (
            retirement
            and save.written <= retirement.time
            and own.snapshot().launch.is_same_training(run.snapshot.launch)
        ):
            raise retired_error(own, retirement)
    if run.comparison.on_disk or os.path.lexists(run.state.mirror_link):
        return
    series = run.snapshot.series_named(save.candidate.name.series)
    is_a_stranger = not query.is_for_a_trainer and run.commit_of(save).run != str(run.snapshot.path)
    for local in series.available if series else ():
        sets_back = query.wants_latest and local.written < save.written and has_trained_longer(local, save)
        if local.may_be_usable and local.probed and (sets_back or is_a_stranger):
            evidence = f"was never mirrored, and has {local.path} where the mirror has only {save.path}"
            raise UsageError("; ".join(describe_other_run(run.view.place, run.snapshot, evidence)))


def _narrowed(target: Target, first: Checkpoint | None) -> Target:
    """Return the target, or only the run of `first` if that has gone beyond launches with higher numbers."""
    if not (first and (run := target.catalog.runs.get(first.candidate.run))):
        return target
    others = (other.snapshot() for other in target.runs)
    has_later = any(other.series and other.launch.comes_after(run.snapshot().launch) for other in others)
    return locate(run.path, run.options) if has_later else target


def without_the_mirror(failure: MirrorUnreachable, query: Query, on_disk: Callable[[], _Answer]) -> _Answer:
    """Return the disk's answer with a warning. If it has none, raise MirrorUnreachable."""
    try:
        choice = on_disk()
    except RecordsLost:
        raise
    except (NoCheckpoints, UnknownSeries, Damaged):
        raise MirrorUnreachable(
            f"the disk has no usable save, and the mirror may have one: {failure}"
        ) from None
    other = "later" if query.wants_latest else "better"
    log.warning(f"using the disk's save, though the mirror may have a {other} one: {failure}")
    return choice
