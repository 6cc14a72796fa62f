"""The resume point, or the reason why there is none."""

import itertools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ckptd.client.choosing import Choice, Chooser, Order
from ckptd.client.finding import StrPath, Target, find
from ckptd.client.lines import Line, lines_of
from ckptd.client.reader import Reader, log, record
from ckptd.client.results import HeldCheckpoint, fields_of
from ckptd.errors import CkptdError, Damaged, NoCheckpoints, TryAgain, UsageError
from ckptd.history.selection import by_score, never_finished, ranking_metrics, resume_order
from ckptd.history.wording import describe_findings
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.files import ReadOptions
from ckptd.model.findings import State
from ckptd.store.exports import fill_export
from ckptd.survey.index import weights_finder
from ckptd.survey.run import Run

LEASE_S = 600.0
_POLL_S = 0.5
_MOST_LISTED = 10


@dataclass(frozen=True)
class Query:
    series: Sequence[str] = ()
    best: bool = False
    weights: bool = False  # any good save will do, and its weights are wanted as safetensors
    quick: bool = False
    lease: float = LEASE_S
    purpose: str = "resume"
    view: ReadOptions = field(default_factory=ReadOptions)
    reader: Reader = field(default_factory=Reader)

    def order(self, run: Run, series: Series) -> list[Checkpoint]:
        if not self.best:
            unknown = (State.UNREADABLE, State.WRITING, State.INCOMPLETE, State.CORRUPT)
            return [c for c in resume_order(series) if self.weights or c.resumable or c.state in unknown]
        metrics = ranking_metrics(series, run.view.metrics)
        ranked = by_score(series.checkpoints, metrics[0]) if metrics else []
        if not ranked and any(each.may_be_usable for each in series.checkpoints):
            found = (
                ", ".join(sorted({name for each in series.checkpoints for name in each.metrics})) or "none"
            )
            lack = (
                f"no save has a score called {metrics[0].name}"
                if metrics
                else "--best needs --metric NAME:min|max"
            )
            raise UsageError(f"{run.path}: {lack}; scores found: {found}")
        return ranked


def resume(path: StrPath, query: Query, wait: float = 0.0, order: Order | None = None) -> HeldCheckpoint:
    deadline = time.monotonic() + wait
    attempt = 0
    while True:
        try:
            return held(choose(find(path, query.view), query, order, is_quiet=attempt > 0), query)
        except (NoCheckpoints, Damaged, TryAgain):
            if time.monotonic() >= deadline:
                raise
        time.sleep(max(0.0, min(_POLL_S * (1 + attempt / 10), 5.0, deadline - time.monotonic())))
        attempt += 1


def choose(found: Target, query: Query, order: Order | None = None, is_quiet: bool = False) -> Choice:
    if os.path.isfile(found.path) and not found.key:
        raise UsageError(f"{found.path} is a file, and no save of a run; give the run's folder")
    chooser = Chooser(found, query.reader, query.quick, query.lease, query.purpose)

    def wanted(run: Run, series: Series) -> list[Checkpoint]:
        return [each for each in (order or query.order)(run, series) if found.key in (None, each.key)]

    lines = lines_of(found, query.series, query.reader)
    for index, (run, name) in enumerate(lines):
        if choice := chooser.choose(run, name, wanted):
            for line in (
                _bad_saves(found, lines[: index + 1], wanted, choice.checkpoint) if not is_quiet else ()
            ):
                log.warning(f"skipped {line}")
            return choice
    found.check_listable()
    for run in found.runs:
        record(run)
    raise _why_none(found, lines, query)


def held(choice: Choice, query: Query) -> HeldCheckpoint:
    run, checkpoint = choice.run, choice.checkpoint
    weights = weights_finder(run)(checkpoint)
    result = HeldCheckpoint(**fields_of(run.path, choice.series, checkpoint, weights), _hold=choice.hold)
    if weights or not query.weights:
        return result
    from ckptd.export.convert import ExportRequest, export

    save, folder = run.candidates[checkpoint.key], run.export_folder(checkpoint.key)
    try:
        if choice.hold:
            choice.hold.keep_alive()
        with query.reader.progress_bar(checkpoint.path, checkpoint.description.export_bytes or 0) as progress:
            fill_export(run.state, folder, lambda: export(ExportRequest(save, folder), progress))
    except (OSError, CkptdError) as error:
        result.release()
        if isinstance(error, CkptdError):
            raise
        raise TryAgain(
            f"cannot write {folder}: {error.strerror}; use `ckptd export -o DIR` instead"
        ) from None
    if choice.hold:
        choice.hold.stop_renewing()
    return held(choice, query)


def _current(found: Target, lines: list[Line]) -> list[tuple[Run, Series]]:
    runs = [(found.tree.runs[run.path], name) for run, name in lines if run.path in found.tree.runs]
    return [(run, series) for run, name in runs for series in run.series if series.name == name]


def _bad_saves(found: Target, lines: list[Line], order: Order, chosen: Checkpoint | None) -> list[str]:
    saves = ((run, each) for run, series in _current(found, lines) for each in order(run, series))
    ahead = itertools.takewhile(lambda pair: pair[1] is not chosen, saves)
    listed = [
        f"{run.path / each.path}: {each.state}: {describe_findings(each) or 'it holds weights only'}"
        for run, each in ahead
        if not each.may_be_usable or chosen is None
    ]
    return listed[:_MOST_LISTED]


def _why_none(found: Target, lines: list[Line], query: Query) -> CkptdError:
    current = _current(found, lines)
    if (
        all(never_finished(series) and not run.had_a_whole_save(series.name) for run, series in current)
        and not found.key
    ):
        names = sorted({candidate.name.series for run in found.runs for candidate in run.candidates.values()})
        others = (
            f" in the series {' or '.join(query.series)}; found: {', '.join(names) or 'none'}"
            if query.series
            else ""
        )
        unfinished = "; its first save never finished" if current else ""
        return NoCheckpoints(f"{found.path} has no checkpoints yet{others}{unfinished}")
    everything = _bad_saves(
        found, lines, lambda _, s: [c for c in s.checkpoints if found.key in (None, c.key)], None
    )
    has_weights = any(each.may_be_usable for _, series in current for each in series.checkpoints)
    advice = (
        "--weights accepts a save that holds weights only"
        if has_weights
        else "see `ckptd ls` and `ckptd why`"
    )
    return Damaged(
        f"no checkpoint in {found.path} is usable; {advice}" + "".join(f"\n  {line}" for line in everything)
    )
