"""What people say about saves: pin, reject, accept and score."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ckptd.client.finding import Target
from ckptd.client.lines import lines_of
from ckptd.client.reader import Reader, record
from ckptd.errors import TryAgain, UsageError
from ckptd.history.changes import tensor_times
from ckptd.history.wording import describe_findings
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.findings import ACCEPTABLE, FindingCode, State
from ckptd.model.records import Annotation
from ckptd.model.scores import Metrics
from ckptd.store import holds, journal
from ckptd.store.deletion import recover
from ckptd.store.locks import move_lock
from ckptd.survey.run import Run, series_note_key


def pin(found: Target, reader: Reader, reason: str | None) -> Path:
    run, key, checkpoint = _the_checkpoint(found, reader)
    with _writing(run):
        recover(run.state)
        try:
            holds.Hold(run.state, key, f"pinned: {reason}" if reason else "pinned", None)
            is_there = (fresh := found.fresh(run)) and key in fresh.candidates
        except holds.BeingMoved:
            is_there = False
        if not is_there:
            holds.unpin(run.state, key)
            raise TryAgain(f"{found.path} was being deleted or moved, and is not pinned")
    _journal(run, "pinned", key, checkpoint, reason or "")
    return run.path / checkpoint.path


def unpin(found: Target, reader: Reader) -> bool:
    run, key, checkpoint = _the_checkpoint(found, reader)
    with _writing(run):
        was_pinned = holds.unpin(run.state, key)
    if was_pinned:
        _journal(run, "unpinned", key, checkpoint, "")
    return was_pinned


def reject(
    found: Target, reader: Reader, after: int | None, series: Sequence[str], reason: str | None
) -> list[Path]:
    """One save or, with `after`, every save of the series beyond that step."""
    if after is None:
        run, _, named = _the_checkpoint(found, reader)
        twins = next(each for each in run.series if named in each.checkpoints).checkpoints
        chosen = [(run, each) for each in twins if each is named or _is_copy_of(each, named)]
    else:
        if not (lines := lines_of(found, series, reader)) or found.key:
            raise UsageError(f"--after takes the folder of a run, and {found.path} is none")
        chosen = []
        for run, name in lines[:1] if series else lines:
            reader.probe(run)
            saves = [
                each
                for s in run.series
                if s.name == name
                for each in s.checkpoints
                if each.location is not Location.QUARANTINE
            ]
            chosen += [(run, c) for c in saves if (c.step_or_epoch or 0) > after]
    why = reason or ("by hand" if after is None else f"after step {after}")
    # Once at once, and once more with the identity, which makes the note outlast a copy of the run.
    for is_second_time in (False, True):
        for run, checkpoint in chosen:
            if is_second_time and checkpoint.state is State.UNVERIFIED and checkpoint.key in run.candidates:
                reader.read(run, checkpoint.key)
            _annotate(found, run, checkpoint.key, lambda note: replace(note, rejected=why))
    for run, checkpoint in chosen:
        _journal(run, "rejected", checkpoint.key, checkpoint, why)
    return [run.path / checkpoint.path for run, checkpoint in chosen]


def accept(found: Target, reader: Reader) -> str | None:
    """Returns what was overruled, or None if the save was good already."""
    run, key, _ = _the_checkpoint(found, reader)
    reader.read(run, key)
    checkpoint = run.checkpoints[key]
    verdicts = [finding for finding in checkpoint.findings if finding.state]
    if any(finding.code not in ACCEPTABLE for finding in verdicts) or not checkpoint.description.has_weights:
        raise UsageError(
            f"{found.path} cannot be accepted, since it cannot be loaded: {describe_findings(checkpoint)}"
        )
    if not verdicts and not checkpoint.rejected:
        return None
    overruled = describe_findings(checkpoint)
    labels = tuple(finding.label for finding in verdicts if finding.code != FindingCode.NONFINITE)
    reading, series = run.memory.manifests[key].reading, run.candidates[key].name.series
    if reading and any(finding.code == FindingCode.NONFINITE for finding in verdicts):
        known = run.memory.records.annotations.get(
            series_note_key(series), Annotation(series_note_key(series))
        )
        with _writing(run):
            run.state.write(
                replace(known, excused=tuple({*known.excused, *(each.tensor for each in reading.nonfinite)}))
            )
    _annotate(found, run, key, lambda note: replace(note, rejected=None, accepted=(*note.accepted, *labels)))
    if found.fresh(run) and key in run.checkpoints and run.checkpoints[key].state is State.UNVERIFIED:
        reader.read(run, key)
        _annotate(found, run, key, lambda note: note)
    _journal(run, "accepted", key, checkpoint, overruled)
    return overruled


def score(found: Target, reader: Reader, scores: Metrics) -> None:
    run, key, checkpoint = _the_checkpoint(found, reader)
    if checkpoint.state is State.UNVERIFIED:
        reader.read(run, key)
    _annotate(found, run, key, lambda note: replace(note, scores=note.scores | scores))
    _journal(run, "scored", key, checkpoint, ", ".join(f"{name}={value}" for name, value in scores.items()))


def _the_checkpoint(found: Target, reader: Reader) -> tuple[Run, str, Checkpoint]:
    run, key = found.the_save()
    reader.probe(run)
    if key not in run.checkpoints:
        raise UsageError(f"{found.path} holds no model, so ckptd leaves it alone as it is")
    return run, key, run.checkpoints[key]


def _is_copy_of(other: Checkpoint, named: Checkpoint) -> bool:
    """`last.ckpt` would bring a rejected step straight back."""
    return (
        other.has_fixed_name
        and other.location is not Location.QUARANTINE
        and named.step is not None
        and other.step == named.step
    )


def _annotate(found: Target, run: Run, key: str, change: Callable[[Annotation], Annotation]) -> None:
    members = run.candidates[key].members if key in run.candidates else None
    with _writing(run), move_lock(run.state):
        if not found.fresh(run) or key not in run.candidates or run.candidates[key].members != members:
            raise TryAgain(
                f"a save in {run.path} changed or vanished meanwhile; look at `ckptd ls` and try again"
            )
        evidence = run.evidence(key)
        written_ns = max(tensor_times(evidence.manifest.members), default=0)
        note = replace(
            change(evidence.annotation or Annotation(key)),
            key=key,
            identity=run.identity(key),
            written_ns=written_ns,
        )
        run.state.write(note)
        # A guarded copy outlives its original, and so must what was said about it.
        for copy in run.memory.records.copies:
            if copy.record.key == key and copy.record.baseline.identity == note.identity:
                run.state.write(replace(note, key=copy.candidate.key))
        record(run)


@contextmanager
def _writing(run: Run) -> Iterator[None]:
    if run.memory.records.error:
        raise UsageError(f"{run.path} cannot be changed, because {run.memory.records.error}")
    try:
        run.state.create()
        record(run)
        yield
    except OSError as error:
        raise TryAgain(f"cannot write in {run.state.path}: {error.strerror}") from None


def _journal(run: Run, event: str, key: str, checkpoint: Checkpoint, reason: str) -> None:
    names = run.candidates[key].entries if key in run.candidates else (checkpoint.path,)
    journal.record(run.state, event, names, reason, checkpoint.step)
