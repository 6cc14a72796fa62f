"""Which checkpoints must be opened to find the latest good one, in a series that nothing has read yet."""

from ckptd.history.contents import SAVES_TO_AGREE
from ckptd.history.health import HealthRules, judge_health
from ckptd.history.selection import resume_order
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.files import Naming

# Enough to agree on what a checkpoint holds, and to show how far the weights usually move.
ALIKE_IN_A_ROW = SAVES_TO_AGREE + 2


def unprobed_for_latest(series: Series) -> list[Checkpoint]:
    """Return those to probe next. Once several in a row are sound and alike, none before them matters."""
    unprobed = [save for save in series.available if save.needs_probing]
    if len(unprobed) <= 1 or any(save.description.name_counts_saves for save in series.available):
        return unprobed
    if not all(save.has_fixed_name or _has_its_place(save) for save in unprobed):
        return unprobed
    alike: list[Checkpoint] = []
    order = [save for save in resume_order(series) if not save.has_fixed_name]
    for index, save in enumerate(order):
        if save.needs_probing:
            # Ever more at a time, since the series is judged again after each batch.
            batch = order[index : index + max(ALIKE_IN_A_ROW - len(alike), index - ALIKE_IN_A_ROW)]
            return [other for other in batch if other.needs_probing]
        if not (save.may_be_usable and save.resumable) or save.findings or save.smaller_than:
            alike = []
        elif alike and _contents(alike[-1]) != _contents(save):
            alike = [save]
        else:
            alike.append(save)
        if len(alike) == ALIKE_IN_A_ROW:
            # Only a series that is probed from its start gets suspicions, so a sign of one opens them all.
            judged = judge_health(order[: index + 1], (), HealthRules())
            health = judged[0].manifest.health
            if any(c.suspicions for c in judged) or (
                health and health.unchanged and health.unchanged.saves > 1
            ):
                return unprobed
            # Fixed names come last, since each is judged by the checkpoints that are known by then.
            return [c for c in unprobed if c.has_fixed_name or c.position >= save.position]
    return unprobed


def _has_its_place(unprobed: Checkpoint) -> bool:
    """Whether its name says where it stands, and no earlier reading or note could move it."""
    manifest, name = unprobed.manifest, unprobed.candidate.name
    is_new = not (manifest.sighting or manifest.baseline or manifest.reading or unprobed.awaits_digest)
    is_plain = name.naming is Naming.STEPPED and unprobed.location is Location.RUN
    return is_new and is_plain and bool(unprobed.position)


def _contents(checkpoint: Checkpoint) -> object:
    return checkpoint.description.counts, len(checkpoint.candidate.members)
