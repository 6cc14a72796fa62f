"""The index that trainers read. It is derived: nothing in ckptd decides by it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from ckptd.export.publishing import finished_export
from ckptd.history.selection import best, main_series, newest_good, ranking_metrics, resume_point
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.findings import Finding, State
from ckptd.model.scores import Metrics
from ckptd.store.state import entries_of
from ckptd.survey.run import Run


@dataclass(frozen=True)
class Entry:
    """One checkpoint. Paths are relative to the run, and `written` is in Unix seconds."""

    path: str
    series: str
    step: int | None
    state: State
    resumable: bool
    metrics: Metrics
    bytes: int
    checks: tuple[str, ...]
    findings: tuple[Finding, ...]
    keep: tuple[str, ...]
    weights: str | None
    written: float
    epoch: int | None
    tokens: int | None
    phase: str | None
    layout: str
    held: bool
    rejected: bool
    superseded: bool


@dataclass(frozen=True)
class Choices:
    """`weights` are those of the newest good save."""

    resume: str | None = None
    best: str | None = None
    weights: str | None = None
    metric: str | None = None


@dataclass(frozen=True)
class Index(Choices):
    """Where several series could be meant, the choices at the top are null. Checkpoints are newest first."""

    series: dict[str, Choices] = field(default_factory=dict)
    checkpoints: tuple[Entry, ...] = ()


def weights_finder(run: Run) -> Callable[[Checkpoint | None], str | None]:
    exported = set(entries_of(run.state.exports))

    def weights_of(checkpoint: Checkpoint | None) -> str | None:
        if not checkpoint or not checkpoint.usable:
            return None
        if checkpoint.description.safetensors or not exported:
            return checkpoint.description.safetensors
        folder = run.export_folder(checkpoint.key)
        file = finished_export(folder) if folder.name in exported else None
        return run.state.relative(file) if file else None

    return weights_of


def entry_of(checkpoint: Checkpoint, series: str, keep: Collection[str], weights: str | None) -> Entry:
    description = checkpoint.description
    return Entry(
        checkpoint.path,
        series,
        checkpoint.step,
        checkpoint.state,
        checkpoint.resumable,
        checkpoint.metrics,
        checkpoint.size,
        checkpoint.checks,
        checkpoint.findings,
        tuple(keep),
        weights,
        round(checkpoint.written, 3),
        checkpoint.epoch,
        description.tokens,
        description.phase,
        description.layout,
        bool(checkpoint.holds),
        bool(checkpoint.rejected),
        bool(checkpoint.superseded_by),
    )


def build_index(run: Run, reasons: Mapping[str, list[str]], leaving: Collection[str] = ()) -> Index:
    """`leaving` are the keys of saves that are about to be deleted."""
    weights_of = weights_finder(run)

    def choices(series: Series) -> Choices:
        resume, top = resume_point(series), best(series, run.view.metrics)
        metric = next(map(str, ranking_metrics(series, run.view.metrics)), None)
        return Choices(
            resume.path if resume else None,
            top.path if top else None,
            weights_of(newest_good(series)),
            metric,
        )

    every = [Series(s.name, tuple(c for c in s.checkpoints if c.key not in leaving)) for s in run.series]
    by_series = {series.name: choices(series) for series in every}
    main = main_series(every)
    top = by_series[main[0].name] if len(main) == 1 else Choices()
    entries = tuple(
        entry_of(checkpoint, series.name, reasons.get(checkpoint.key, ()), weights_of(checkpoint))
        for series in every
        for checkpoint in series.checkpoints
        if checkpoint.location is not Location.QUARANTINE
    )
    return Index(top.resume, top.best, top.weights, top.metric, by_series, entries)
