"""What will be so shortly: the plan once saves have settled, and the rate at which a series grows."""

from pathlib import Path

from ckptd.config.settings import Policy
from ckptd.history.selection import is_on_current_branch
from ckptd.model.checkpoint import Checkpoint, Location, Origin, Series
from ckptd.model.files import Footprint
from ckptd.model.findings import State
from ckptd.model.structs import replace
from ckptd.retention.guard_copies import guarded_until, resume_points
from ckptd.retention.space import SaveRate

NOT_MADE_YET = Path("/dev/null")  # the folder of a guard copy that is only planned


def once_settled(series: Series, and_verified: bool = False) -> Series:
    """Return the series as it will be if nothing in it changes.

    Whoever deletes by it must first make sure that no trainer is at work, as `retire` does.
    """

    def settled(checkpoint: Checkpoint) -> Checkpoint:
        if and_verified and checkpoint.state is State.UNVERIFIED:
            return replace(checkpoint, settled=True, state=State.GOOD)
        return checkpoint if checkpoint.settled else replace(checkpoint, settled=True)

    return replace(series, checkpoints=tuple(map(settled, series.checkpoints)))


def lasting_growth(series: Series, pace: SaveRate, policy: Policy) -> float:
    """Bytes a second that no rule will give up again."""
    is_rotated = any(save.description.own_limit for save in series.checkpoints[:1])
    if not pace.interval or is_rotated or all(save.has_fixed_name for save in series.checkpoints):
        return 0.0
    keep, share = policy.keep, 1.0
    if keep.prunes and policy.prune != "never":
        if not (keep.every or keep.every_steps):
            return 0.0
        steps = [
            save.step for save in series.checkpoints if is_on_current_branch(save) and save.step is not None
        ][:2]
        share = pace.interval / keep.every if keep.every else 0.0
        share += abs(steps[0] - steps[1]) / keep.every_steps if keep.every_steps and len(steps) == 2 else 0.0
    return min(share, 1.0) * pace.next_save.bytes / pace.interval


def once_guarded(series: Series, policy: Policy, now: float) -> Series:
    """Return the series as it will be once its new hard-linked guard copies exist. This is for previews.

    Until then an old copy stays, and the checkpoint that it is linked to would seem to free no room.
    """
    if now >= guarded_until(series, policy):
        return series
    done, planned = series.current_copies, []
    for save in resume_points(series):
        if save.key not in done and save.manifest.identity and save.is_written_once:
            candidate = replace(save.candidate, key=f"guard/planned/{save.key}", footprint=Footprint())
            origin = Origin(NOT_MADE_YET, save.key)
            planned.append(replace(save, candidate=candidate, location=Location.GUARD, origin=origin))
    return replace(series, duplicates=(*series.duplicates, *planned)) if planned else series
