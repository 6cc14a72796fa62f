"""What is never deleted, whatever the user's rules say. docs/retention.md states each as a promise."""

from collections.abc import Callable
from itertools import takewhile

from ckptd.config.settings import Policy
from ckptd.history.selection import is_on_current_branch, newest_good, ranking_metrics, resume_point
from ckptd.history.verdicts import SAVES_TO_AGREE
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.files import Naming
from ckptd.model.findings import DAMAGED, State
from ckptd.retention.rules import Reasons, fill, is_verified_and_settled, may_be_agreed_on

RESTORED_KEPT_S = 86400.0


def anchors(series: Series, policy: Policy, now: float) -> Reasons:
    resume, newest = resume_point(series), newest_good(series)
    if resume:
        yield resume, "resume point"
    if newest and newest is not resume:
        yield newest, "newest good save"
    recorded = {name for each in (resume, newest) if each for name in each.description.own_best}
    for checkpoint in series.checkpoints if recorded else ():
        if checkpoint.path.partition("/")[0] in recorded and not checkpoint.quarantined:
            yield checkpoint, "the trainer's best"


def claimed(series: Series, policy: Policy, now: float) -> Reasons:
    untested_allowed = {name.lower() for name in policy.prune_untested}
    untested = {each.description.layout for each in series.checkpoints if not each.description.tested}
    for checkpoint in series.checkpoints:
        for reason in (*checkpoint.holds, *checkpoint.protections):
            yield checkpoint, reason
        if checkpoint.naming is Naming.FIXED and not checkpoint.quarantined:
            yield checkpoint, "guarded copy" if checkpoint.guarded else "fixed name"
        if checkpoint.restored_at is not None and now < checkpoint.restored_at + RESTORED_KEPT_S:
            yield checkpoint, "restored less than a day ago"
        for layout in sorted(untested - untested_allowed):
            yield checkpoint, f"pruning {layout} needs prune_untested"


def undecided(series: Series, policy: Policy, now: float) -> Reasons:
    for checkpoint in series.checkpoints:
        if not checkpoint.probed:
            yield checkpoint, "not read yet"
        elif checkpoint.state is State.UNREADABLE:
            yield checkpoint, "could not be read"
        elif not checkpoint.settled:
            yield checkpoint, "changed too recently"


def evidence(series: Series, policy: Policy, now: float) -> Reasons:
    """A verdict may be wrong, and a bad save shows what happened."""
    stepped = [each for each in series.checkpoints if each.naming is not Naming.FIXED or each.quarantined]
    for checkpoint in stepped[: policy.keep.latest or 1]:
        if checkpoint.state in DAMAGED or checkpoint.rejected:
            yield checkpoint, "bad, but among the newest"
    for checkpoint in filter(may_be_agreed_on, stepped[:SAVES_TO_AGREE]):
        yield checkpoint, "the next saves may agree on its files"
    if nonfinite := [each for each in stepped if each.state is State.NONFINITE]:
        yield nonfinite[-1], "first non-finite save"
        # Divergence lasts, so it is enough to read back as far as the first save that is finite.
        earlier = stepped[stepped.index(nonfinite[-1]) + 1 :]
        for checkpoint in takewhile(lambda each: each.state is State.UNVERIFIED, earlier):
            yield checkpoint, "may be the first non-finite save"


def superseded(series: Series, policy: Policy, now: float) -> Reasons:
    """A rollback may be a mistake: what each abandoned line had kept stays until the new one passes it."""
    reached = {
        needs_optimizer: next(
            (
                c.position
                for c in series.checkpoints
                if is_on_current_branch(c) and is_verified_and_settled(c) and c.resumable >= needs_optimizer
            ),
            None,
        )
        for needs_optimizer in (False, True)
    }
    lines: list[list[Checkpoint]] = []
    for checkpoint in series.checkpoints:
        if checkpoint.superseded_by and checkpoint.may_be_usable:
            if not lines or (checkpoint.position or ()) >= (lines[-1][-1].position or ()):
                lines.append([])
            lines[-1].append(checkpoint)
    for line in lines:
        for checkpoint, _ in fill(line, policy.keep.latest or 1, "latest"):
            if (checkpoint.position or ()) >= (reached[checkpoint.resumable] or ()):
                yield checkpoint, "superseded; stays until training passes its step"


def missing_metric(series: Series, policy: Policy) -> str | None:
    """Why the best cannot be told, in a series that has scores or a log that should give them."""
    keep = policy.keep
    if not (keep.best_count or keep.metric):
        return None
    found = sorted({name for checkpoint in series.checkpoints for name in checkpoint.metrics})
    if not found:
        is_expected = policy.scores and keep.best_count
        return f"no row of {policy.scores} has a save's step and a number" if is_expected else None
    metrics = ranking_metrics(series, keep.metric)
    if not metrics:
        return f"keep.best has no metric to rank by; found: {', '.join(found)}"
    absent = [m.name for m in metrics if not any(m.key_in(each.metrics) for each in series.checkpoints)]
    return f"no save has a score called {absent[0]}; found: {', '.join(found)}" if absent else None


def whole_series(series: Series, policy: Policy, now: float) -> Reasons:
    if not any(each.usable for each in series.checkpoints):
        yield from ((checkpoint, "the series has no good save") for checkpoint in series.checkpoints)
    elif not any(map(is_verified_and_settled, series.checkpoints)):
        yield from ((each, "no good save has settled yet") for each in series.checkpoints if each.settled)
    elif missing_metric(series, policy):
        yield from ((checkpoint, "the best cannot be told") for checkpoint in series.checkpoints)


SAFEGUARDS: tuple[Callable[[Series, Policy, float], Reasons], ...] = (
    anchors,
    claimed,
    undecided,
    evidence,
    superseded,
    whole_series,
)
