"""The Python calls. Each works with no daemon running, and none imports torch."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from ckptd.commands.resume import choose, resume
from ckptd.config.mirror_url import parse_mirror_url
from ckptd.engine.reader import Reader
from ckptd.errors import Damaged, NoCheckpoints, UsageError
from ckptd.events import log
from ckptd.history.selection import is_on_current_branch
from ckptd.model import checkpoint as model
from ckptd.model.files import ReadOptions
from ckptd.model.mirror import MirrorPlace
from ckptd.model.scores import Metric
from ckptd.resume.doubts import RecordsLost
from ckptd.resume.query import LEASE_S, Query, best_first, metric_of, newest_first, order_for
from ckptd.resume.results import Checkpoint, HeldCheckpoint, Inspection, RunSummary, TensorChange, fields_of
from ckptd.resume.select_series import SeriesView, UnknownSeries
from ckptd.resume.target import StrPath, locate, resolved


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
    convert: bool = True,
    mirror: StrPath | None = None,
    across_runs: bool = False,
) -> HeldCheckpoint | None:
    """The checkpoint to resume from, verified in full and held for `hold` seconds.

    None only if nothing has been saved yet. If there are saves and none is usable, raises `Damaged`.
    With `mirror`, the URL of the path's mirror, the answer is restored from there if the disk lacks it.
    """
    query = Query(
        order=order_for(best, weights),
        series=_names(series),
        across_runs=across_runs,
        weights=weights and convert,
        quick=quick,
        lease=hold,
        purpose="a Python caller",
        mirror=mirror_place(mirror),
        options=options_for(metric),
        reader=reader_from_environment(),
    )
    try:
        return resume(path, query, wait)
    except NoCheckpoints:
        return None


def list_checkpoints(path: StrPath, *, verify: bool = True) -> list[Checkpoint]:
    """Every checkpoint under `path`, each series newest first. Writes nothing.

    Without `verify`, saves that have no verdict yet are listed as "unverified" instead of being read.
    """
    target, reader = locate(path, options_for(None)), reader_from_environment()
    target.check_listable(target.path)
    snapshots = [reader.verify(run) if verify else reader.probe(run) for run in target.runs]
    return [
        Checkpoint(**fields_of(snapshot, save))
        for snapshot in snapshots
        for series in snapshot.series
        for save in series.available
        if target.key in (None, save.key)
    ]


def best_score(path: StrPath, metric: str | None = None, *, series: str | Sequence[str] = ()) -> float | None:
    """The score of the best good checkpoint by `metric`, such as "eval_loss:min". None before the first.

    If there are saves and none is usable, raises `Damaged`.
    """
    ranked_by: Metric | None = None
    is_unscored = False

    def order(views: Sequence[SeriesView]) -> list[model.Checkpoint]:
        nonlocal ranked_by, is_unscored
        ranked_by, usable = metric_of(views), [save for save in newest_first(views) if save.may_be_usable]
        is_unscored = bool(usable) and not any(save.metrics for save in usable)
        ranked = [] if is_unscored else best_first(views)
        # A `best.pt` that is first by its name has no score to give.
        return [save for save in ranked if save.metrics] or ranked

    options, reader = options_for(metric), reader_from_environment()
    query = Query(order=order, series=_names(series), quick=True, lease=0, options=options, reader=reader)
    try:
        choice = choose(locate(path, options), query)
    except NoCheckpoints:
        return None
    except Damaged as error:
        if is_unscored and not isinstance(error, RecordsLost):
            return None
        raise
    return ranked_by.score(choice.checkpoint.metrics) if ranked_by else None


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

    def order(views: Sequence[SeriesView]) -> list[model.Checkpoint]:
        every = newest_first(views)
        oldest_first = (list(filter(is_on_current_branch, every)) or every)[::-1]
        if not isinstance(after, Checkpoint):
            return [save for save in oldest_first if after is None or (save.step_or_epoch or 0) > after]
        for index, save in enumerate(oldest_first):
            if save.position and save.full_path == after.path and save.written <= after.written:
                return oldest_first[index + 1 :]
        return [save for save in oldest_first if save.written > after.written]

    query = Query(
        order=order,
        series=_names(series),
        weights=weights,
        quick=True,
        lease=hold,
        purpose="a Python caller",
        options=options_for(None),
        reader=reader_from_environment(),
    )
    try:
        return resume(path, query, math.inf if timeout is None else timeout)
    except (NoCheckpoints, UnknownSeries, Damaged):
        return None


def list_runs(path: StrPath, *, metric: str | None = None, verify: bool = True) -> list[RunSummary]:
    """One summary for each run under `path`, the best first, as `ckptd ls --summary` gives them."""
    from ckptd.commands.preview import preview, what_to_inherit
    from ckptd.commands.summary import summarise_runs
    from ckptd.config.loading import load_settings

    if not os.path.isdir(folder := resolved(path)):
        raise UsageError(f"{folder} does not exist, or is not a folder")
    environment = {"CKPTD_IGNORE": os.environ.get("CKPTD_IGNORE", "")}
    settings = load_settings(None, {"keep.metric": metric}, [folder], environment)
    inherit = what_to_inherit(settings, has_config=False)
    return summarise_runs(preview(settings, reader_from_environment(), quick=not verify, inherit=inherit))


def inspect_checkpoint(path: StrPath, *, stats: bool = False) -> Inspection:
    """What a checkpoint holds, from its structure alone or, with `stats`, from its values too."""
    from ckptd.commands import inspect

    return inspect.inspect_checkpoint(locate(path, options_for(None)), Reader(), stats)


def diff_checkpoints(a: StrPath, b: StrPath, *, key: str | None = None) -> list[TensorChange]:
    """How each weight of `b` differs from that of `a`."""
    from ckptd.commands.diff import diff

    return diff(locate(a, options_for(None)), locate(b, options_for(None)), Reader(), key).tensors


def export_weights(
    path: StrPath,
    output: StrPath,
    *,
    best: bool = False,
    average: int | None = None,
    across_runs: bool = False,
    series: str | Sequence[str] = (),
    metric: str | None = None,
    key: str | None = None,
    dtype: str | None = None,
    strip_prefix: str | None = None,
    mirror: StrPath | None = None,
) -> Path:
    """Write safetensors into the folder `output`, as `ckptd export` does, and return the file to load."""
    from ckptd.commands.export import ExportOptions, export_to

    query = Query(
        order=order_for(best, weights=True),
        series=_names(series),
        across_runs=across_runs,
        purpose="a Python caller",
        mirror=mirror_place(mirror),
        options=options_for(metric),
        reader=reader_from_environment(),
    )
    options = ExportOptions(key, dtype, strip_prefix, average)
    return export_to(locate(path, query.options), resolved(output), query, options)


def _names(series: str | Sequence[str]) -> Sequence[str]:
    return (series,) if isinstance(series, str) else tuple(series)


def options_for(metric: str | None) -> ReadOptions:
    """Return how a Python call reads a run. Of the settings, only CKPTD_IGNORE applies."""
    ignore: tuple[str, ...] = ()
    if patterns := os.environ.get("CKPTD_IGNORE"):
        from ckptd.config.loading import load_settings

        ignore = load_settings(environment={"CKPTD_IGNORE": patterns}).ignore
    try:
        return ReadOptions(metrics=(Metric.parse(metric),) if metric else (), ignore=ignore)
    except ValueError as error:
        raise UsageError(str(error)) from None


def mirror_place(mirror: StrPath | None) -> MirrorPlace | None:
    """Return the mirror that a call was given. A variable cannot say which of a program's paths it is for."""
    variable = next(filter(os.environ.get, ("CKPTD_MIRROR", "CKPTD_MIRROR_TO")), None)
    if variable and mirror is None and not os.environ.get("CKPTD_EXEC_ID"):
        log.warning(f"{variable} has no effect on Python calls; pass mirror=")
    try:
        return None if mirror is None else MirrorPlace(parse_mirror_url(mirror))
    except ValueError as error:
        raise UsageError(f"mirror: {error}") from None


def reader_from_environment() -> Reader:
    return Reader(os.environ.get("CKPTD_RAY") or None)
