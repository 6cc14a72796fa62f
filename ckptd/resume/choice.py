"""Chooses the save on the disk that answers a query, or says why there is none."""

import glob
import shlex
from itertools import takewhile

from ckptd.catalog.passed_over import HOW_TO_DECLARE, passed_over
from ckptd.errors import CkptdError, Damaged, NoCheckpoints, TryAgain
from ckptd.events import log
from ckptd.history.selection import never_finished
from ckptd.history.wording import describe_passed_over, describe_suspicion, way_back
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.resume.across_runs import best_across_runs
from ckptd.resume.best_choice import explain_best, warn_of_unranked_mirror
from ckptd.resume.doubts import (
    Cleared,
    RecordsLost,
    check_annotations_readable,
    check_no_copy_is_lost,
    check_not_cleared,
    check_nothing_hidden,
    check_order_known,
    check_state_readable,
)
from ckptd.resume.hold_and_verify import Choice, Chooser
from ckptd.resume.query import Query, best_first, to_resume
from ckptd.resume.retired import check_not_retired
from ckptd.resume.select_series import SeriesView, UnknownSeries, select_groups, views_of
from ckptd.resume.skipped import describe_unusable, warn_of_skipped
from ckptd.resume.target import Target

_MOST_LISTED = 10


def choose_on_disk(target: Target, query: Query, is_quiet: bool) -> Choice:
    if query.across_runs and not target.key and (choice := best_across_runs(target, query)):
        _warn_if_suspect(choice, has_mirror=bool(query.mirror))
        return choice
    chooser, tried = Chooser(target, query), []
    for group in select_groups(target, query.series, query.prober):
        if not target.key:
            check_state_readable(views_of(target, group))
        choice = chooser.hold_and_verify(group)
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
                if not query.mirror:
                    warn_of_unranked_mirror(target)
            _warn_if_suspect(choice, has_mirror=bool(query.mirror))
            return choice
    target.check_listable()
    if not target.key:
        check_not_retired(target, query, None)
        check_no_copy_is_lost(target)
    for run in target.runs:
        run.try_flush()
    raise _why_none(target, [view.series for views in tried for view in views], query)


def _warn_if_suspect(choice: Choice, has_mirror: bool) -> None:
    snapshot, checkpoint = choice.run.snapshot(), choice.checkpoint
    if checkpoint.suspicions and (series := snapshot.series_named(checkpoint.candidate.name.series)):
        fix = way_back(
            checkpoint.suspicions[0], series, snapshot.path, snapshot.has_several_series, has_mirror
        )
        log.warning(f"{checkpoint.full_path} is {describe_suspicion(checkpoint)}; {fix}")


def _check_choice(views: list[SeriesView], query: Query, chosen: Checkpoint | None) -> None:
    order = query.order(views)
    check_annotations_readable(takewhile(lambda save: save is not chosen, order))
    if chosen and query.wants_latest:
        for view in views:
            check_order_known(view, order, chosen)


def _why_none(target: Target, tried: list[Series], query: Query) -> CkptdError:
    """Return the error for a query without an answer. Only NoCheckpoints lets a trainer start afresh."""
    if target.key or not all(map(never_finished, tried)):
        return _none_is_usable(target, tried)
    every = [series for run in target.runs for series in query.reader.probe(run).series]
    if (
        query.series
        and not tried
        and (names := {series.name for series in every if not never_finished(series)})
    ):
        wanted, found = " or ".join(query.series), ", ".join(sorted(names))
        return UnknownSeries(f"{target.path} has no series called {wanted}; found: {found}")
    if unknown := [entry for entry in passed_over(target.catalog) if not entry.is_leftover]:
        listed = "".join(f"\n  {line}" for line in describe_passed_over(unknown))
        example = shlex.quote(glob.escape(unknown[0].path.name))
        return Damaged(
            f"{target.path} has no save that ckptd recognises, but it has what could be some:{listed}\n"
            f"To go on, {HOW_TO_DECLARE}, as in CKPTD_IGNORE={example}"
        )
    unfinished = "; its first save never finished" if tried else ""
    if any(run.snapshot().trash for run in target.runs):
        log.warning(f"{target.path} has deleted saves in its trash, which `ckptd undelete` brings back")
    return NoCheckpoints(f"{target.path} has no saves yet{unfinished}")


def _none_is_usable(target: Target, tried: list[Series]) -> Damaged:
    found = [save for series in tried for save in series.checkpoints if target.key in (None, save.key)]
    advice = "see `ckptd ls` and `ckptd why`"
    if any(save.may_be_usable for save in found):
        advice = "--weights accepts a save that holds weights only"
    elif any(save.share and save.share.commit == "present" for save in found):
        advice = "the mirror has the whole saves, so pass --mirror or use `ckptd restore`"
    listed = "".join(f"\n  {describe_unusable(save)}" for save in found[:_MOST_LISTED])
    return Damaged(f"no save in {target.path} is usable; {advice}{listed}")
