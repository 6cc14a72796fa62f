"""What in a run needs a person, each with its fix."""

import shlex
from collections.abc import Iterator, Mapping

from ckptd.history.selection import by_mtime_if_it_disagrees, is_on_current_branch, resume_point
from ckptd.history.wording import describe_findings, next_step, way_back
from ckptd.layouts.layout import layouts
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.findings import DAMAGED, FindingCode, State
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.reasons import Reason, Why
from ckptd.model.snapshot import RunSnapshot
from ckptd.names.reading import pointer_names
from ckptd.planner.score_problems import score_problems
from ckptd.retention.guard_copies import guarded_until, resume_points
from ckptd.retention.watched_run import WatchedRun

_MOST_PER_SERIES = 10
# Checkpoints that vanish on this many separate occasions are no one's tidying by hand.
_ROTATIONS = 3


def run_problems(run: WatchedRun, reasons: Mapping[str, list[Reason]], now: float) -> Iterator[Problem]:
    snapshot, where = run.snapshot, str(run.snapshot.path)
    if snapshot.state_error:
        fix = "upgrade this ckptd, or run it as the user who owns the state folder"
        yield Problem(
            ProblemCode.STATE_UNUSABLE,
            where,
            f"ckptd only reads this run, because {snapshot.state_error}",
            fix,
        )
    if snapshot.damaged_annotations:
        message = "a rejection, acceptance or score is lost; its save is kept"
        fix = "remove the file and give that command again"
        yield Problem(ProblemCode.NOTE_DAMAGED, str(snapshot.damaged_annotations[0]), message, fix)
    if snapshot.damaged_records:
        message = "the save beside this record is kept, but cannot be resumed from"
        fix = "move the save back into the run under a name with its step, or remove its folder"
        yield Problem(ProblemCode.NOTE_DAMAGED, str(snapshot.damaged_records[0]), message, fix)
    if snapshot.score_error:
        fix = "correct the file or the `scores` setting; nothing in this run is deleted until then"
        yield Problem(ProblemCode.SCORES_UNREADABLE, where, snapshot.score_error, fix)
    for series in snapshot.series:
        for save in list(filter(_needs_attention, series.checkpoints))[:_MOST_PER_SERIES]:
            yield Problem(
                save.state, str(save.full_path), describe_findings(save), next_step(save, save.full_path)
            )
        name = f"{series.name}: " if snapshot.has_several_series else ""
        for code, message, fix in _series_problems(run, series, reasons, now):
            yield Problem(code, where, name + message, fix)
        yield from _tracker_problems(snapshot, series)


def _needs_attention(checkpoint: Checkpoint) -> bool:
    is_changing = checkpoint.verdict_codes == {FindingCode.CHANGED} or not checkpoint.settled
    is_bad = checkpoint.state in DAMAGED or (checkpoint.state is State.UNREADABLE and not is_changing)
    has_own_problem = checkpoint.verdict_codes == {FindingCode.NOTE_DAMAGED}
    return is_bad and not checkpoint.is_set_aside and not has_own_problem


def _series_problems(
    run: WatchedRun, series: Series, reasons: Mapping[str, list[Reason]], now: float
) -> Iterator[tuple[ProblemCode, str, str]]:
    """Yield each problem's code, message and fix."""
    policy, checkpoints = run.policy, series.checkpoints
    if not (
        series.is_final or any(save.may_be_usable or save.state is State.WRITING for save in checkpoints)
    ):
        quoted = shlex.quote(str(run.snapshot.path))
        fix = f"see `ckptd ls {quoted}`; nothing in it is deleted until a good save arrives"
        yield ProblemCode.NO_GOOD_SAVE, "none of its saves is good", fix
    for suspicion in {suspicion.step: suspicion for suspicion in series.suspicions}.values():
        fix = way_back(
            suspicion, series, run.snapshot.path, run.snapshot.has_several_series, bool(run.mirror)
        )
        has_steps = any(save.step_or_epoch is not None for save in checkpoints)
        where = f"at step {suspicion.step}" if has_steps else f"in {checkpoints[0].path}"
        yield ProblemCode.SUSPECT, f"{where}, {suspicion.message}", fix
    yield from score_problems(run, series, reasons)
    if left := [save for save in checkpoints if any(r.code is Why.SUPERSEDED for r in reasons[save.key])]:
        fix = "if the rollback is meant, `ckptd reject` the abandoned saves; if not, reject the new ones"
        later = left[0].superseded_by or f"a {left[0].names[0]} of an earlier step"
        yield ProblemCode.ROLLBACK, f"{later} was written after {left[0].path}, and takes its place", fix
    if by_mtime := by_mtime_if_it_disagrees(series):
        first, newest = next(filter(is_on_current_branch, checkpoints)), by_mtime[0]
        if first is not newest and first.may_be_usable and newest.may_be_usable:
            message = f"{first.path} has the highest step, but {newest.path} has the newest mtime"
            yield (
                ProblemCode.ORDER_UNCLEAR,
                message,
                "the step decides; if that is wrong, reject the stale saves",
            )
    is_guarded = now < guarded_until(series, policy)
    if is_guarded and (unguarded := [c for c in resume_points(series) if not c.manifest.identity]):
        message = f"{unguarded[0].path} is good only because it was accepted, so no copy of it can be checked"
        yield (
            ProblemCode.GUARD_FAILED,
            message,
            "copy it to a safe place yourself; the next good save is guarded",
        )
    if stuck := [c for c in checkpoints if any(r.code is Why.CANNOT_ARCHIVE for r in reasons[c.key])]:
        message = (
            f"{stuck[0].path} is good only because it was accepted, so it cannot be verified and archived"
        )
        yield ProblemCode.ARCHIVE_FAILED, message, "it stays; move it away yourself, or `ckptd reject` it"
    # To any other instance, the owner's deletions can look like a rotation.
    if run.role == "owner" and policy.keep.prunes and not policy.guard and (rotation := own_rotation(series)):
        fix = "turn the trainer's own rotation off, or set `guard: auto`"
        yield ProblemCode.ROTATION_COMPETES, rotation, fix


def own_rotation(series: Series) -> str | None:
    """Describe the trainer's own rotation, if there is a sign of one."""
    newest = next((save for save in series.at(Location.RUN) if save.usable), None)
    if newest and newest.description.own_limit:
        return f"the trainer itself keeps only its newest {newest.description.own_limit}, good or bad"
    last_but_one = min(sorted(series.recent_writes)[-2:], default=0.0)
    if newest and len(series.vanished) >= _ROTATIONS and max(series.vanished) >= last_but_one:
        return "something else, probably the trainer's rotation, is removing its saves"
    return None


def _tracker_problems(snapshot: RunSnapshot, series: Series) -> Iterator[Problem]:
    point = resume_point(series)
    if (
        not point
        or point.location is not Location.RUN
        or not all(save.settled for save in series.checkpoints)
    ):
        return
    tracker = next((layout.tracker for layout in layouts() if layout.name == point.description.layout), None)
    content = snapshot.listing.pointers.get(tracker or "", "")
    if tracker and content is not None and not pointer_names(content, point.candidate):
        message = f"does not name {point.path}, so the trainer's own resume would not start from it"
        yield Problem(
            ProblemCode.TRACKER_STALE, str(snapshot.path / tracker), message, f"write {point.step} into it"
        )
