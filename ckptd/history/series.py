"""Puts a series' saves in the order of writing, judges them, and marks those that a rollback left behind."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

from ckptd.history.changes import restored_at, sequence_of, written_at
from ckptd.history.verdicts import Evidence, Verdict, verdicts
from ckptd.layouts.names import is_temporary, is_tensor_file
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.files import Naming
from ckptd.model.findings import FindingCode, State
from ckptd.model.records import CheckpointInfo, Manifest
from ckptd.model.scores import Metrics

LoggedScores = Callable[[CheckpointInfo, int | None, int | None, float], Metrics]


def judge_series(
    name: str,
    saves: list[Evidence],
    quarantined: list[Checkpoint],
    excused: Collection[str],
    logged: LoggedScores,
    settled_before: float,
) -> tuple[Series | None, list[Manifest]]:
    """Also returns the manifests that have changed. There is no series where the files are no model's."""
    if not quarantined and _are_not_checkpoints(saves):
        return None, []
    positions = _positions(saves)
    saves = sorted(
        saves,
        key=lambda e: _order(sequence_of(e.manifest), positions[e.candidate.key], written_at(e.manifest), e),
    )
    judged = list(verdicts(saves, excused, settled_before))
    unconfirmed = _number_is_unconfirmed(saves)
    checkpoints = [
        _checkpoint(evidence, verdict, positions[evidence.candidate.key], logged, settled_before, unconfirmed)
        for evidence, verdict in zip(saves, judged, strict=True)
    ]
    if quarantined:
        checkpoints = sorted(
            quarantined + checkpoints, key=lambda c: _order(c.sequence, c.position, c.written)
        )
    changed = [v.manifest for e, v in zip(saves, judged, strict=True) if v.manifest != e.manifest]
    return Series(name, tuple(_mark_superseded(checkpoints[::-1]))), changed


def _order(
    sequence: int, position: tuple[int, ...] | None, written: float, evidence: Evidence | None = None
) -> tuple[object, ...]:
    number = evidence.candidate.name.number if evidence else None
    return sequence, position or (math.inf,), written, number or 0


def _are_not_checkpoints(saves: list[Evidence]) -> bool:
    readings = [evidence.manifest.reading for evidence in saves]
    if any(e.manifest.baseline for e in saves) or any(r and r.description.has_weights for r in readings):
        return False
    return any(
        reading
        and not reading.findings
        and any(is_tensor_file(member.name) for member in evidence.candidate.members)
        for evidence, reading in zip(saves, readings, strict=True)
    )


def _description(evidence: Evidence) -> CheckpointInfo:
    reading = evidence.manifest.reading
    return reading.description if reading else CheckpointInfo("unknown", evidence.candidate.entries[0])


def _step(evidence: Evidence) -> int | None:
    name, description = evidence.candidate.name, _description(evidence)
    number = None if description.name_counts_saves or description.epoch == name.number else name.number
    return next((step for step in (name.step, description.step, number) if step is not None), None)


def _positions(saves: list[Evidence]) -> dict[str, tuple[int, ...] | None]:
    """Names come first where they are all alike, since a torn save still has its name."""
    in_line = [evidence for evidence in saves if evidence.candidate.name.naming is not Naming.FIXED]
    numbers = {
        e.candidate.key: (e.candidate.name.epoch, e.candidate.name.step, e.candidate.name.number)
        for e in in_line
    }
    shapes = {tuple(number is None for number in each) for each in numbers.values()}
    counts_saves = any(_description(evidence).name_counts_saves for evidence in in_line)
    positions: dict[str, tuple[int, ...] | None] = dict.fromkeys(evidence.candidate.key for evidence in saves)
    if len(shapes) == 1 and not counts_saves:
        return positions | {key: tuple(n for n in each if n is not None) for key, each in numbers.items()}
    steps = {e.candidate.key: _description(e).step if counts_saves else _step(e) for e in in_line}
    return positions | {key: (step,) for key, step in steps.items() if step is not None}


def _number_is_unconfirmed(saves: list[Evidence]) -> bool:
    """`model_3.pt` may be the third of an ensemble. It takes two saves that call their number a step."""
    confirmed = 0
    for evidence in saves:
        name, description = evidence.candidate.name, _description(evidence)
        if name.naming is Naming.NUMBERED and name.number is not None and description.has_weights:
            recorded = [value for value in (description.step, description.epoch) if value is not None]
            if not any(abs(value - name.number) <= 1 for value in recorded):
                return True
            confirmed += 1
    return confirmed < 2


def _checkpoint(
    evidence: Evidence,
    verdict: Verdict,
    position: tuple[int, ...] | None,
    logged: LoggedScores,
    settled_before: float,
    unconfirmed: bool,
) -> Checkpoint:
    candidate, manifest, note = evidence.candidate, verdict.manifest, evidence.note
    description, step, written = _description(evidence), _step(evidence), written_at(manifest)
    epoch = candidate.name.epoch if description.epoch is None else description.epoch
    # In a name, a score is rounded, and one that was never logged shows as 0.
    named: Metrics = {name: v if math.isfinite(v) else None for name, v in candidate.name.metrics if v != 0}
    protections = evidence.protections
    if candidate.name.naming is Naming.NUMBERED and unconfirmed:
        protections += ("nothing in it says that its number is a step",)
    if manifest.was_nonfinite and verdict.state is State.UNVERIFIED:
        protections += ("may be the first non-finite save",)
    names = [member.name for member in candidate.members]
    if names and not description.has_weights and not any(is_tensor_file(n) or is_temporary(n) for n in names):
        protections += ("holds only files that are no part of a model",)
    marker_is_there = description.marker in names and all(
        f.file != description.marker for f in verdict.findings
    )
    return Checkpoint(
        key=candidate.key,
        description=description,
        state=verdict.state,
        naming=candidate.name.naming,
        step=step,
        epoch=epoch,
        metrics=named
        | evidence.scores
        | logged(description, step, epoch, written)
        | description.metrics
        | (note.scores if note else {}),
        findings=verdict.findings,
        checks=manifest.reading.checks if manifest.reading else (),
        size=candidate.size,
        footprint=candidate.footprint,
        written=written,
        sequence=sequence_of(manifest),
        position=position,
        probed=manifest.reading is not None,
        settled=manifest.quiet_since <= settled_before,
        rejected=note.rejected if note else None,
        restored_at=restored_at(manifest),
        guarded=evidence.guarded,
        stands_in_line=evidence.stands_in_line,
        ever_whole=marker_is_there or (manifest.baseline is not None and _was_good(verdict)),
        holds=evidence.holds,
        protections=protections,
    )


def _was_good(verdict: Verdict) -> bool:
    """A save that has always had too few files was read to the end, but it never finished."""
    manifest = verdict.manifest
    same_files = manifest.baseline is not None and manifest.baseline.members == manifest.members
    return not (same_files and any(finding.code == FindingCode.FEWER_FILES for finding in verdict.findings))


def _mark_superseded(newest_first: list[Checkpoint]) -> list[Checkpoint]:
    """A weights-only save supersedes only its like, since it must never cost a resumable one its place."""
    lowest: dict[bool, tuple[tuple[int, ...], str]] = {}
    marked = []
    for checkpoint in newest_first:
        position = checkpoint.position
        if position is not None and checkpoint.restored_at is None and not checkpoint.quarantined:
            is_weights_only = (
                checkpoint.probed and checkpoint.description.has_weights and not checkpoint.resumable
            )
            later = lowest.get(not is_weights_only)
            if later and later[0] <= position:
                checkpoint = replace(checkpoint, superseded_by=later[1])
            if checkpoint.state is State.GOOD and not checkpoint.rejected:
                for kind in {False, checkpoint.resumable}:
                    lowest[kind] = min(
                        lowest.get(kind, (position, checkpoint.path)), (position, checkpoint.path)
                    )
        marked.append(checkpoint)
    return marked
