"""Which checkpoint to resume from, and which series a question is about."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ckptd.history.ranking import (
    best,
    ranking_metrics,
)
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.files import DEFAULT_SERIES
from ckptd.model.findings import FindingCode, State
from ckptd.model.scores import Metric
from ckptd.names.kinds import is_named_best
from ckptd.names.parser import model_of, stem_of

# Times closer than this do not clearly say which of two checkpoints came first.
CLEAR_GAP_S = 2.0


def is_on_current_branch(checkpoint: Checkpoint) -> bool:
    """Whether it is one of the step-named checkpoints that training has led through to its present state."""
    if checkpoint.has_fixed_name or checkpoint.location is Location.QUARANTINE:
        return False
    return not checkpoint.superseded_by


def resume_order(series: Series) -> list[Checkpoint]:
    """Return every checkpoint outside quarantine, in the order in which `resume` would try them."""
    available = series.available
    order = list(filter(is_on_current_branch, available))
    # A fixed name can be stale, or a copy made long after its step, so it goes in by its step.
    for fixed in sorted((save for save in available if save.has_fixed_name), key=_merit_of_fixed):
        order = _with_fixed_name(order, fixed)
    order += [save for save in available if not save.has_fixed_name and not is_on_current_branch(save)]
    # Whoever removes the newest save by hand means to go on from an earlier one.
    return sorted(order, key=lambda save: save.is_withdrawn)


def _with_fixed_name(order: list[Checkpoint], fixed: Checkpoint) -> list[Checkpoint]:
    """Return the order with a fixed name in it, which comes before all other fixed names.

    One that could be resumed from goes in by its step, and takes the others back with it.
    """
    behind = (at for at, other in enumerate(order) if not other.has_fixed_name and _is_ahead(fixed, other))
    place = next(behind, len(order))
    if not (fixed.may_be_usable and fixed.resumable):
        place = next((at for at, other in enumerate(order[:place]) if other.has_fixed_name), place)
    numbered = [save for save in order[:place] if not save.has_fixed_name]
    return [*numbered, fixed, *(save for save in order[:place] if save.has_fixed_name), *order[place:]]


def without_earlier_models(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Leave out each final model of which there is a later one, though that may be in other files.

    A loader would prefer an old `model.safetensors` to new shards, or to a new `pytorch_model.bin`.
    """

    def model(final: Checkpoint) -> tuple[str, bool]:
        return stem_of(model_of(final.names[0])).removeprefix("pytorch_"), final.candidate.is_folder

    finals = (save for save in checkpoints if save.is_final and save.may_be_usable)
    latest = {model(final): final.written for final in sorted(finals, key=lambda final: final.written)}
    return [save for save in checkpoints if not save.is_final or save.written >= latest.get(model(save), 0)]


def _merit_of_fixed(checkpoint: Checkpoint) -> tuple[object, ...]:
    is_latest = not is_named_best(checkpoint.names[0])
    step, is_original = checkpoint.step_or_epoch, checkpoint.location is Location.RUN
    return is_latest, checkpoint.sequence, step is None, step or 0, is_original, checkpoint.written


def _is_ahead(fixed: Checkpoint, other: Checkpoint) -> bool:
    return fixed.sequence >= other.sequence and has_trained_longer(fixed, other)


def has_trained_longer(one: Checkpoint, other: Checkpoint) -> bool:
    """Compare by step or else by epoch. Where neither can be compared, the clearly later one counts."""
    for own, others in ((one.step, other.step), (one.epoch, other.epoch)):
        if own is not None and others is not None:
            return own > others
    return one.written > other.written + CLEAR_GAP_S or not one.probed


def beyond_step(series: Series, step: int) -> list[Checkpoint]:
    """Return the checkpoints that training wrote after this step."""
    after = fixed_names_end(series, step)
    by_epoch = all(save.step is None for save in series.available if not save.has_fixed_name)

    def is_beyond(save: Checkpoint) -> bool:
        has_no_number = save.step is None and not (by_epoch and save.epoch is not None)
        if save.has_fixed_name and has_no_number and after is not None:
            return save.written > after
        return (save.step_or_epoch or 0) > step

    return list(filter(is_beyond, series.available))


def fixed_names_end(series: Series, step: int) -> float | None:
    """Return the time up to which a fixed name that does not say its step can be of this one or before."""
    if not (numbered := [save for save in series.available if not save.has_fixed_name]):
        return None
    last = max((save.written for save in numbered if (save.step_or_epoch or 0) <= step), default=0.0)
    halfway = ((save.written - last) / 2 for save in numbered if save.written > last)
    return last + min([CLEAR_GAP_S, *halfway])


def resume_point(series: Series) -> Checkpoint | None:
    return next((save for save in resume_order(series) if save.usable and save.resumable), None)


def newest_good(series: Series) -> Checkpoint | None:
    return next((save for save in resume_order(series) if save.usable), None)


def newest_unread(series: Series) -> Checkpoint | None:
    """Return the latest checkpoint if it still needs verifying."""
    return next((save for save in resume_order(series)[:1] if save.needs_verifying), None)


def anchors_of(series: Series) -> list[Checkpoint]:
    """Return the checkpoints that must outlast any deletion: the resume point and the newest good one."""
    return [save for save in (resume_point(series), newest_good(series)) if save]


def is_resume_point_known(series: Series) -> bool:
    """Whether no unverified checkpoint could still become the resume point."""
    hopeful = (c for c in resume_order(series) if c.may_be_usable and (c.resumable or not c.probed))
    first = next(hopeful, None)
    return first is None or first.usable


class Summary(NamedTuple):
    """What the index and the status say of a series."""

    resume: Checkpoint | None
    newest: Checkpoint | None
    best: Checkpoint | None
    metric: Metric | None


def summarise(series: Series, configured: Sequence[Metric]) -> Summary:
    metric = next(iter(ranking_metrics(series, configured)), None)
    return Summary(resume_point(series), newest_good(series), best(series, configured), metric)


def is_behind(series: Series, checkpoint: Checkpoint) -> bool:
    """Whether training had reached this checkpoint's step before it appeared."""
    own = series.at(Location.RUN, Location.LINK)
    earlier = (c for c in own if c.sequence < checkpoint.sequence and c.may_be_usable)
    return any(is_on_current_branch(c) and c.position >= checkpoint.position for c in earlier)


def by_mtime_if_it_disagrees(series: Series) -> list[Checkpoint]:
    """Return the current branch in the order of its mtimes, if that clearly differs from its steps'."""
    # The mtime of a restored checkpoint tells only when it came back.
    branch = [save for save in series.checkpoints if is_on_current_branch(save) and save.restored_at is None]
    if not any(
        new.sequence == old.sequence and old.written > new.written + CLEAR_GAP_S
        for new, old in pairwise(branch)
    ):
        return []
    return sorted(branch, key=lambda checkpoint: (checkpoint.sequence, checkpoint.written), reverse=True)


def main_series(every: Sequence[Series]) -> list[Series]:
    """Return the series that a question about the whole run could mean. More than one is ambiguous."""
    tests = (
        lambda series: not series.is_final,
        lambda series: any(checkpoint.location is not Location.LINK for checkpoint in series.checkpoints),
        lambda series: any(
            checkpoint.resumable or not checkpoint.description.has_weights
            for checkpoint in series.checkpoints
        ),
        lambda series: any(not checkpoint.description.is_conversion for checkpoint in series.checkpoints),
        lambda series: any(not checkpoint.has_fixed_name for checkpoint in series.checkpoints),
        lambda series: any(not checkpoint.candidate.name.is_inferred for checkpoint in series.checkpoints),
        lambda series: any(checkpoint.location is not Location.GUARD for checkpoint in series.checkpoints),
        lambda series: series.name == DEFAULT_SERIES and _others_are_single_copies(every),
    )
    left = list(every)
    for test in tests:
        left = list(filter(test, left)) or left
    return left


def _others_are_single_copies(every: Sequence[Series]) -> bool:
    """Whether the other series are only the likes of `checkpoint-500.bak` or `checkpoint-500-merged`."""
    others = [series for series in every if series.name != DEFAULT_SERIES]
    return all(save.names[0].startswith(DEFAULT_SERIES) for series in others for save in series.checkpoints)


def never_finished(series: Series) -> bool:
    """Whether all there is and was, in quarantine too, is a first checkpoint that was cut short."""
    if series.vanished or len(series.available) > 1:
        return False
    return all(
        (save.state in (State.WRITING, State.INCOMPLETE) or (save.origin and save.manifest.node_share))
        and not save.ever_whole
        and not (save.rejected or save.holds)
        and FindingCode.HOLLOW not in save.verdict_codes
        # A fixed name is overwritten in place, so a torn one may have been the last of many.
        and not save.has_fixed_name
        for save in series.checkpoints
    )


def last_full_checkpoints(series: Series) -> list[Checkpoint]:
    """Return the last one from before each time that the series came to hold less, unless it was released."""
    keys = {save.smaller_than for save in series.checkpoints if save.may_be_usable}
    return [c for c in series.available if c.key in keys and not (c.annotation and c.annotation.released)]
