"""Lets no share of a save go, or justify a deletion, before a later save is committed."""

from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.reasons import Why
from ckptd.model.structs import replace
from ckptd.retention.rules import Reasons


def _is_committed(save: Checkpoint) -> bool:
    """Whether it is in the mirror, or needs no other node's disk."""
    return save.usable and (not save.share or save.share.commit == "present")


def since_the_last_commit(series: Series) -> list[Checkpoint]:
    """Return the saves that were written after the last one that the mirror has."""
    count = next((at for at, save in enumerate(series.checkpoints) if _is_committed(save)), None)
    return list(series.checkpoints[:count])


def with_uncommitted_unsettled(series: Series) -> Series:
    """Return the series so that the rules do not count on the shares that the mirror is still to get."""
    if not series.has_shares:
        return series
    waiting = {save.key for save in since_the_last_commit(series) if save.share}
    saves = (replace(save, settled=False) if save.key in waiting else save for save in series.checkpoints)
    return replace(series, checkpoints=tuple(saves))


def keep_shares(series: Series) -> Reasons:
    """Keep each share until a later save is committed. In quarantine, that must also have come as far."""
    if not series.has_shares:
        return
    reason = Why.UNCOMMITTED.reason()
    yield from ((save, reason) for save in since_the_last_commit(series) if save.manifest.node_share)
    committed = [save for save in series.checkpoints if _is_committed(save)]
    for save in series.at(Location.QUARANTINE):
        if save.manifest.node_share and not any(later.position >= save.position for later in committed):
            yield save, reason
