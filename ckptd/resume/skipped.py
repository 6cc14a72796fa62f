"""Names on stderr whatever looks like a better answer than the one that `resume` gives."""

import logging
import time
from collections.abc import Iterable, Iterator
from itertools import chain, takewhile
from pathlib import Path

from ckptd.catalog.passed_over import passed_over
from ckptd.history.late_scores import still_to_be_scored
from ckptd.history.lone_copies import is_further
from ckptd.history.ranking import by_score, why_unreadable
from ckptd.history.selection import CLEAR_GAP_S
from ckptd.history.wording import describe_findings
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.findings import State
from ckptd.model.scores import LogReport
from ckptd.names.kinds import is_named_best
from ckptd.names.parser import parse
from ckptd.names.reading import loss_weights_in
from ckptd.resume.query import Query, best_first, first_saves_that_lack_a_part, metric_of, newest_first
from ckptd.resume.select_series import SeriesView
from ckptd.resume.target import Target

_MOST_LISTED = 10

log = logging.getLogger("ckptd")


def describe_unusable(checkpoint: Checkpoint) -> str:
    why = describe_findings(checkpoint) or "it holds weights only"
    state = "" if checkpoint.may_be_usable or checkpoint.state is State.GOOD else f"{checkpoint.state}: "
    return f"{checkpoint.full_path}: {state}{why}"


def warn_of_skipped(target: Target, tried: list[list[SeriesView]], query: Query, chosen: Checkpoint) -> None:
    """Log a line for each. `tried` has the groups that were searched, that of `chosen` last."""
    order = [save for views in tried for save in query.order(views)]
    ahead = takewhile(lambda save: save is not chosen, order)
    lines = {save.full_path: describe_unusable(save) for save in ahead if not save.may_be_usable}
    others: Iterable[tuple[Path, str]] = ()
    if query.wants_latest:
        others = chain(
            _without_a_part(tried[-1]),
            _with_another_loss_weight(tried[-1], chosen),
            _in_its_group(tried[-1], chosen),
            _in_other_series(target, tried, query, chosen),
            _unrecognised(target, chosen),
        )
    elif query.order is best_first:
        others = chain(_rounded_to_zero(tried[-1], chosen), _with_an_unknown_score(tried[-1], chosen))
    for path, why in chain(others, _unreadable(target)):
        lines.setdefault(path, f"{path}: {why}")
    for line in list(lines.values())[:_MOST_LISTED]:
        log.warning(f"skipped {line}")
    if len(lines) > _MOST_LISTED:
        log.warning(f"skipped {len(lines) - _MOST_LISTED} more; `ckptd ls` shows them")


def _has_higher_step(one: Checkpoint, chosen: Checkpoint) -> bool:
    for own, others in ((one.step, chosen.step), (one.epoch, chosen.epoch)):
        if own is not None and others is not None:
            return own > others
    return False


def _in_its_group(views: list[SeriesView], chosen: Checkpoint) -> Iterator[tuple[Path, str]]:
    for save in (save for view in views for save in view.series.available):
        is_higher = _has_higher_step(save, chosen)
        is_later = save.written > chosen.written + CLEAR_GAP_S and not save.has_fixed_name
        if save.is_withdrawn and save.may_be_usable and is_higher:
            yield save.full_path, f"it is the guard copy of {save.names[0]}, which was removed from the run"
        elif save.manifest.left_behind and save.may_be_usable and is_further(save, chosen):
            why = f"it has trained longer, but {chosen.path} was written later; reject that to go back"
            yield save.full_path, why
        if not (is_higher or is_later) or save.location is Location.GUARD:
            continue
        if not save.may_be_usable:
            yield save.full_path, describe_findings(save)
        elif chosen.resumable and not save.resumable:
            yield save.full_path, "it holds weights only"
        elif is_higher:
            yield (
                save.full_path,
                f"it has a higher step, but {chosen.path} was written later; reject that to go back",
            )
        elif save.restored_at is None:
            yield save.full_path, f"its files are newer, but {chosen.path} has come further in training"


def _in_other_series(
    target: Target, tried: list[list[SeriesView]], query: Query, chosen: Checkpoint
) -> Iterator[tuple[Path, str]]:
    if query.series:
        return
    searched = {(view.snapshot.path, view.series.name) for views in tried for view in views}
    for run in target.runs:
        for series in run.snapshot().series:
            if (run.path, series.name) in searched:
                continue
            how = f"--series {series.name}" if run.path == chosen.candidate.run else f"the path {run.path}"
            for save in series.available:
                is_later = save.written > chosen.written + CLEAR_GAP_S and save.step != chosen.step
                would_serve = save.is_final and (save.resumable or query.order is newest_first)
                if _has_higher_step(save, chosen) or (is_later and (would_serve or not save.has_fixed_name)):
                    yield save.full_path, f"it looks later, but is in another series; {how} chooses that one"
                    break


def _unrecognised(target: Target, chosen: Checkpoint) -> Iterator[tuple[Path, str]]:
    for entry in passed_over(target.catalog):
        is_higher = entry.step is not None and entry.step > (chosen.step_or_epoch or 0)
        if is_higher or _modified(entry.path) > chosen.written + CLEAR_GAP_S:
            yield entry.path, f"it may be a later save, but {entry.why}"


def _without_a_part(views: list[SeriesView]) -> Iterator[tuple[Path, str]]:
    for save, file in first_saves_that_lack_a_part(views).items():
        yield save.full_path, f"it lacks a file like the {file} of the launch before it; to use it, name it"


def _with_another_loss_weight(views: list[SeriesView], chosen: Checkpoint) -> Iterator[tuple[Path, str]]:
    """Yield the newest save of each other run that a possible sweep may hold."""
    if not (own := _loss_weights(chosen)):
        return
    seen = {own}
    for save in (save for view in views for save in view.series.available):
        if (weights := _loss_weights(save)) and weights not in seen:
            seen.add(weights)
            yield save.full_path, "it may be from another run of a sweep; declare a layout for each run"


def _loss_weights(save: Checkpoint) -> tuple[str, ...]:
    return () if save.candidate.declared else loss_weights_in(parse(save.names[0], save.candidate.is_folder))


def _unreadable(target: Target) -> Iterator[tuple[Path, str]]:
    for folder, error in target.unlistable().items():
        yield folder, f"it cannot be listed: {error.strerror}"
    for record in (
        damaged_record for run in target.runs for damaged_record in run.snapshot().damaged_records
    ):
        yield record.parent, f"it holds a save, but its {record.name} is damaged"


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0


def _rounded_to_zero(views: list[SeriesView], chosen: Checkpoint) -> Iterator[tuple[Path, str]]:
    if metric := metric_of(views):
        hopeful = (save for view in views for save in view.series.available if save.may_be_usable)
        for save in takewhile(lambda other: other is not chosen, by_score(hopeful, metric, with_zeros=True)):
            why = f"its name rounds {metric.name} to 0, so its score is unknown; `ckptd score` can set it"
            yield save.full_path, why


def _with_an_unknown_score(views: list[SeriesView], chosen: Checkpoint) -> Iterator[tuple[Path, str]]:
    """Yield the saves that lack the score, unless a log shows that they were never measured."""
    if not (metric := metric_of(views)) or not metric.key_in(chosen.metrics):
        return
    for snapshot, series in views:
        logs = snapshot.logs or LogReport("")
        waiting = {unscored.save for unscored in still_to_be_scored(snapshot, series, metric, time.time())}
        for save in (c for c in series.available if c.may_be_usable and not metric.key_in(c.metrics)):
            logged = logs.of(save.path, save.written)
            if doubt := logs.doubt(logged, metric) or why_unreadable(save, metric):
                yield save.full_path, f"it may be the best, but its {metric.name} is unknown: {doubt}"
            elif is_named_best(save.names[0]) or (save in waiting and not metric.key_in(logged.skipped)):
                yield save.full_path, f"it may be the best, but it has no {metric.name}"
