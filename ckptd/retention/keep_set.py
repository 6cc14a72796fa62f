"""One series' keep set: the union of the safeguards and the user's rules."""

from ckptd.config.settings import Keep, Policy
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.retention import rules, safeguards


def reasons_to_keep(series: Series, policy: Policy, now: float) -> dict[str, list[str]]:
    """By checkpoint key. One without a reason is surplus."""
    reasons: dict[str, list[str]] = {checkpoint.key: [] for checkpoint in series.checkpoints}
    first, *others = safeguards.SAFEGUARDS
    sources = [first(series, policy, now)]
    if policy.keep.prunes:
        sources += [rule(series, policy.keep) for rule in rules.RULES]
    sources += [safeguard(series, policy, now) for safeguard in others]
    for source in sources:
        for checkpoint, reason in source:
            if reason not in reasons[checkpoint.key]:
                reasons[checkpoint.key].append(reason)
    if not policy.keep.prunes:
        return {key: found or ["no keep rule is set"] for key, found in reasons.items()}
    return reasons


def why_surplus(checkpoint: Checkpoint, keep: Keep) -> str:
    if checkpoint.rejected:
        return "rejected, and not among the newest"
    if not checkpoint.may_be_usable:
        return f"{checkpoint.state}, and not among the newest"
    if checkpoint.superseded_by:
        return f"superseded by {checkpoint.superseded_by}"
    why = "no rule keeps it" if keep.every_steps or keep.every or keep.within else "neither latest nor best"
    # A score that the trainer logs elsewhere cannot keep a save, and the plan is where people would notice.
    return f"{why}; it has no score" if keep.best_count and not checkpoint.metrics else why


def to_archive(series: Series, policy: Policy) -> set[str]:
    """The keys of the saves whose weights must be in the archive before they may go."""
    archive = policy.archive
    if archive.to is None:
        return set()
    if not (archive.every_steps or archive.best):
        return {checkpoint.key for checkpoint in series.checkpoints if checkpoint.may_be_usable}
    chosen = policy.keep.model_copy(update={"every_steps": archive.every_steps, "best": archive.best or 0})
    matches = (*rules.keep_every_steps(series, chosen), *rules.keep_best(series, chosen))
    return {checkpoint.key for checkpoint, _ in matches if checkpoint.may_be_usable}
