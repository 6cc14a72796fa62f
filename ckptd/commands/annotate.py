"""What people say about checkpoints: reject, accept and score."""

import itertools
import math
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ckptd.catalog.index import correct_index
from ckptd.catalog.job_records import clear_job_start, write_end
from ckptd.catalog.run import Run
from ckptd.engine.reader import Reader
from ckptd.errors import TryAgain, UsageError
from ckptd.events import log
from ckptd.history import succession
from ckptd.history.changes import tensor_times
from ckptd.history.health import healthy_before
from ckptd.history.selection import beyond_step, fixed_names_end
from ckptd.history.wording import describe_findings, describe_suspicion
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.findings import ACCEPTABLE, FindingCode, State
from ckptd.model.health import Suspicion
from ckptd.model.records import Annotation, Cutoff, JobEnd, series_annotation_key
from ckptd.model.scores import Metrics
from ckptd.model.structs import replace
from ckptd.planner.reads import verify_task
from ckptd.resume.select_series import SeriesView, UnknownSeries, select_groups, views_of
from ckptd.resume.target import Target
from ckptd.retention.forecast import once_settled
from ckptd.store import journal
from ckptd.store.locks import move_lock
from ckptd.units import format_list


def reject(
    target: Target, reader: Reader, after: int | None, series: Sequence[str], reason: str | None
) -> list[Path]:
    """Reject one checkpoint or, with `after`, all of the series beyond that step. Return their paths."""
    chosen = _with_its_copies(target, reader) if after is None else _after(target, reader, after, series)
    why = reason or ("by hand" if after is None else f"after step {after}")

    def rejected(annotation: Annotation) -> Annotation:
        return replace(annotation, rejected=why, judged_at=time.time())

    _warn_if_nothing_is_left(target, chosen)
    _warn_if_the_healthy_one_goes(target, chosen)
    if after is not None:
        _note_for_the_mirror(target, _series_of(target, reader, series), after, why)
    for checkpoint in chosen:
        _annotate(target, checkpoint, rejected)
        run = target.catalog.runs[checkpoint.candidate.run]
        journal.record(run.state, "rejected", checkpoint.names, why, checkpoint.step)
    # The rejections are in force by now. With its digest, each also outlasts a copy of the run.
    for checkpoint in (save for save in chosen if save.needs_verifying):
        reader.read(target.catalog.runs[checkpoint.candidate.run], verify_task(checkpoint))
        _annotate(target, checkpoint, rejected)
    return [checkpoint.full_path for checkpoint in chosen]


def accept(target: Target, reader: Reader) -> str | None:
    """Overrule a verdict or a rejection. Return what was overruled, or None if it was good already."""
    run, checkpoint = the_checkpoint(target, reader)
    reader.read(run, verify_task(checkpoint))
    checkpoint = _current(target, checkpoint)
    overruled = describe_findings(checkpoint)
    if not checkpoint.verdict_codes <= ACCEPTABLE or not checkpoint.description.has_weights:
        raise UsageError(f"{target.path} cannot be accepted, since it cannot be loaded: {overruled}")
    released = _release_fuller_ones(target, run, checkpoint)
    if not overruled and checkpoint.suspicions:
        _accept_suspicions(target, run, checkpoint.candidate.name.series, checkpoint.suspicions)
        return describe_suspicion(checkpoint)
    if not overruled and run.state.mirror_link.exists():  # another machine may have rejected it
        _annotate(target, checkpoint, lambda old: replace(old, judged_at=time.time()))
    if not overruled:
        return f"that {format_list(released)} holds more, and so had to stay" if released else None
    if FindingCode.NONFINITE in checkpoint.verdict_codes:
        _excuse_nonfinite(run, checkpoint)
    labels = [
        finding.label
        for finding in checkpoint.findings
        if finding.state and finding.code != FindingCode.NONFINITE
    ]
    _annotate(
        target,
        checkpoint,
        lambda old: replace(old, rejected=None, judged_at=time.time(), accepted=(*old.accepted, *labels)),
    )
    if (checkpoint := _current(target, checkpoint)).needs_verifying:
        reader.read(run, verify_task(checkpoint))
        _annotate(target, checkpoint, lambda annotation: annotation)  # now with its digest
    journal.record(run.state, "accepted", checkpoint.names, overruled, checkpoint.step)
    return overruled


def accept_run(target: Target, reader: Reader, after: int | None, series: Sequence[str]) -> list[str]:
    """Take back the rejections beyond the step `after` or, without one, accept the run's suspicions.

    Return a line for each thing that was accepted.
    """
    if after is not None:
        rejected = [save for save in _after(target, reader, after, series) if save.rejected]
        views = _series_of(target, reader, series)
        _note_for_the_mirror(target, views, after, None)
        for save in rejected:
            _annotate(
                target, save, lambda annotation: replace(annotation, rejected=None, judged_at=time.time())
            )
            state = target.catalog.runs[save.candidate.run].state
            journal.record(state, "accepted", save.names, f"rejected: {save.rejected}", save.step)
        moved = (save for view in views for save in view.series.at(Location.QUARANTINE) if save.rejected)
        if names := [save.names[0] for save in moved if (save.step_or_epoch or 0) > after]:
            undo = f"`ckptd repair {shlex.quote(str(target.path))} --undo`"
            raise UsageError(
                f"still rejected, in quarantine: {format_list(names)}; run {undo}, and then this again"
            )
        return [f"accepted {save.full_path}" for save in rejected]
    lines = []
    for snapshot, found in _series_of(target, reader, series):
        if suspicions := found.suspicions:
            _accept_suspicions(target, target.catalog.runs[snapshot.path], found.name, suspicions)
        lines += [
            f"accepted step {suspicion.step} of {snapshot.path} despite: {suspicion.message}"
            for suspicion in suspicions
        ]
    return lines


def accept_silence(target: Target, reader: Reader, series: Sequence[str]) -> bool:
    """Mark a run as finished if the daemon has it as stalled. Return whether it had."""
    runs = [target.catalog.runs[snapshot.path] for snapshot, _ in _series_of(target, reader, series)]
    stalled = [run for run in runs if _is_quiet_for_too_long(run)]
    for run in stalled:
        with writing_state(run):
            write_end(run, JobEnd(time.time(), finished=True))
            clear_job_start(run)
    return bool(stalled)


def _is_quiet_for_too_long(run: Run) -> bool:
    last = max((save.written for save in run.snapshot().checkpoints.values()), default=math.inf)
    return time.time() >= last + (run.options.stall_after or math.inf)


def _note_for_the_mirror(target: Target, views: Sequence[SeriesView], after: int, reason: str | None) -> None:
    """Record a rejection or an acceptance beyond a step, for the saves that are only in a mirror."""
    for snapshot, series in views:
        run, key = target.catalog.runs[snapshot.path], series_annotation_key(series.name)
        said = series.annotation or Annotation(key)
        cutoff = Cutoff(after, time.time(), reason, fixed_names_end(series, after))
        with writing_state(run):
            run.state.write(replace(said, key=key, cutoffs=(*said.cutoffs, cutoff)))
        if run.state.mirror_link.exists():
            verdict = "rejected" if reason else "accepted"
            log.info(f"any save after step {after} that is only in the mirror is {verdict} too")


def _accept_suspicions(target: Target, run: Run, series: str, suspicions: Sequence[Suspicion]) -> None:
    key = series_annotation_key(series)
    known = run.cache.records.annotations.get(key, Annotation(key))
    with writing_state(run):
        run.state.write(
            replace(known, accepted=(*known.accepted, *(doubt.identifier for doubt in suspicions)))
        )
    for suspicion in suspicions:
        journal.record(run.state, "accepted", (series,), f"suspect: {suspicion.message}", suspicion.step)
    if target.rescan(run):
        correct_index(run)


def _warn_if_nothing_is_left(target: Target, rejected: Sequence[Checkpoint]) -> None:
    keys = {(save.candidate.run, save.key) for save in rejected}
    names = {save.candidate.name.series for save in rejected}
    every = [c for run in target.runs for s in run.snapshot().series if s.name in names for c in s.available]
    serving = [save for save in every if save.may_be_usable and save.resumable]
    if serving and all((save.candidate.run, save.key) in keys for save in serving):
        where = " on this disk" if any(run.state.mirror_link.exists() for run in target.runs) else ""
        log.warning(f"this leaves no save{where} to resume from; `ckptd accept` takes a rejection back")
        if any(run.snapshot().trash for run in target.runs):
            log.warning("the trash has earlier saves, which `ckptd undelete` brings back")


def _warn_if_the_healthy_one_goes(target: Target, rejected: Sequence[Checkpoint]) -> None:
    paths = {save.full_path for save in rejected}
    for series in (series for run in target.runs for series in run.snapshot().series):
        for suspicion in series.suspicions[:1]:
            for healthy in healthy_before(suspicion, series.available)[:1]:
                if healthy.full_path in paths:
                    what = f"{healthy.path}, the last save before the suspect step {suspicion.step}"
                    log.warning(f"this also rejects {what}; `ckptd accept` takes a rejection back")


def score(target: Target, reader: Reader, scores: Metrics) -> None:
    run, checkpoint = the_checkpoint(target, reader)
    if checkpoint.needs_verifying:
        reader.read(run, verify_task(checkpoint))
    _annotate(
        target, checkpoint, lambda said: replace(said, scores=said.scores | scores, scored_at=time.time())
    )
    listed = ", ".join(f"{name}={value}" for name, value in scores.items())
    journal.record(run.state, "scored", checkpoint.names, listed, checkpoint.step)


def the_checkpoint(target: Target, reader: Reader) -> tuple[Run, Checkpoint]:
    run, key = target.the_checkpoint()
    if not (checkpoint := reader.probe(run).checkpoints.get(key)):
        raise UsageError(f"{target.path} holds no model, so ckptd leaves it alone as it is")
    return run, checkpoint


def _current(target: Target, checkpoint: Checkpoint) -> Checkpoint:
    """List its run again, and return the checkpoint as it is judged now. Raises TryAgain if it changed."""
    path = checkpoint.candidate.run
    run = target.rescan(target.catalog.runs[path]) if path in target.catalog.runs else None
    current = run.snapshot().candidates.get(checkpoint.key) if run else None
    if run and not current:  # a guard copy leaves its series once its original is verified
        copies = (copy for series in run.snapshot().series for copy in series.duplicates)
        current = next((copy for copy in copies if copy.key == checkpoint.key), None)
    if not current or current.candidate.members != checkpoint.candidate.members:
        raise TryAgain(f"a save in {path} changed or vanished meanwhile; look at `ckptd ls` and try again")
    return current


def _with_its_copies(target: Target, reader: Reader) -> list[Checkpoint]:
    """Return the named checkpoint and any of its step under a fixed name, which would bring it back.

    A damaged one goes alone. It is rejected for its bytes, and the other may be the only sound copy.
    """
    run, named = the_checkpoint(target, reader)
    series = run.snapshot().series_named(named.candidate.name.series)
    if series is None or named.step is None:
        return [named]
    fixed = (save for save in series.available if save.has_fixed_name and save is not named)
    copies = [save for save in fixed if save.step == named.step]
    if copies and named.needs_verifying:
        reader.read(run, verify_task(named))
        named = _current(target, named)
    return [named, *copies] if named.state in (State.GOOD, State.UNVERIFIED) else [named]


def _after(target: Target, reader: Reader, step: int, series: Sequence[str]) -> list[Checkpoint]:
    if target.key or not (views := _series_of(target, reader, series)):
        raise UsageError(f"--after takes the folder of a run, which {target.path} is not")
    return [save for view in views for save in beyond_step(view.series, step)]


def _series_of(target: Target, reader: Reader, series: Sequence[str]) -> list[SeriesView]:
    """Return the series that a command about a whole run means, probed."""
    groups = select_groups(target, series, reader)
    if series and not groups and target.runs:
        raise UnknownSeries(f"{target.path} has no series called {' or '.join(series)}")
    if len(groups) > 1:
        listed = "".join(f"\n  {group[0].run}  (--series {group[0].name})" for group in groups)
        raise UsageError(f"{len(groups)} series in {target.path} match; name one of them:{listed}")
    group = groups[0] if groups else []
    for ref in group:
        reader.probe(target.catalog.runs[ref.run])
    return views_of(target, group)


def _release_fuller_ones(target: Target, run: Run, accepted: Checkpoint) -> list[str]:
    """Leave to the keep rules what stays because the series, up to `accepted`, came to hold less."""
    series = run.snapshot().series_named(accepted.candidate.name.series)
    every = series.available if series else []
    since = list(itertools.dropwhile(lambda other: other.key != accepted.key, every))
    keys = {save.smaller_than for save in since} | ({accepted.key} & {save.smaller_than for save in every})
    answers = succession.successors_in(once_settled(series, and_verified=True)) if series else {}
    up_to_it = {save.key for save in since}
    keys |= {
        key
        for key, answer in answers.items()
        if isinstance(answer, succession.Refusal)
        and answer.objection in succession.ACCEPTABLE
        and key in up_to_it
    }
    fuller = [
        save for save in every if save.key in keys and not (save.annotation and save.annotation.released)
    ]
    for save in fuller:
        _annotate(target, save, lambda annotation: replace(annotation, released=True))
    return [save.path for save in fuller]


def _excuse_nonfinite(run: Run, checkpoint: Checkpoint) -> None:
    """Let the tensors that are not finite in this checkpoint be so in its whole series."""
    key, reading = series_annotation_key(checkpoint.candidate.name.series), checkpoint.manifest.reading
    known = run.cache.records.annotations.get(key, Annotation(key))
    tensors = {nonfinite.tensor for nonfinite in reading.nonfinite} if reading else set()
    with writing_state(run):
        run.state.write(replace(known, excused=tuple(sorted({*known.excused, *tensors}))))


def _annotate(target: Target, checkpoint: Checkpoint, change: Callable[[Annotation], Annotation]) -> None:
    run, key = target.catalog.runs[checkpoint.candidate.run], checkpoint.key
    with writing_state(run), move_lock(run.state):
        checkpoint = _current(target, checkpoint)
        annotation = replace(
            change(checkpoint.annotation or Annotation(key)),
            key=key,
            identity=checkpoint.manifest.identity,
            signature=checkpoint.manifest.signature,
            written_ns=max(tensor_times(checkpoint.manifest.members), default=0),
        )
        _pass_on_to_copies(run, run.cache.records.annotations.get(key))  # it may be about an earlier version
        run.state.write(annotation)
        # An outdated one would count again if another entry became the main one.
        for entry in run.cache.records.annotations.keys() & set(checkpoint.candidate.entries) - {key}:
            run.state.write(replace(annotation, key=entry))
        for copy in _copies_of(run, annotation):
            run.state.write(replace(annotation, key=copy))
        run.try_flush()
    if target.rescan(run):
        correct_index(run)


def _copies_of(run: Run, annotation: Annotation) -> list[str]:
    """Return the keys of the guard copies that it is about too, and that will outlive their original."""
    copies = (copy for copy in run.cache.records.copies if annotation.key in copy.record.names.values())
    return [copy.candidate.key for copy in copies if copy.record.baseline.identity == annotation.identity]


def _pass_on_to_copies(run: Run, annotation: Annotation | None) -> None:
    for copy in _copies_of(run, annotation) if annotation else ():
        if annotation and copy not in run.cache.records.annotations:
            run.state.write(replace(annotation, key=copy))


@contextmanager
def writing_state(run: Run) -> Iterator[None]:
    if error := run.cache.records.error:
        raise UsageError(f"{run.path} cannot be changed, because {error}")
    try:
        run.create_state()
        run.try_flush()
        yield
    except OSError as failure:
        raise TryAgain(f"cannot write {failure.filename or run.state.path}: {failure.strerror}") from None
