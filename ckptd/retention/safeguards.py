"""What is never deleted, whatever the user's rules say. docs/retention.md states each as a promise."""

from collections.abc import Callable, Collection, Iterable
from itertools import takewhile

from ckptd.config.settings import Policy
from ckptd.history.contents import SAVES_TO_AGREE
from ckptd.history.health import MOST_ANCHORS, healthy_before
from ckptd.history.selection import (
    anchors_of,
    is_on_current_branch,
    last_full_checkpoints,
    newest_good,
    resume_point,
)
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.findings import DAMAGED, FindingCode, State
from ckptd.model.position import UNKNOWN
from ckptd.model.reasons import Why
from ckptd.retention.rules import Reasons, fill_slots, spread_over

RESTORED_KEPT_S = 86400.0


def recorded_best(every: Iterable[Series]) -> set[str]:
    """Return the names that the trainer calls its best in each resume point and newest good checkpoint."""
    return {name for series in every for save in anchors_of(series) for name in save.description.own_best}


def anchors(series: Series, trainers_best: Collection[str] = ()) -> Reasons:
    """Keep the resume point, the newest good checkpoint, and the best that either of them has recorded."""
    resume, newest = resume_point(series), newest_good(series)
    if resume:
        yield resume, Why.RESUME_POINT.reason()
    if newest and newest is not resume:
        yield newest, Why.NEWEST_GOOD.reason()
    recorded = {
        *trainers_best,
        *(name for save in (resume, newest) if save for name in save.description.own_best),
    }
    yield from _named_as_best(series, recorded)


def _named_as_best(series: Series, recorded: Collection[str]) -> Reasons:
    for checkpoint in series.at(Location.RUN) if recorded else ():
        if checkpoint.path.partition("/")[0] in recorded:
            yield checkpoint, Why.TRAINERS_BEST.reason()


def last_full(series: Series) -> Reasons:
    """Keep the last checkpoint from before a series came to hold less. The later ones may all be wrong."""
    for checkpoint in last_full_checkpoints(series):
        yield checkpoint, Why.LAST_FULL.reason()


def last_healthy(series: Series) -> Reasons:
    """Keep the last checkpoint from before each suspicion, and those that are still to be compared."""
    for save in (save for save in series.available if save.awaits_health):
        yield save, Why.NOT_READ.reason("not compared with its neighbours yet")
    yield from _before_suspicions(series)


def _before_suspicions(series: Series) -> Reasons:
    for suspicion in series.suspicions[:MOST_ANCHORS]:
        reason = Why.LAST_HEALTHY.reason(f"the last save before the suspect step {suspicion.step}")
        earlier = healthy_before(suspicion, series.available)
        yield from ((save, reason) for save, _ in fill_slots(earlier, 1, Why.LAST_HEALTHY))


def held_or_protected(checkpoint: Checkpoint) -> Reasons:
    for hold in checkpoint.holds:
        yield checkpoint, Why.HELD.reason(hold.reason)
    for reason in checkpoint.protections:
        yield checkpoint, reason


def recently_restored(checkpoint: Checkpoint, now: float) -> Reasons:
    """Keep a save for a day after it came back, unless someone has rejected it since."""
    since, said = checkpoint.restored_at, checkpoint.annotation
    is_given_up = since is not None and said is not None and said.rejected and said.judged_at > since
    if since is not None and now < since + RESTORED_KEPT_S and not is_given_up:
        yield checkpoint, Why.RESTORED.reason()


def claimed(series: Series, policy: Policy, now: float) -> Reasons:
    """Keep what a person, a reader or the trainer has a claim on."""
    untested = {save.description.layout for save in series.checkpoints if not save.description.tested}
    untested -= {name.lower() for name in policy.prune_untested}
    for checkpoint in series.checkpoints:
        yield from held_or_protected(checkpoint)
        if checkpoint.has_fixed_name and checkpoint.location is Location.RUN:
            yield checkpoint, Why.FIXED_NAME.reason()
        yield from recently_restored(checkpoint, now)
        for layout in sorted(untested):
            yield checkpoint, Why.UNTESTED_LAYOUT.reason(f"pruning {layout} needs prune_untested")


def undecided(series: Series, policy: Policy, now: float) -> Reasons:
    """Keep what has no verdict yet, or may still change."""
    for checkpoint in series.available:
        if checkpoint.needs_probing:
            yield checkpoint, Why.NOT_READ.reason()
        elif checkpoint.state is State.UNREADABLE and not (checkpoint.rejected and checkpoint.is_a_share):
            yield checkpoint, Why.UNREADABLE.reason()
        elif not checkpoint.settled:
            yield checkpoint, Why.UNSETTLED.reason()


def damage_evidence(series: Series, policy: Policy, now: float) -> Reasons:
    """Keep the newest bad checkpoints, since a verdict may be wrong and they show what happened."""
    stepped = [c for c in series.checkpoints if not c.has_fixed_name or c.location is Location.QUARANTINE]
    # An unread checkpoint may prove to be a copy of an old one, so it pushes no other out.
    read = [save for save in stepped if save.probed]
    for checkpoint in read[: policy.keep.latest_count]:
        if checkpoint.state in DAMAGED or checkpoint.rejected:
            yield checkpoint, Why.DAMAGE_EVIDENCE.reason()
        elif checkpoint.state is State.WRITING and checkpoint.settled:  # only in a preview
            yield checkpoint, Why.UNSETTLED.reason()
    for checkpoint in (save for save in read[:SAVES_TO_AGREE] if save.only_holds_less):
        yield checkpoint, Why.DAMAGE_EVIDENCE.reason("the next saves may agree on its contents")
    if nonfinite := [save for save in stepped if save.state is State.NONFINITE]:
        yield nonfinite[-1], Why.DAMAGE_EVIDENCE.reason("first non-finite save")
        # Divergence lasts, so it is enough to read back as far as the first checkpoint that is finite.
        earlier = stepped[stepped.index(nonfinite[-1]) + 1 :]
        for checkpoint in takewhile(lambda save: save.state is State.UNVERIFIED, earlier):
            yield checkpoint, Why.DAMAGE_EVIDENCE.reason("may be the first non-finite save")


def fullest(series: Series, policy: Policy, now: float) -> Reasons:
    """Keep a checkpoint that is said to lack something, and yet has more files than any good one.

    If that verdict is wrong, the good ones may be torn saves that had nothing to be compared with.
    """
    most = max((len(save.candidate.members) for save in series.checkpoints if save.usable), default=0)
    for checkpoint in series.at(Location.RUN):
        is_doubtful = checkpoint.verdict_codes == {FindingCode.MISSING} and not checkpoint.rejected
        if is_doubtful and len(checkpoint.candidate.members) > most > 0:
            yield checkpoint, Why.DAMAGE_EVIDENCE.reason("has more files than any good save")
            return


def superseded(series: Series, policy: Policy, now: float) -> Reasons:
    """Keep what each abandoned branch had kept until the new one passes it. A rollback may be a mistake."""
    branches: list[list[Checkpoint]] = []
    for checkpoint in series.checkpoints:
        if checkpoint.superseded_by and checkpoint.may_be_usable:
            if not branches or checkpoint.position >= branches[-1][-1].position:
                branches.append([])
            branches[-1].append(checkpoint)
    current = [c for c in series.checkpoints if is_on_current_branch(c) and c.is_verified_and_settled]
    recorded: set[str] = set()
    for branch in branches:
        kept = [save for save, _ in fill_slots(branch, policy.keep.latest_count, Why.LATEST)]
        if policy.keep.within:
            kept += [save for save in branch if save.written >= branch[0].written - policy.keep.within]
        if policy.keep.spread:
            kept += [save for save, _ in spread_over(branch)]
        for checkpoint in kept:
            reached = next((other.position for other in current if _can_replace(other, checkpoint)), UNKNOWN)
            if checkpoint.position >= reached:
                yield checkpoint, Why.SUPERSEDED.reason()
                if checkpoint is branch[0]:
                    recorded.update(checkpoint.description.own_best)
    yield from _named_as_best(series, recorded)


def _can_replace(later: Checkpoint, earlier: Checkpoint) -> bool:
    """Whether `later` holds an optimizer wherever `earlier` does, or may."""
    return later.resumable or (earlier.probed and not earlier.resumable)


def whole_series(series: Series, policy: Policy, now: float) -> Reasons:
    """Keep everything while nothing in the series can justify a deletion."""
    kept = series.checkpoints
    if not any(save.usable for save in kept):
        yield from ((save, Why.NO_GOOD_CHECKPOINT.reason()) for save in kept)
    elif not any(save.is_verified_and_settled for save in kept):
        yield from (
            (save, Why.UNSETTLED.reason("no good save is known to be finished yet"))
            for save in kept
            if save.settled
        )


SAFEGUARDS: tuple[Callable[[Series, Policy, float], Reasons], ...] = (
    claimed,
    undecided,
    damage_evidence,
    fullest,
    superseded,
    whole_series,
)
