"""Puts a series in the order of writing, judges it, and marks what a rollback left behind."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from ckptd.history.additions import with_conversions
from ckptd.history.changes import restored_at, sequence_of, started_at, tensor_times, written_at
from ckptd.history.evidence import Evidence
from ckptd.history.lone_copies import mark_lone_copies
from ckptd.history.numbering import with_name_evidence
from ckptd.history.selection import CLEAR_GAP_S
from ckptd.history.shares import may_be_a_share
from ckptd.history.verdicts import Verdict, verdicts
from ckptd.layouts.counters import DATE_FROM
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.findings import FindingCode, State
from ckptd.model.position import UNKNOWN, Position
from ckptd.model.reasons import MAY_BE_A_SHARE, Reason, Why
from ckptd.model.records import Annotation, CheckpointInfo, Manifest
from ckptd.model.scores import LoggedSave, Metrics, merge_scores
from ckptd.model.structs import replace
from ckptd.names.kinds import is_temporary, is_tensor_file, is_text_record

# Takes a checkpoint's description, step, epoch and time of writing. Gives the scores that logs hold for it.
ScoreLookup = Callable[[CheckpointInfo, int | None, int | None, float], LoggedSave]

_ROUNDING_S = 1e-3  # between a file's time in nanoseconds and the same time as a float


class ScoreLogs(NamedTuple):
    """The logs that give a run's checkpoints their scores."""

    lookup: ScoreLookup = lambda *_: LoggedSave()
    setting: str = ""  # the log that `scores` names
    modified: float = 0.0  # its mtime


_NO_LOGS = ScoreLogs()


def judge_series(
    found: Sequence[Evidence],
    settled_before: float,
    quarantined: Sequence[Checkpoint] = (),
    excused: Collection[str] = (),
    logs: ScoreLogs = _NO_LOGS,
) -> tuple[Checkpoint, ...]:
    """Return the checkpoints, the last written first.

    A checkpoint's manifest may differ from the one in its evidence. The caller should then store it.
    """
    positions = _positions(found)
    sequences = _sequences(found, positions)
    oldest_first = sorted(
        found,
        key=lambda evidence: (
            *_order(evidence, sequences[evidence.key], positions[evidence.key]),
            written_at(evidence.manifest),
            evidence.candidate.name.number or 0,
            evidence.location is not Location.GUARD,  # after a run was copied, both wait to be verified
        ),
    )
    oldest_first = with_name_evidence(oldest_first)
    checkpoints = [
        _checkpoint(
            evidence,
            verdict,
            sequences[evidence.key],
            positions[evidence.key],
            logs,
            settled_before,
        )
        for evidence, verdict in zip(
            oldest_first, verdicts(oldest_first, excused, settled_before), strict=True
        )
    ]
    checkpoints = with_conversions(checkpoints)
    if quarantined:
        checkpoints = sorted(
            [*quarantined, *checkpoints],
            key=lambda save: (*_order(save, save.sequence, save.position), save.written),
        )
    return mark_lone_copies(list(mark_superseded(checkpoints[::-1])))


def _order(save: Evidence | Checkpoint, sequence: int, position: Position) -> tuple[object, ...]:
    # An epoch's name may be saved several times, and the step inside shows which version is the later.
    is_epoch = save.candidate.name.epoch is not None and save.candidate.name.step is None
    step = save.description.step if is_epoch else 0
    return sequence, position.unknown_last, math.inf if step is None else step


def holds_no_model(series: Series) -> bool:
    """Whether none of its files ever held weights, and at least one is whole and holds something else."""
    checkpoints = series.checkpoints
    if any(c.manifest.baseline or c.description.has_weights or c.origin or c.share for c in checkpoints):
        return False
    return any(
        save.manifest.reading
        and not save.manifest.reading.findings
        and any(is_tensor_file(member.name) for member in save.candidate.members)
        for save in checkpoints
    )


def _step(evidence: Evidence) -> int | None:
    name, description = evidence.candidate.name, evidence.description
    is_epoch = name.number in (description.epoch, name.epoch)
    is_no_step = description.name_counts_saves or is_epoch or (name.number or 0) >= DATE_FROM
    number = None if is_no_step else name.number
    return next((step for step in (name.step, description.step, number) if step is not None), None)


def _positions(found: Sequence[Evidence]) -> dict[str, Position]:
    """Return how far training had come at each. Names go first, since a torn checkpoint still has one."""
    stepped = [evidence for evidence in found if not evidence.has_fixed_name]
    numbers = {
        evidence.key: (
            evidence.candidate.name.epoch,
            evidence.candidate.name.step,
            evidence.candidate.name.number,
        )
        for evidence in stepped
    }
    shapes = {tuple(number is None for number in counters) for counters in numbers.values()}
    counts_saves = any(evidence.description.name_counts_saves for evidence in stepped)
    positions: dict[str, Position] = dict.fromkeys((evidence.key for evidence in found), UNKNOWN)
    if len(shapes) == 1 and not counts_saves:
        return positions | {
            key: Position(n for n in counters if n is not None) for key, counters in numbers.items()
        }
    steps = {
        evidence.key: evidence.description.step if counts_saves else _step(evidence) for evidence in stepped
    }
    return positions | {key: Position([step]) for key, step in steps.items() if step is not None}


def _sequences(found: Sequence[Evidence], positions: Mapping[str, Position]) -> dict[str, int]:
    """Return each one's sequence. A restored one goes back in just before the next higher step."""
    sequences = {evidence.key: sequence_of(evidence.manifest) for evidence in found}
    sequences |= {item.key: item.manifest.found_in for item in _wrongly_taken_for_copies(found)}
    placed = {key: position for key, position in positions.items() if position}
    ranked = (e for e in found if e.key in placed and sequences[e.key] and not _is_an_overwritten_link(e))
    by_position = sorted(ranked, key=lambda save: (placed[save.key], sequences[save.key]))
    for higher, lower in pairwise(reversed(by_position)):
        if sequences[higher.key] < sequences[lower.key] and _was_only_seen_later(
            lower.manifest, higher.manifest
        ):
            sequences[lower.key] = sequences[higher.key]
    if not (restored := [key for key in placed if not sequences[key]]):
        return sequences
    branch: list[tuple[Position, int]] = []  # the current one, from its highest step down
    written = {evidence.key: written_at(evidence.manifest) for evidence in found}
    # A bad save of a lower step is no rollback, and must not turn the restored ones into one.
    sound = [
        evidence.key for evidence in found if evidence.key in placed and not _is_faulty(evidence.manifest)
    ]
    last_written = max((written[key] for key in sound if sequences[key]), default=math.inf)
    for sequence, position in sorted(((sequences[key], placed[key]) for key in sound), reverse=True):
        if sequence and (not branch or position < branch[-1][0]):
            branch.append((position, sequence))
    branch.reverse()
    by_a_slow_clock = _saved_by_a_slow_clock(found, placed)
    # After a clock has gone back, earlier saves have later times than the end of the branch.
    ends = (written[key] for key in sound if branch and (placed[key], sequences[key]) == branch[-1])
    ended = max(ends, default=math.inf)
    by_a_slow_clock |= {e.key for e in found if written[e.key] > ended and not _is_dated_ahead(e.manifest)}
    for key in restored:
        index = bisect.bisect_left(branch, (placed[key], 0))
        if index < len(branch) and branch[index][0] > placed[key]:
            sequences[key] = branch[index][1]
        elif index == len(branch) > 0 and (written[key] > last_written or key in by_a_slow_clock):
            sequences[key] = branch[-1][1]  # it was only found after a later one, which is bad or gone
    return sequences


def _wrongly_taken_for_copies(found: Sequence[Evidence]) -> list[Evidence]:
    """Return the supposed copies that were written after a save which came with them and has proved new."""
    first_new: dict[int, float] = {}  # by the sequence in which they were found
    for new in (item.manifest for item in found if not item.origin):
        if new.reading and new.reading.signature and sequence_of(new) == new.found_in:
            first_new[new.found_in] = min(written_at(new), first_new.get(new.found_in, math.inf))
    copies = (item for item in found if item.manifest.has_copied_times and not item.origin)
    return [
        item for item in copies if written_at(item.manifest) > first_new.get(item.manifest.found_in, math.inf)
    ]


def _is_an_overwritten_link(evidence: Evidence) -> bool:
    """Whether it is a guard copy that has the times of a later save, which was written over its original."""
    manifest = evidence.manifest
    before = manifest.baseline.members if evidence.origin and manifest.baseline else manifest.members
    return sorted(tensor_times(before)) != sorted(tensor_times(manifest.members))


def _saved_by_a_slow_clock(found: Sequence[Evidence], placed: Mapping[str, Position]) -> set[str]:
    """Return the keys of the saves that may seem restored only because their writer's clock was behind.

    Each has a bad save ahead of it, and is as old as its mtime says, which a file from a backup is not.
    """
    bad = [placed[item.key] for item in found if item.key in placed and _is_faulty(item.manifest)]
    furthest = max(bad, default=UNKNOWN)
    behind = (item for item in found if bad and item.key in placed and placed[item.key] < furthest)
    return {
        item.key for item in behind if item.manifest.quiet_since < written_at(item.manifest) + CLEAR_GAP_S
    }


def _was_only_seen_later(lower: Manifest, higher: Manifest) -> bool:
    """Whether the files' own times show that a save with a later sequence was in fact written first.

    Through an NFS cache, a host may see a save, or its end, only after the next one, and each host numbers
    what it sees for itself. A ctime says nothing here, since a guard's link changes it.
    """
    if lower.has_copied_times or higher.has_copied_times:
        return False
    if _is_dated_ahead(lower) and _is_dated_ahead(higher):  # then only the server's own times compare
        return max(tensor_times(lower.members)) < min(tensor_times(higher.members))
    return written_at(lower) < started_at(higher)


def _is_dated_ahead(manifest: Manifest) -> bool:
    """Whether a file server's fast clock has dated it. The times of a known copy are not the save's."""
    ended = max(tensor_times(manifest.members), default=0) / 1e9
    return written_at(manifest) == manifest.quiet_since < ended - _ROUNDING_S


def _is_faulty(manifest: Manifest) -> bool:
    reading = manifest.reading
    return bool(reading and (reading.findings or any(nonfinite.certain for nonfinite in reading.nonfinite)))


def _checkpoint(
    evidence: Evidence,
    verdict: Verdict,
    sequence: int,
    position: Position,
    logs: ScoreLogs,
    settled_before: float,
) -> Checkpoint:
    candidate, manifest, description = evidence.candidate, verdict.manifest, evidence.description
    annotation, step, written = evidence.annotation, _step(evidence), written_at(manifest)
    epoch = candidate.name.epoch if description.epoch is None else description.epoch
    # In a name, a score is rounded, and one that was never logged shows as 0.
    named: Metrics = {name: v if math.isfinite(v) else None for name, v in candidate.name.metrics if v != 0}
    in_logs = logs.lookup(description, step, epoch, written)
    manifest, logged = _remember(manifest, in_logs.scores, logs)
    return Checkpoint(
        candidate=candidate,
        manifest=manifest,
        description=description,
        state=verdict.state,
        location=evidence.location,
        origin=evidence.origin,
        step=step,
        epoch=epoch,
        metrics=merge_scores(
            named, evidence.scores, logged, description.metrics, annotation.scores if annotation else {}
        ),
        logged_in=in_logs.sources,
        scored_at=_scored_at(manifest, annotation),
        findings=verdict.findings,
        smaller_than=verdict.smaller_than,
        written=written,
        sequence=sequence,
        position=position,
        settled=manifest.quiet_since <= settled_before,
        restored_at=restored_at(manifest),
        ever_whole=_was_ever_whole(evidence, verdict),
        annotation=annotation,
        awaits_digest=evidence.awaits_digest and verdict.state is State.UNVERIFIED,
        holds=evidence.holds,
        protections=(*evidence.protections, *_doubts(evidence, verdict)),
    )


def _scored_at(manifest: Manifest, annotation: Annotation | None) -> float:
    notes = (member.mtime_ns for member in manifest.members if is_text_record(member.name))
    return max(
        max(notes, default=0) / 1e9,  # any of them may be an evaluator's
        sighting.logged_at if (sighting := manifest.current_sighting) else 0.0,
        annotation.scored_at if annotation else 0.0,
    )


def _remember(manifest: Manifest, logged: Metrics, logs: ScoreLogs) -> tuple[Manifest, Metrics]:
    """Return the manifest with these logged scores in it, and them with any that the log has since lost."""
    if not (sighting := manifest.current_sighting):
        return manifest, logged
    known = sighting.logged_scores.get(logs.setting, {})
    if logged.items() <= known.items():
        return manifest, known
    scores = sighting.logged_scores | {logs.setting: known | logged}
    sighting = replace(sighting, logged_scores=scores, logged_at=logs.modified)
    return replace(manifest, sighting=sighting), known | logged


def _doubts(evidence: Evidence, verdict: Verdict) -> Iterator[Reason]:
    """Yield the reasons to keep files in a run that may not be what their name suggests."""
    if evidence.location is not Location.RUN:
        return
    if evidence.awaits_digest and verdict.state is State.UNVERIFIED:
        yield Why.NOT_READ.reason("has a score or other note that applies once it is verified again")
    if verdict.manifest.was_nonfinite and verdict.state is State.UNVERIFIED:
        yield Why.DAMAGE_EVIDENCE.reason("may be the first non-finite save")
    is_in_doubt = verdict.state is not State.GOOD and may_be_a_share(evidence)
    if is_in_doubt and not (evidence.annotation and evidence.annotation.rejected):
        yield MAY_BE_A_SHARE
    if evidence.candidate.has_event_file:
        yield Why.MAY_BE_NO_CHECKPOINT.reason("holds a TensorBoard log, which may be the only copy")
    if evidence.candidate.is_archived:
        yield Why.MAY_BE_NO_CHECKPOINT.reason("is in an archive")
    names = [member.name for member in evidence.candidate.members]
    has_model_files = any(is_tensor_file(name) or is_temporary(name) for name in names) or (
        evidence.candidate.name.is_inferred and not evidence.candidate.is_folder
    )
    if names and not evidence.description.has_weights and not has_model_files:
        yield Why.MAY_BE_NO_CHECKPOINT.reason("holds only files that are not part of a model")


def _was_ever_whole(evidence: Evidence, verdict: Verdict) -> bool:
    marker, manifest = evidence.description.marker, verdict.manifest
    has_marker = any(member.name == marker for member in manifest.members)
    if has_marker and all(finding.file != marker for finding in verdict.findings):
        return True
    # One that has always had too few files was read to the end, but it never finished.
    has_fewer_files = any(finding.code == FindingCode.FEWER_FILES for finding in verdict.findings)
    return manifest.baseline is not None and not (manifest.identity and has_fewer_files)


def mark_superseded(newest_first: list[Checkpoint]) -> Iterator[Checkpoint]:
    """Mark each checkpoint that was followed by a good one of the same or a lower step.

    A weights-only checkpoint supersedes only its like, since it must never cost a resumable one its place.
    """
    # The lowest position so far, with its path: among all good ones, and among the resumable ones.
    lowest: dict[bool, tuple[Position, str]] = {}
    # A copy stands beside its original if only it still has the optimizer that every save overwrites.
    copies: dict[str, list[str]] = defaultdict(list)
    for checkpoint in newest_first:
        position = checkpoint.position
        if not position or checkpoint.location is Location.QUARANTINE:
            yield checkpoint
            continue
        is_weights_only = checkpoint.description.has_weights and not checkpoint.resumable
        later = lowest.get(not is_weights_only)
        is_superseded = (
            later is not None and later[0] <= position and later[1] not in copies.get(checkpoint.key, ())
        )
        yield replace(checkpoint, superseded_by=later[1]) if later and is_superseded else checkpoint
        if checkpoint.origin:
            copies[checkpoint.origin.key].append(checkpoint.path)
        if checkpoint.usable and not checkpoint.is_withdrawn:
            own = position, checkpoint.path
            for is_resumable in {False, checkpoint.resumable}:
                lowest[is_resumable] = min(lowest.get(is_resumable, own), own)
