"""One series' keep set: the union of the safeguards and the user's rules."""

import itertools
from collections.abc import Collection, Mapping

from ckptd.config.settings import Keep, Policy
from ckptd.history.succession import Objection, Succession, successors_in
from ckptd.history.wording import describe_refusal
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.findings import State
from ckptd.model.reasons import Reason, Why
from ckptd.retention import rules, safeguards
from ckptd.retention.lone_copies import keep_lone_copies
from ckptd.retention.partners import at_the_same_step
from ckptd.retention.rules import add_reasons

_NO_KEEP_RULE = Why.NO_KEEP_RULE.reason()


def reasons_to_keep(
    series: Series,
    policy: Policy,
    now: float,
    scores_unknown: bool = False,
    trainers_best: Collection[str] = (),
    has_logs: bool = False,
) -> dict[str, list[Reason]]:
    """Return the reasons by checkpoint key. A checkpoint that has none is surplus. Duplicates get none here.

    `trainers_best` has the names that checkpoints of the run's other series have recorded as the best.
    `has_logs` says that a log or a tracker may yet give scores, even if no save has one so far.
    """
    # A guard copy takes no slot from the saves in the run.
    own = Series(series.name, tuple(series.at(Location.RUN, Location.QUARANTINE)))
    sources = [safeguards.anchors(series, trainers_best)]
    if policy.keep.prunes:
        sources += [rule(own, policy.keep) for rule in rules.RULES]
    sources += [safeguard(own, policy, now) for safeguard in safeguards.SAFEGUARDS]
    if scores_unknown:
        sources.append((save, Why.SCORES_UNKNOWN.reason()) for save in own.checkpoints)
    sources.append((save, Why.LINK.reason()) for save in series.at(Location.LINK))
    sources.append(safeguards.last_full(series))
    sources.append(safeguards.last_healthy(series))
    sources.append(keep_lone_copies(series, policy, now, has_logs))
    reasons: dict[str, list[Reason]] = {save.key: [] for save in (*series.checkpoints, *series.duplicates)}
    for checkpoint, reason in itertools.chain(*sources):
        if reason not in reasons[checkpoint.key]:
            reasons[checkpoint.key].append(reason)
    if not policy.keep.prunes:
        reasons |= {save.key: [_NO_KEEP_RULE] for save in own.checkpoints if not reasons[save.key]}
    if unchecked := [c for c in own.checkpoints if c.usable and not (c.manifest.identity or reasons[c.key])]:
        archived = to_archive(series, policy)
        reasons |= {save.key: [Why.CANNOT_ARCHIVE.reason()] for save in unchecked if save.key in archived}
    if not all(reasons[save.key] for save in own.checkpoints):
        add_reasons(reasons, _without_a_successor(series, reasons))
        add_reasons(reasons, at_the_same_step(series, reasons))
    return reasons


def _without_a_successor(series: Series, reasons: Mapping[str, list[Reason]]) -> rules.Reasons:
    """Keep whatever no rule keeps, unless another save is shown to take its place."""
    successors = successors_in(series)
    for save in (save for save in series.at(Location.RUN) if not reasons[save.key]):
        answer = successors.get(save.key)
        if not isinstance(answer, Succession):
            is_unproven = answer and answer.objection is Objection.NO_EVIDENCE
            why = Why.MAY_BE_NO_CHECKPOINT if is_unproven else Why.NOT_SUCCEEDED
            yield save, why.reason(answer and describe_refusal(save, answer))


def kept_successors(series: Series, reasons: Mapping[str, list[Reason]]) -> dict[str, Succession]:
    """Return, by key, the kept save that takes the place of each surplus one, and the first proof of that."""
    if all(reasons[save.key] for save in series.checkpoints):
        return {}
    successors, found = successors_in(series), dict[str, Succession]()
    # The good ones go first, newest first, so that each one's successor has been followed to its end.
    for save in sorted(series.checkpoints, key=lambda save: not save.usable):
        answer = successors.get(save.key)
        if isinstance(answer, Succession) and not reasons[save.key]:
            found[save.key] = answer._replace(later=found.get(answer.later.key, answer).later)
    return found


def why_surplus(checkpoint: Checkpoint, keep: Keep) -> str:
    checkpoint = checkpoint.as_whole
    if checkpoint.location is Location.GUARD:
        return "its guard copy is no longer needed"
    if checkpoint.rejected:
        return "rejected, and not among the newest"
    if checkpoint.location is Location.QUARANTINE and checkpoint.manifest.node_share:
        return "one node's share, and a later save is committed"
    if not checkpoint.may_be_usable:
        state = State.INCOMPLETE if checkpoint.state is State.WRITING else checkpoint.state
        return f"{state}, and not among the newest"
    if checkpoint.superseded_by:
        return f"superseded by {checkpoint.superseded_by}"
    why = "no rule keeps it"
    return f"{why}; it has no score" if keep.best_count and not checkpoint.metrics else why


def to_archive(series: Series, policy: Policy) -> set[str]:
    """Return the keys of the checkpoints whose weights must be in the archive before they may go."""
    archive = policy.archive
    if archive.to is None:
        return set()
    own = Series(series.name, tuple(series.at(Location.RUN)))
    if not (archive.every_steps or archive.best):
        return {checkpoint.key for checkpoint in own.checkpoints if checkpoint.may_be_usable}
    chosen = policy.keep.model_copy(update={"every_steps": archive.every_steps, "best": archive.best or 0})
    choosing = (rules.keep_every_steps, rules.keep_best, rules.keep_possible_best)
    matches = (match for rule in choosing for match in rule(own, chosen))
    return {checkpoint.key for checkpoint, _ in matches if checkpoint.may_be_usable}
