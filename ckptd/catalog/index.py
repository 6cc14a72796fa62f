"""The index that trainers read. It is derived from the other records."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from msgspec import Struct

from ckptd.catalog.run import Run
from ckptd.history.selection import main_series, summarise
from ckptd.history.wording import describe_suspicion
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.findings import Finding, State
from ckptd.model.scores import Metrics
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.structs import replace
from ckptd.store import documents
from ckptd.store.state import StateFolder
from ckptd.store.upgrade import links_in_reasons

# Indenting takes five times the time and memory, and nobody reads a longer index by eye.
_MOST_INDENTED = 200


class Entry(Struct, frozen=True):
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
    # All its files and folders in the run, where it has more than one. They are kept and deleted together.
    parts: tuple[str, ...] = ()
    suspect: str | None = None  # why training may have gone wrong at this checkpoint or before it
    pointers: tuple[str, ...] | None = None  # the links and files that name it

    def known_pointers(self) -> tuple[str, ...]:
        """Return `pointers`, which an index of an earlier version has only among its reasons."""
        return links_in_reasons(self.keep) if self.pointers is None else self.pointers


class Choices(Struct, frozen=True):
    """The paths that a trainer would ask for. `weights` are those of the newest good save."""

    resume: str | None = None
    best: str | None = None
    weights: str | None = None
    metric: str | None = None


class Index(Choices, frozen=True):
    """A run's checkpoints, newest first. Where several series could be meant, the choices are null."""

    series: dict[str, Choices] = {}
    checkpoints: tuple[Entry, ...] = ()


def build_index(
    snapshot: RunSnapshot, keep: Mapping[str, Sequence[str]], leaving: Collection[str] = ()
) -> Index:
    """Build the index. `keep` has the reasons by key, and `leaving` the keys that are about to go."""

    def choices(series: Series) -> Choices:
        resume, newest, best, metric = summarise(series, snapshot.options.metrics)
        return Choices(
            resume=resume.path if resume else None,
            best=best.path if best else None,
            weights=snapshot.weights_of(newest),
            metric=str(metric) if metric else None,
        )

    every = [
        replace(series, checkpoints=tuple(save for save in series.checkpoints if save.key not in leaving))
        for series in snapshot.series
    ]
    by_series = {series.name: choices(series) for series in every}
    main = main_series(every)
    top = by_series[main[0].name] if len(main) == 1 else Choices()
    entries = (
        _entry(snapshot, save, keep.get(save.key, ())) for series in every for save in series.available
    )
    return Index(top.resume, top.best, top.weights, top.metric, by_series, tuple(entries))


def encode_index(index: Index) -> bytes:
    return documents.encode(index, indent=1 if len(index.checkpoints) <= _MOST_INDENTED else None)


def _stored_entries(snapshot: RunSnapshot) -> dict[str, Entry]:
    """Return, by key, what the index on disk has for the checkpoints that are still there."""
    try:
        entries = documents.read(StateFolder(snapshot.path, snapshot.state_folder).index, Index).checkpoints
    except (OSError, ValueError, documents.NewerSchema):
        return {}
    stored = {(entry.path, entry.written): entry for entry in entries}
    places = {key: (save.path, round(save.written, 3)) for key, save in snapshot.checkpoints.items()}
    return {key: stored[place] for key, place in places.items() if place in stored}


def correct_index(run: Run, leaving: Collection[str] = ()) -> None:
    """Bring an index that exists up to date with a command's change, since no daemon may be running."""
    snapshot = run.snapshot()
    if snapshot.state_error or not os.path.lexists(run.state.index):
        return
    stored = _stored_entries(snapshot)
    keep = {key: stored[key].keep if key in stored else ("not planned yet",) for key in snapshot.checkpoints}
    index = build_index(snapshot, keep, leaving)
    # Only the daemon sees the links in all the folders that it watches.
    pointers = {entry.path: entry.known_pointers() for entry in stored.values()}
    entries = (
        replace(entry, pointers=pointers.get(entry.path, entry.pointers)) for entry in index.checkpoints
    )
    with suppress(OSError):
        documents.replace_if_different(
            run.state.index, encode_index(replace(index, checkpoints=tuple(entries)))
        )


def correct_index_if_bad(run: Run, read: Iterable[Checkpoint]) -> None:
    """Correct the index if a checkpoint that seemed usable has just been read and proved not to be."""
    now = run.snapshot().checkpoints
    if any(save.may_be_usable and save.key in now and not now[save.key].may_be_usable for save in read):
        correct_index(run)


def _entry(snapshot: RunSnapshot, checkpoint: Checkpoint, keep: Sequence[str]) -> Entry:
    return Entry(
        path=checkpoint.path,
        series=checkpoint.candidate.name.series,
        step=checkpoint.step,
        state=checkpoint.state,
        resumable=checkpoint.resumable,
        metrics=checkpoint.metrics,
        bytes=checkpoint.size,
        checks=checkpoint.checks,
        findings=checkpoint.findings,
        keep=tuple(keep),
        weights=snapshot.weights_of(checkpoint),
        written=round(checkpoint.written, 3),
        epoch=checkpoint.epoch,
        tokens=checkpoint.description.tokens,
        phase=checkpoint.description.phase,
        layout=checkpoint.description.layout,
        held=bool(checkpoint.holds),
        rejected=bool(checkpoint.rejected),
        superseded=bool(checkpoint.superseded_by),
        pointers=tuple(sorted({reason.pointer for reason in checkpoint.protections if reason.pointer})),
        suspect=describe_suspicion(checkpoint),
        parts=checkpoint.candidate.entries if len(checkpoint.candidate.entries) > 1 else (),
    )
