"""The Python calls. Each works with no daemon running, and none imports torch."""

import math
import os
from collections.abc import Sequence

from ckptd.client.finding import StrPath, find
from ckptd.client.reader import Reader
from ckptd.client.results import Checkpoint, HeldCheckpoint, fields_of
from ckptd.client.resume import LEASE_S, Query, choose, resume
from ckptd.errors import Damaged, NoCheckpoints, UsageError
from ckptd.history.selection import is_on_current_branch, ranking_metrics, resume_order
from ckptd.model import checkpoint as model
from ckptd.model.checkpoint import Location
from ckptd.model.files import ReadOptions
from ckptd.model.scores import Metric
from ckptd.survey.index import weights_finder
from ckptd.survey.run import Run


def resume_point(
    path: StrPath,
    *,
    series: str | Sequence[str] = (),
    best: bool = False,
    weights: bool = False,
    metric: str | None = None,
    quick: bool = False,
    wait: float = 0.0,
    hold: float = LEASE_S,
) -> HeldCheckpoint | None:
    """The checkpoint to resume from, verified in full and held for `hold` seconds.

    None only if nothing has been saved yet. If there are saves and none is usable, raises `Damaged`.
    """
    query = Query(
        _names(series),
        best,
        weights,
        quick,
        hold,
        "a Python caller",
        metric_view(metric),
        reader_from_environment(),
    )
    try:
        return resume(path, query, wait)
    except NoCheckpoints:
        return None


def list_checkpoints(path: StrPath, *, verify: bool = True) -> list[Checkpoint]:
    """Every checkpoint under `path`, each series newest first. Writes nothing.

    Without `verify`, saves that have no verdict yet are listed as "unverified" instead of being read.
    """
    found, reader, listed = find(path, ReadOptions()), reader_from_environment(), []
    found.check_listable(found.path)
    for run in found.runs:
        (reader.complete if verify else reader.probe)(run)
        weights_of = weights_finder(run)
        for series in run.series:
            for each in series.checkpoints:
                if each.location is not Location.QUARANTINE and found.key in (None, each.key):
                    listed.append(Checkpoint(**fields_of(run.path, series.name, each, weights_of(each))))
    return listed


def best_score(path: StrPath, metric: str | None = None, *, series: str | Sequence[str] = ()) -> float | None:
    """The score of the best good checkpoint by `metric`, such as "eval_loss:min". None before the first."""
    query = Query(
        _names(series),
        best=True,
        quick=True,
        lease=0,
        view=metric_view(metric),
        reader=reader_from_environment(),
    )

    def order(run: Run, each: model.Series) -> list[model.Checkpoint]:
        return query.order(run, each) if any(checkpoint.metrics for checkpoint in each.checkpoints) else []

    try:
        choice = choose(find(path, query.view), query, order)
    except (NoCheckpoints, Damaged):
        return None
    chosen = next(each for each in choice.run.series if each.name == choice.series)
    return ranking_metrics(chosen, choice.run.view.metrics)[0].score(choice.checkpoint.metrics)


def wait_for_checkpoint(
    path: StrPath,
    *,
    after: Checkpoint | int | None = None,
    series: str | Sequence[str] = (),
    weights: bool = False,
    timeout: float | None = None,
    hold: float = LEASE_S,
) -> HeldCheckpoint | None:
    """The earliest good checkpoint that comes `after` a step or another checkpoint. None at the timeout."""
    query = Query(
        _names(series), False, weights, True, hold, "a Python caller", reader=reader_from_environment()
    )

    def order(run: Run, each: model.Series) -> list[model.Checkpoint]:
        line = list(filter(is_on_current_branch, resume_order(each))) or resume_order(each)
        if isinstance(after, Checkpoint):
            paths = [run.path / checkpoint.path for checkpoint in line if checkpoint.position]
            if after.path in paths and line[paths.index(after.path)].written <= after.written:
                return line[: paths.index(after.path)][::-1]
            return [c for c in reversed(line) if c.written > after.written]
        return [c for c in reversed(line) if after is None or (c.step_or_epoch or 0) > after]

    try:
        return resume(path, query, math.inf if timeout is None else timeout, order)
    except (NoCheckpoints, Damaged):
        return None


def _names(series: str | Sequence[str]) -> Sequence[str]:
    return (series,) if isinstance(series, str) else tuple(series)


def metric_view(metric: str | None) -> ReadOptions:
    try:
        return ReadOptions(metrics=(Metric.parse(metric),) if metric else ())
    except ValueError as error:
        raise UsageError(str(error)) from None


def reader_from_environment() -> Reader:
    return Reader(os.environ.get("CKPTD_RAY") or None)
