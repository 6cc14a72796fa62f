"""Suspects a series whose weights have never changed, or do nothing. This ends once a save is trained."""

from collections.abc import Sequence
from itertools import takewhile

from ckptd.model.checkpoint import Checkpoint
from ckptd.model.health import Health, Suspicion, Training, Unchanged
from ckptd.model.structs import replace
from ckptd.names.parser import words_in

UNCHANGED_SAVES = 3
# An optimizer that is at work may be warming up before it is allowed to move the weights.
UNCHANGED_SAVES_WHILE_OPTIMIZING = 6
# A warm-up takes its first step with a rate of zero.
_FIRST_STEPS = (0, 1)
# A series of such copies may stand still by design.
_NOT_TRAINED_WORDS = {
    "avg", "average", "backbone", "base", "ema", "frozen", "ref", "reference", "swa", "target", "teacher",
}  # fmt: skip
DOES_NOTHING, _UNCHANGED = "suspect:does-nothing", "suspect:unchanged"


def does_nothing(checkpoint: Checkpoint) -> str | None:
    """Say why its weights do nothing, if so. That is no fault before training has begun."""
    training = _training_of(checkpoint)
    return training.does_nothing if training else None


def with_unchanged(health: Health, checkpoint: Checkpoint, before: Health | None) -> Health:
    """Return its health with the count of the saves that have had the first one's weights."""
    training = _training_of(checkpoint)
    if health.has_changed or health.unchanged or not training or not training.weights:
        return health
    earlier = before.unchanged if before else None
    if (before and before.has_changed) or (earlier and earlier.weights != training.weights):
        return replace(health, has_changed=True)
    if not earlier:
        return replace(health, unchanged=Unchanged(training.weights, training.moments, health.step))
    is_optimizing = training.moments not in (None, earlier.moments)
    unchanged = replace(
        earlier, moments=training.moments, saves=earlier.saves + 1, is_optimizing=is_optimizing
    )
    return replace(health, unchanged=unchanged)


def untrained_suspicions(
    newest_first: Sequence[Checkpoint], followed: Sequence[Checkpoint]
) -> dict[str, Suspicion]:
    """Return the suspicions by key. `followed` has those that are compared with each other, oldest first."""
    sound = [save for save in newest_first if save.may_be_usable]
    in_order = followed[::-1] or sound
    if not in_order or not words_in(in_order[0].candidate.name.series).isdisjoint(_NOT_TRAINED_WORDS):
        return {}
    newest, health = in_order[0], in_order[0].manifest.health
    if (why := does_nothing(newest)) and newest.step not in _FIRST_STEPS:
        *_, first = takewhile(does_nothing, in_order)
        step = first.step_or_epoch or 0
        suspicion = Suspicion(DOES_NOTHING, step, step - 1, first.sequence, why, is_untrained=True)
        return {save.key: suspicion for save in sound if does_nothing(save)}
    if health and (unchanged := health.unchanged) and unchanged.saves >= _saves_needed(unchanged):
        why = "the weights were the same as in every later save, so they have never changed"
        suspicion = Suspicion(_UNCHANGED, unchanged.step, unchanged.step - 1, 0, why, is_untrained=True)
        return {
            save.key: suspicion
            for save in sound
            if (training := _training_of(save)) and training.weights == unchanged.weights
        }
    return {}


def _saves_needed(unchanged: Unchanged) -> int:
    return UNCHANGED_SAVES_WHILE_OPTIMIZING if unchanged.is_optimizing else UNCHANGED_SAVES


def _training_of(checkpoint: Checkpoint) -> Training | None:
    return checkpoint.manifest.reading.training if checkpoint.manifest.reading else None
