"""A mirror's line in the status file, and the problems that its plan shows."""

from collections.abc import Iterator

from ckptd.history.selection import main_series, newest_good, resume_point
from ckptd.mirror.plan.keep_set import mirror_policy
from ckptd.mirror.plan.mirror_plan import MirrorPlan
from ckptd.mirror.plan.uploads import why_not_mirrored
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.status import MirrorStatus
from ckptd.model.structs import replace
from ckptd.retention.missing_scores import why_best_is_unknown
from ckptd.retention.watched_run import WatchedRun
from ckptd.units import format_count, format_duration

# The mirror has fallen behind once this many later saves wait, or one has waited this long.
BEHIND_SAVES = 3
BEHIND_S = 900.0


def mirror_status(run: WatchedRun, plan: MirrorPlan) -> MirrorStatus:
    stored = [save for series in plan.comparison.stored for save in series.checkpoints]
    shares = filter(None, (save.share for save in run.snapshot.checkpoints.values()))
    own = next(iter(main_series(run.snapshot.as_whole.series)), None)
    mirrored = next((series for series in plan.comparison.stored if own and series.name == own.name), None)
    here, there = _latest(own), _latest(mirrored)
    behind_steps = behind_s = None
    if here and plan.view.listing:
        is_sent = here.key in plan.comparison.mirrored
        first = min([plan.view.since, *(save.written for save in (own.checkpoints if own else ()))])
        behind_s = 0.0 if is_sent else round(max(0.0, here.written - (there.written if there else first)), 3)
        if here.step is not None:
            behind_steps = 0 if is_sent else max(0, here.step - ((there.step or 0) if there else 0))
    return MirrorStatus(
        url=str(plan.view.place),
        current=plan.is_current,
        listed=plan.view.listed_at or None,
        resume_step=there.step if there else None,
        behind_steps=behind_steps,
        behind_s=behind_s,
        waiting=len(plan.unsent),
        waiting_bytes=sum(save.size for save in plan.unsent),
        saves=len(stored),
        bytes=sum(save.size for save in stored),
        waits_for_nodes=tuple(sorted({rank for share in shares for rank in share.waits_for})),
    )


def _latest(series: Series | None) -> Checkpoint | None:
    return (resume_point(series) or newest_good(series)) if series else None


def behind_at(plan: MirrorPlan) -> float | None:
    """Return when the first of the saves that are ahead of the mirror will have waited too long."""
    return min((max(save.written, plan.view.since) + BEHIND_S for save in _ahead(plan)), default=None)


def _ahead(plan: MirrorPlan) -> list[Checkpoint]:
    """Return the good checkpoints that are later than all in the mirror, be they wanted there or not."""
    behind = (
        series
        for series in plan.comparison.together
        if any(c.candidate.name.series == series.name for c in plan.unsent)
    )
    return [c for series in behind for c in series.checkpoints if c.usable and c.key in plan.comparison.ahead]


def mirror_problems(run: WatchedRun, plan: MirrorPlan, now: float) -> Iterator[Problem]:
    path, view = str(run.snapshot.path), plan.view

    def behind(message: str, fix: str) -> Problem:
        return Problem(ProblemCode.MIRROR_BEHIND, path, message, fix)

    if view.listing is None:
        return
    for save in plan.unsent:
        if save.usable and (why := why_not_mirrored(run, save)):
            yield behind(f"{save.path} cannot be mirrored: {why}", "copy it by other means if it matters")
    recent = [save for save in _ahead(plan) if save.written > view.since and not save.has_fixed_name]
    deadline = behind_at(plan)
    if plan.is_overtaken:
        message = f"another machine has gone on in {view.place}, so the saves from here count as older"
        yield behind(
            message,
            "stop one job or give each its own mirror, and start again with `ckptd exec --mirror`",
        )
    elif len(recent) >= BEHIND_SAVES or (deadline is not None and now >= deadline):
        lag = (
            f"{BEHIND_SAVES} or more saves"
            if len(recent) >= BEHIND_SAVES
            else f"over {format_duration(BEHIND_S)}"
        )
        faster = "raise mirror.limit" if run.policy.mirror.limit else "use a faster link"
        fix = f"if this lasts, {faster} or save less often; the newest save is always sent next"
        yield behind(f"{view.place} is {lag} behind", fix)
    elif view.overwritten_in_a_row >= BEHIND_SAVES - 1 and plan.unsent:
        fix = "use `guard: auto` with room for a copy, which the upload then reads, or raise mirror.limit"
        yield behind(f"the trainer overwrites its saves before they have reached {view.place}", fix)
    in_mirror = replace(run, policy=mirror_policy(run.policy))
    for series in plan.comparison.stored if in_mirror.policy.keep.prunes else ():
        if (
            len(series.checkpoints) > 1
            and not series.is_final
            and (missing := why_best_is_unknown(in_mirror, series))
        ):
            fix = missing.fix.replace("keep.best", "mirror.keep.best")
            fix += "; nothing of this series is deleted there until then"
            yield Problem(ProblemCode.METRIC_MISSING, path, f"in {view.place}, {missing.message}", fix)
    if plan.deletions and view.claim and not (view.claim.is_exclusive or run.policy.owner):
        message = f"{view.place} ignores conditional writes, so its surplus saves are not deleted"
        fix = "set `owner: true` if only one job at a time writes there"
        yield Problem(ProblemCode.LOCKS_UNRELIABLE, path, message, fix)
    if view.listing.damaged:
        message = f"{format_count(len(view.listing.damaged), 'record')} in {view.place} cannot be read"
        fix = f"such saves are neither used nor deleted; remove the records of {min(view.listing.damaged)}"
        yield Problem(ProblemCode.NOTE_DAMAGED, path, message, fix)
