"""Marks the guard copies whose originals have gone in a way that no rotation explains."""

from collections.abc import Sequence

from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.structs import replace


def mark_lone_copies(newest_first: Sequence[Checkpoint]) -> tuple[Checkpoint, ...]:
    """Return the checkpoints with `is_withdrawn` set, and with `left_behind` in their manifests."""
    if not any(save.location is Location.GUARD for save in newest_first):
        return tuple(newest_first)
    others = [save for save in newest_first if save.location is not Location.GUARD]
    copies = (save for save in newest_first if save.location is Location.GUARD)
    if any(_is_withdrawn(copy, others) for copy in copies):
        # Then an earlier copy is no better a guess, unless the run has a later save to resume from.
        staying = [save for save in others if save.resumable or not save.may_be_usable or not save.probed]
    else:
        staying = others

    def marked(copy: Checkpoint) -> Checkpoint:
        assert copy.origin
        if not copy.manifest.left_behind and any(_has_gone_back(save, copy) for save in others):
            copy = replace(copy, manifest=replace(copy.manifest, left_behind=True))
        return replace(copy, is_withdrawn=_is_withdrawn(copy, staying))

    return tuple(marked(save) if save.location is Location.GUARD else save for save in newest_first)


def _is_withdrawn(copy: Checkpoint, others: Sequence[Checkpoint]) -> bool:
    if not (copy.origin and copy.origin.is_automatic):
        return False
    place = copy.sequence, copy.position
    return not any(
        save.names[0] == copy.names[0] or (save.sequence, save.position) > place for save in others
    )


def _has_gone_back(later: Checkpoint, copy: Checkpoint) -> bool:
    """Whether training has started again from before the copy, and `later` is a save of that."""
    is_alike = later.names[0] == copy.names[0] or not (later.has_fixed_name or copy.has_fixed_name)
    if not (is_alike and later.usable and later.sequence > copy.sequence):
        return False
    if later.resumable < copy.resumable or not copy.probed:
        return False
    # A name with a step is written once in each training.
    is_saved_again = later.step == copy.step and later.manifest.identity != copy.manifest.identity
    return is_further(copy, later) or (is_saved_again and later.is_written_once and later.step is not None)


def is_further(one: Checkpoint, other: Checkpoint) -> bool:
    """Whether its counters show that it has trained longer. A step may start again in each epoch."""
    pairs = [(a, b) for a, b in ((one.epoch, other.epoch), (one.step, other.step)) if None not in (a, b)]
    updates = one.description.optimizer_steps, other.description.optimizer_steps
    if not pairs and None not in updates:
        pairs = [updates]
    return [own or 0 for own, _ in pairs] > [others or 0 for _, others in pairs]
