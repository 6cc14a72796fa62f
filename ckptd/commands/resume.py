"""`ckptd resume`: the checkpoint that answers a query, or the reason why there is none."""

import errno
import glob
import os
import posixpath
import shlex
import time
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from ckptd.catalog.passed_over import HOW_TO_DECLARE, passed_over
from ckptd.commands.acquire import Acquirer, Choice
from ckptd.commands.across_runs import best_across_runs
from ckptd.commands.best_choice import explain_best
from ckptd.commands.doubts import (
    Cleared,
    RecordsLost,
    check_annotations_readable,
    check_no_copy_is_lost,
    check_not_cleared,
    check_nothing_hidden,
    check_order_known,
    check_state_readable,
)
from ckptd.commands.job_end import record_launch
from ckptd.commands.parts import named_part
from ckptd.commands.query import Query, best_first, to_resume
from ckptd.commands.results import HeldCheckpoint, fields_of
from ckptd.commands.retired import check_not_retired
from ckptd.commands.select_series import SeriesView, SeveralRuns, UnknownSeries, select_groups, views_of
from ckptd.commands.skipped import describe_unusable, warn_of_skipped
from ckptd.commands.target import StrPath, Target, locate
from ckptd.errors import CkptdError, Damaged, NoCheckpoints, TryAgain, UsageError
from ckptd.events import log
from ckptd.history.selection import never_finished
from ckptd.history.wording import describe_passed_over, describe_suspicion, way_back
from ckptd.layouts.names import stem_of
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.planner.reads import export_task
from ckptd.store.restoring import finish_restore

_POLL_S = 0.5
_MOST_LISTED = 10


def resume(path: StrPath, query: Query, wait: float = 0.0) -> HeldCheckpoint:
    """Answer the query, trying again for `wait` seconds while there is no usable checkpoint."""
    deadline = time.monotonic() + wait
    attempt = 0
    while True:
        try:
            target = locate(path, query.options, in_a_hurry=query.wants_latest)
            choice = choose(target, query, is_quiet=attempt > 0)
            if choice.checkpoint.origin and query.order is to_resume and not target.key:
                repair = f"`ckptd repair {shlex.quote(str(choice.run.path))}` puts it back under that name"
                log.warning(f"this is the guard copy of {choice.checkpoint.names[0]}; {repair}")
            job = choice.run.cache.records.job_end
            if choice.hold and query.order is to_resume and not (job and job.finished):
                record_launch(choice.run)
            return held(choice, query)
        except (NoCheckpoints, UnknownSeries, Damaged, TryAgain) as error:
            if time.monotonic() >= deadline:
                raise
            if attempt == 0:
                log.info(f"waiting, because {error}")
        time.sleep(max(0.0, min(_POLL_S * (1 + attempt / 10), 5.0, deadline - time.monotonic())))
        attempt += 1


def choose(target: Target, query: Query, is_quiet: bool = False) -> Choice:
    """Return the checkpoint that answers the query, verified and held. Raises a CkptdError if none does."""
    try:
        return _choose(target, query, is_quiet)
    except SeveralRuns as error:
        if query.order is not best_first or query.mirror or query.across_runs:
            raise
        raise UsageError(f"{error}\nTo choose the best of them all, add --across-runs.") from None
    except OSError as error:
        if error.errno not in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT):
            raise
        raise TryAgain(f"{target.path} cannot be read just now: {error.strerror}") from None


def _choose(target: Target, query: Query, is_quiet: bool) -> Choice:
    if os.path.isfile(target.path) and not target.key:
        raise UsageError(f"{target.path} is a file that belongs to no run; give the run's folder")
    finish_restores(target)
    if query.across_runs and not target.key and (choice := best_across_runs(target, query)):
        _warn_if_suspect(choice, has_mirror=False)
        return choice
    if not query.mirror or target.key:
        return _choose_on_disk(target, query, is_quiet)
    # Imported here, so that a run without a mirror does not pay for it.
    from ckptd.commands.choose_with_mirror import choose_with_mirror

    return choose_with_mirror(target, query, lambda where: _choose_on_disk(where, query, is_quiet))


def finish_restores(target: Target) -> None:
    """Finish any restore that died while it moved a save's parts into place."""
    for run in target.runs:
        try:
            if finish_restore(run.state):
                target.catalog.scan()
        except OSError as error:
            raise TryAgain(f"a restore into {run.path} cannot be finished: {error.strerror}") from None


def _choose_on_disk(target: Target, query: Query, is_quiet: bool) -> Choice:
    acquirer, tried = Acquirer(target, query), []
    for group in select_groups(target, query.series, query.prober):
        if not target.key:
            check_state_readable(views_of(target, group))
        choice = acquirer.acquire(group)
        tried.append(views_of(target, group))
        try:
            if not target.key:
                _check_choice(tried[-1], query, choice.checkpoint if choice else None)
                if choice:
                    check_nothing_hidden(target, choice.checkpoint)
                    check_not_retired(target, query, choice.checkpoint)
                if choice and query.order is to_resume and not (query.mirror or query.is_restart):
                    check_not_cleared(tried[-1], choice.checkpoint)
        except (Cleared, RecordsLost, TryAgain):
            if choice:
                choice.release()
            raise
        if choice:
            if not (target.key or is_quiet):
                warn_of_skipped(target, tried, query, choice.checkpoint)
            if query.order is best_first and not target.key:
                explain_best(target, tried[-1], choice.checkpoint)
            _warn_if_suspect(choice, has_mirror=bool(query.mirror))
            return choice
    target.check_listable()
    if not target.key:
        check_not_retired(target, query, None)
        check_no_copy_is_lost(target)
    for run in target.runs:
        run.try_flush()
    raise _why_none(target, [view.series for views in tried for view in views], query)


def held(choice: Choice, query: Query) -> HeldCheckpoint:
    """Return the choice as a Python caller gets it. Its weights are converted first if the query asks."""
    snapshot, checkpoint = choice.run.snapshot(), named_part(choice.checkpoint, query.series)
    result = HeldCheckpoint(**fields_of(snapshot, checkpoint), _hold=choice.hold)
    if checkpoint.description.is_opaque and result.path.suffix == ".index":
        result = replace(result, path=result.path.with_suffix(""))  # TensorFlow takes its files' common stem
    if query.weights and not _can_be_converted(checkpoint):
        log.warning(
            f"{checkpoint.full_path} is the trainer's own file; `ckptd export` converts a model in it"
        )
        return replace(result, weights=None)
    task = export_task(snapshot, checkpoint)
    if choice.hold and not checkpoint.description.safetensors and (result.weights or query.weights):
        with suppress(OSError):  # the hold on the checkpoint covers the export for as long as that stays
            choice.hold.extend_to(task.folder.name)
    if result.weights or not query.weights:
        return result
    try:
        if choice.hold:
            choice.hold.keep_alive()
        weights = query.reader.perform(task).output
    except OSError as error:
        result.release()
        raise TryAgain(
            f"cannot write {task.folder}: {error.strerror}; use `ckptd export -o DIR` instead"
        ) from None
    except BaseException:
        result.release()
        raise
    if choice.hold:
        choice.hold.stop_renewing()
    return replace(result, weights=weights)


def _warn_if_suspect(choice: Choice, has_mirror: bool) -> None:
    snapshot, checkpoint = choice.run.snapshot(), choice.checkpoint
    if checkpoint.suspicions and (series := snapshot.series_named(checkpoint.candidate.name.series)):
        fix = way_back(
            checkpoint.suspicions[0], series, snapshot.path, snapshot.has_several_series, has_mirror
        )
        log.warning(f"{checkpoint.full_path} is {describe_suspicion(checkpoint)}; {fix}")


def _can_be_converted(checkpoint: Checkpoint) -> bool:
    """Whether safetensors can stand for it. Weights alone may be all that a trainer resumes from."""
    candidate = checkpoint.candidate
    if checkpoint.resumable or checkpoint.description.safetensors:
        return True
    is_torch = candidate.is_folder or stem_of(checkpoint.path) != posixpath.basename(checkpoint.path)
    has_one_model = not candidate.name.has_parts or len(checkpoint.description.weight_files) == 1
    return is_torch and has_one_model


def _check_choice(views: list[SeriesView], query: Query, chosen: Checkpoint | None) -> None:
    order = query.order(views)
    check_annotations_readable(takewhile(lambda each: each is not chosen, order))
    if chosen and query.wants_latest:
        for view in views:
            check_order_known(view, order, chosen)


def _why_none(target: Target, tried: list[Series], query: Query) -> CkptdError:
    """Return the error for a query without an answer. Only NoCheckpoints lets a trainer start afresh."""
    if target.key or not all(map(never_finished, tried)):
        return _none_is_usable(target, tried)
    every = [series for run in target.runs for series in query.reader.probe(run).series]
    if query.series and not tried and (names := {each.name for each in every if not never_finished(each)}):
        wanted, found = " or ".join(query.series), ", ".join(sorted(names))
        return UnknownSeries(f"{target.path} has no series called {wanted}; found: {found}")
    if unknown := [each for each in passed_over(target.catalog) if not each.is_leftover]:
        listed = "".join(f"\n  {line}" for line in describe_passed_over(unknown))
        example = shlex.quote(glob.escape(unknown[0].path.name))
        return Damaged(
            f"{target.path} has no checkpoint that ckptd recognises, but it has what could be some:{listed}\n"
            f"To go on, {HOW_TO_DECLARE}, as in CKPTD_IGNORE={example}"
        )
    unfinished = "; its first save never finished" if tried else ""
    if any(run.snapshot().trash for run in target.runs):
        log.warning(f"{target.path} has deleted saves in its trash, which `ckptd undelete` brings back")
    return NoCheckpoints(f"{target.path} has no checkpoints yet{unfinished}")


def _none_is_usable(target: Target, tried: list[Series]) -> Damaged:
    found = [each for series in tried for each in series.checkpoints if target.key in (None, each.key)]
    advice = "see `ckptd ls` and `ckptd why`"
    if any(each.may_be_usable for each in found):
        advice = "--weights accepts a save that holds weights only"
    listed = "".join(f"\n  {describe_unusable(each)}" for each in found[:_MOST_LISTED])
    return Damaged(f"no checkpoint in {target.path} is usable; {advice}{listed}")
