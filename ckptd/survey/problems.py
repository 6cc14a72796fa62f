"""What in a run needs a person, each with its fix."""

import shlex
from collections.abc import Iterator

from ckptd.config.settings import Policy
from ckptd.history.selection import by_mtime_if_it_disagrees, is_on_current_branch, resume_point
from ckptd.history.wording import describe_findings, next_step
from ckptd.layouts.layout import layouts
from ckptd.layouts.names import pointer_names
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.findings import DAMAGED, State
from ckptd.model.problems import Problem, ProblemCode
from ckptd.retention.safeguards import missing_metric
from ckptd.survey.run import Run

_MOST_PER_SERIES = 10


def run_problems(run: Run, policy: Policy, reasons: dict[str, list[str]]) -> Iterator[Problem]:
    where = str(run.path)
    if error := run.memory.records.error:
        fix = "upgrade this ckptd, or run it as the user who owns the state folder"
        yield Problem(ProblemCode.STATE_UNUSABLE, where, f"only observed, because {error}", fix)
    if run.memory.records.damaged_annotations:
        file = run.state.saves / f"{min(run.memory.records.damaged_annotations)}.note"
        message = "a rejection, acceptance or score is lost; its save is kept"
        yield Problem(
            ProblemCode.NOTE_DAMAGED, str(file), message, "remove the file and give that command again"
        )
    if run.scores.error:
        fix = "correct the file or the `scores` setting; nothing in this run is deleted until then"
        yield Problem(ProblemCode.SCORES_UNREADABLE, where, run.scores.error, fix)
    for series in run.series:
        bad = [each for each in series.checkpoints if _needs_attention(each)]
        for checkpoint in bad[:_MOST_PER_SERIES]:
            path = run.path / checkpoint.path
            yield Problem(
                str(checkpoint.state), str(path), describe_findings(checkpoint), next_step(checkpoint, path)
            )
        yield from _series_problems(run, series, policy, reasons)
        yield from _tracker_problems(run, series)


def _needs_attention(checkpoint: Checkpoint) -> bool:
    is_changing = [finding.code for finding in checkpoint.findings] == ["changed"] or not checkpoint.settled
    is_bad = checkpoint.state in DAMAGED or (checkpoint.state is State.UNREADABLE and not is_changing)
    return is_bad and not checkpoint.is_set_aside


def _series_problems(
    run: Run, series: Series, policy: Policy, reasons: dict[str, list[str]]
) -> Iterator[Problem]:
    where, quoted = str(run.path), shlex.quote(str(run.path))
    name = f"{series.name}: " if len(run.series) > 1 else ""
    saves = series.checkpoints
    if not any(each.may_be_usable or each.state is State.WRITING for each in saves):
        fix = f"see `ckptd ls {quoted}`; nothing in it is deleted until a good save arrives"
        yield Problem(ProblemCode.NO_GOOD_SAVE, where, f"{name}none of its saves is good", fix)
    has_all_scores = all(each.probed for each in saves) and not run.scores.error
    if has_all_scores and (message := missing_metric(series, policy)):
        fix = "set keep.metric to a score that the saves have; nothing in this series is deleted until then"
        yield Problem(ProblemCode.METRIC_MISSING, where, name + message, fix)
    if left := [
        c for c in saves if any(reason.startswith("superseded") for reason in reasons.get(c.key, ()))
    ]:
        message = f"{name}{left[0].superseded_by} was written after {left[0].path}, and takes its place"
        fix = "if the rollback is meant, `ckptd reject` the abandoned saves; if not, reject the new ones"
        yield Problem(ProblemCode.ROLLBACK, where, message, fix)
    if by_mtime := by_mtime_if_it_disagrees(series):
        first = next(filter(is_on_current_branch, saves))
        if first.key != by_mtime[0].key and first.may_be_usable and by_mtime[0].may_be_usable:
            message = f"{name}{first.path} has the highest step, but {by_mtime[0].path} has the newest mtime"
            yield Problem(
                ProblemCode.ORDER_UNCLEAR,
                where,
                message,
                "the step decides; if that is wrong, reject the stale saves",
            )
    newest = next((each for each in saves if each.usable and each.location is not Location.GUARD), None)
    if newest and newest.description.own_limit and policy.keep.prunes and not policy.guard:
        message = (
            f"{name}the trainer itself keeps only its newest {newest.description.own_limit}, good or bad"
        )
        yield Problem(
            ProblemCode.ROTATION_COMPETES,
            where,
            message,
            "turn the trainer's own rotation off, or set `guard: true`",
        )
    elif policy.keep.prunes and not policy.guard and newest and _others_rotate(run, series):
        message = f"{name}something else, probably the trainer's rotation, is removing its saves"
        yield Problem(
            ProblemCode.ROTATION_COMPETES,
            where,
            message,
            "turn the trainer's own rotation off, or set `guard: true`",
        )


def _tracker_problems(run: Run, series: Series) -> Iterator[Problem]:
    point = resume_point(series)
    if not point or point.location is Location.GUARD or not all(each.settled for each in series.checkpoints):
        return
    tracker = next((each.tracker for each in layouts() if each.name == point.description.layout), None)
    content = run.listing.pointers.get(tracker or "", "")
    if (
        tracker
        and content is not None
        and not (content and pointer_names(content, run.candidates[point.key]))
    ):
        message = f"does not name {point.path}, so the trainer's own resume would not start from it"
        yield Problem(
            ProblemCode.TRACKER_STALE, str(run.path / tracker), message, f"write {point.step} into it"
        )


def _others_rotate(run: Run, series: Series) -> bool:
    """Saves that vanish on three separate occasions are no one's tidying by hand."""
    gone = [each for each in run.memory.manifests.values() if each.series == series.name and each.baseline]
    return len({each.missing_since for each in gone} - {None}) >= 3
