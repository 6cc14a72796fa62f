"""Which checkpoints should have a guard copy, and when a copy may go."""

from dataclasses import replace

from ckptd.config.settings import Policy
from ckptd.history.selection import resume_order
from ckptd.history.succession import Refusal, succeeds
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.findings import DAMAGED
from ckptd.model.reasons import Why
from ckptd.retention.rules import Reasons
from ckptd.retention.safeguards import held_or_protected


def worth_guarding(series: Series) -> list[Checkpoint]:
    """Return the newest good checkpoint in the run, the newest settled one, and every good fixed name."""
    good = [each for each in resume_order(series) if each.usable and each.location is Location.RUN]
    preferred = [each for each in good if each.resumable] or good
    settled = next((each for each in preferred if each.settled), None)
    return [each for each in good if each is preferred[0] or each is settled or each.has_fixed_name]


def guarded_keys(series: Series) -> set[str]:
    """Return the keys of the checkpoints that have a current copy."""
    return {copy.origin.key for copy in series.duplicates if copy.origin}


def keep_guard_copies(series: Series, policy: Policy) -> Reasons:
    """Keep each copy until a later checkpoint is verified and, while guard is on, has a copy itself."""
    copies = [*series.at(Location.GUARD), *series.duplicates]
    if not copies:
        return
    wanted = worth_guarding(series)
    guarded = guarded_keys(series)
    successors = [each for each in wanted if each.key in guarded or not policy.guard]
    order = {each.key: rank for rank, each in enumerate(resume_order(series))}
    for copy in copies:
        assert copy.origin
        yield from held_or_protected(copy)
        if copy.key in order:
            is_needed = not any(_replaces(each, copy, order) for each in successors)
        elif policy.guard:
            is_wanted = any(each.key == copy.origin.key for each in wanted)
            is_needed = is_wanted or not any(_replaces(each, copy, order) for each in successors)
        else:
            is_needed = False
        if is_needed or not (policy.guard or policy.keep.prunes):
            yield copy, Why.GUARD_COPY.reason()


def _replaces(later: Checkpoint, copy: Checkpoint, order: dict[str, int]) -> bool:
    assert copy.origin
    if copy.state in DAMAGED or copy.rejected:
        return later.settled
    # A restart from an earlier step may be a mistake, and this copy may be all that is left from before.
    if (copy.step_or_epoch or 0) > (later.step_or_epoch or 0):
        return False
    # A duplicate is no loss while its original is there. A name that is overwritten may never settle.
    is_only_copy = copy.key in order
    if is_only_copy and (
        copy.needs_probing or isinstance(succeeds(replace(later, settled=True), copy), Refusal)
    ):
        return False
    if not is_only_copy and copy.resumable and not later.resumable:
        return False
    if copy.has_fixed_name and copy.origin.key in order:
        return later.key == copy.origin.key
    # A duplicate stands in the order where its original does.
    return later.settled and order[later.key] < order.get(copy.key, order.get(copy.origin.key, 0))
