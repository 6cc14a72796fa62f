"""Whether one save takes the place of another. No good save is deleted unless a later one is shown to.

Names only suggest that saves form a series. Ranks, folds and experiments have such names too.
"""

from collections import deque
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ckptd.history.additions import added_files
from ckptd.history.numbering import belies_its_name, has_credible_unit, has_unit
from ckptd.history.selection import anchors_of
from ckptd.history.tracks import entry_tracks, file_tracks, inner_tracks
from ckptd.layouts.counters import Numbered, hold_their_numbers, keep_pace, shared_counters
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.files import Naming
from ckptd.model.records import TensorSummary
from ckptd.names.parser import parse

# Each save is compared with this many of the next ones, and with the anchors of its series.
_NEXT_SAVES = 8
_NAME_DIGITS = 8  # of each tensor's entry in a summary's sample


class Proof(Enum):
    """What shows that a save is the later state of the same training."""

    DECLARED = "by the declared layout"
    TRAINER = "by the order in which their trainer saves"
    REPLACED = "since the trainer has overwritten or removed it"
    COUNTER = "by its counters"
    NAME = "by its name alone"


class Objection(Enum):
    """Why a save cannot take the place of another."""

    NOT_READY = "is not verified and finished"
    NOT_LATER = "does not come after it"
    OTHER_NAME = "is named otherwise, so it may be from another run"
    LACKS_PART = "lacks a file like its {}"
    LACKS_OPTIMIZER = "has no optimizer"
    LACKS_TENSORS = "lacks some of its tensors, or has them under other names"
    ADDED_FILE = "does not replace {}, which was added after the save"
    OTHER_SHAPES = "has tensors of other shapes, so it may be from another run"
    OTHER_ARGUMENTS = "was saved with another {}, so it may be from another run"
    OTHER_VALUE = "does not have {} in its name, so it may be from another run"
    NOT_FURTHER = "has trained no further, so it may be another rank, fold or run"
    NO_EVIDENCE = "has a higher number, but nothing says that the number is a step"


# The later save may rightly hold less, and `ckptd accept` says that it does.
ACCEPTABLE = frozenset({Objection.LACKS_PART, Objection.LACKS_TENSORS})
# The two may be no series at all, and a declared layout says that they are one.
DECLARABLE = frozenset(
    {
        Objection.OTHER_SHAPES,
        Objection.OTHER_ARGUMENTS,
        Objection.OTHER_VALUE,
        Objection.NOT_FURTHER,
        Objection.NO_EVIDENCE,
    }
)


class Succession(NamedTuple):
    """`later` takes a save's place."""

    later: Checkpoint
    proof: Proof


class Refusal(NamedTuple):
    """`later` does not take a save's place. `subject` is the file, argument or value in question."""

    later: Checkpoint
    objection: Objection
    subject: str = ""


def succeeds(later: Checkpoint, earlier: Checkpoint) -> Succession | Refusal:
    """Return the proof that `earlier` may go as long as `later` stays, or the reason why it may not."""
    if not later.is_verified_and_settled:
        return Refusal(later, Objection.NOT_READY)
    is_released = bool(earlier.annotation and earlier.annotation.released)
    if (refusal := _what_it_lacks(later, earlier)) and not (is_released and refusal.objection in ACCEPTABLE):
        return refusal
    if earlier.location is Location.GUARD or earlier.names[0] == later.names[0]:
        return Succession(later, Proof.REPLACED)
    if later.sequence < earlier.sequence or not _has_higher_number(later, earlier):
        return Refusal(later, Objection.NOT_LATER)
    return same_training(later, earlier, compares_tensors=not is_released)


# A series never changes, and one plan or report asks several times.
_SUCCESSORS = WeakKeyDictionary[Series, Mapping[str, Succession | Refusal]]()


def successors_in(series: Series) -> Mapping[str, Succession | Refusal]:
    """Return, by key, what takes the place of each numbered save in the run, or why nothing does.

    Following the successors always leads to a save that has none. The last good one has no entry.
    """
    if series not in _SUCCESSORS:
        _SUCCESSORS[series] = _find_successors(series)
    return _SUCCESSORS[series]


def _find_successors(series: Series) -> dict[str, Succession | Refusal]:
    found: dict[str, Succession | Refusal] = {}
    saves = [save for save in series.at(Location.RUN) if not save.has_fixed_name]
    good = [save for save in saves if save.is_verified_and_settled]
    anchors, far = anchors_of(Series(series.name, tuple(good))), list[Checkpoint]()
    near = deque[Checkpoint](maxlen=_NEXT_SAVES)
    for save in saves:
        if _is_damaged(save):
            answers = (_replaces_damaged(other, save) for other in (*near, *anchors))
        else:
            answers = (succeeds(later, save) for later in (*near, *far))
        refusals = []
        for answer in answers:
            if isinstance(answer, Succession):
                found[save.key] = answer
                break
            refusals.append(answer)
        else:
            if refusals:
                found[save.key] = min(refusals, key=_is_beside_the_point)
        if save.is_verified_and_settled:
            near.appendleft(save)
            far += [save] if save in anchors else []
    return found


def _is_beside_the_point(refusal: Refusal) -> bool:
    return refusal.objection in (Objection.OTHER_NAME, Objection.NOT_LATER)


def _replaces_damaged(good: Checkpoint, damaged: Checkpoint) -> Succession | Refusal:
    """Return whether a damaged or rejected save belongs to the training of a good one, earlier or later."""
    if entry_tracks(damaged).keys().isdisjoint(entry_tracks(good)):
        return Refusal(good, Objection.OTHER_NAME)
    if damaged.manifest.conversions and not damaged.rejected:  # the damage may be only in those
        return Refusal(good, Objection.ADDED_FILE, damaged.manifest.conversions[0])
    if damaged.rejected or damaged.names[0] == good.names[0] or damaged.position == good.position:
        return Succession(good, Proof.NAME)
    later, earlier = (good, damaged) if _has_higher_number(good, damaged) else (damaged, good)
    return same_training(later, earlier, compares_tensors=False)._replace(later=good)


def _is_damaged(save: Checkpoint) -> bool:
    return not (save.may_be_usable or save.only_holds_less)


def _has_higher_number(later: Checkpoint, earlier: Checkpoint) -> bool:
    """Whether it has come further. Where nothing says how far one has come, the order of writing counts."""
    if not (later.position and earlier.position):
        return (later.sequence, later.written) >= (earlier.sequence, earlier.written)
    return later.position > earlier.position


def _what_it_lacks(later: Checkpoint, earlier: Checkpoint) -> Refusal | None:
    """Return what `earlier` holds and `later` does not. The objections that `accept` overrules come last."""
    entries, later_entries = entry_tracks(earlier), entry_tracks(later)
    if entries.keys().isdisjoint(later_entries):
        return Refusal(later, Objection.OTHER_NAME)
    if earlier.resumable and not later.resumable:
        return Refusal(later, Objection.LACKS_OPTIMIZER)
    for member, track in added_files(earlier).items():
        # Anything else that comes late in every save is the trainer's own.
        if member.name in earlier.manifest.conversions or track not in file_tracks(later):
            return Refusal(later, Objection.ADDED_FILE, member.name)
    for own, others in ((entries, later_entries), (inner_tracks(earlier), inner_tracks(later))):
        if lacking := [name for track, name in own.items() if track not in others]:
            return Refusal(later, Objection.LACKS_PART, lacking[0])
    old, new = earlier.description.tensors, later.description.tensors
    if old and new and old.names != new.names and not _has_grown(new, old, _NAME_DIGITS):
        return Refusal(later, Objection.LACKS_TENSORS)
    return None


def _has_grown(new: TensorSummary, old: TensorSummary, digits: int | None = None) -> bool:
    """Whether it has more tensors, and among them the old ones. With `digits`, only their names count.

    Each sample holds the tensors whose names have the lowest hashes, so the two can be compared up to
    the end of the new one.
    """
    had, has = ({tensor[:digits] for tensor in summary.sample.split()} for summary in (old, new))
    is_whole = len(new.sample.split()) >= new.count
    comparable = had if is_whole else {tensor for tensor in had if tensor <= max(has)}
    return new.count > old.count and bool(comparable) and comparable <= has


def same_training(later: Checkpoint, earlier: Checkpoint, compares_tensors: bool) -> Succession | Refusal:
    """Return whether two saves with rising numbers are of one training. The first rule that fits counts."""
    new, old = later.description, earlier.description
    if new.is_declared:
        return Succession(later, Proof.DECLARED)
    if compares_tensors and _have_other_shapes(later, earlier):
        return Refusal(later, Objection.OTHER_SHAPES)
    if differing := [
        name for name, value in old.arguments.items() if new.arguments.get(name, value) != value
    ]:
        return Refusal(later, Objection.OTHER_ARGUMENTS, differing[0])
    if value := _value_that_may_name_a_run(later, earlier):
        return Refusal(later, Objection.OTHER_VALUE, value)
    counters = shared_counters(old, new)
    has_risen = any(low < high for low, high in counters.values())
    # Many saves may fall into one epoch, unless their names count epochs.
    name = later.candidate.name
    counts_epochs = name.step is None and name.epoch is not None
    if not has_risen and any(kind != "epoch" or counts_epochs for kind in counters):
        return Refusal(later, Objection.NOT_FURTHER)
    if all(save.description.name_counts_saves or _is_damaged(save) for save in (later, earlier)):
        return Succession(later, Proof.TRAINER)
    if has_risen and (new.named_by_trainer or _counters_fit_the_names(later, earlier)):
        return Succession(later, Proof.COUNTER)
    is_same_model = not (compares_tensors and old.tensors and new.tensors) or old.tensors == new.tensors
    if is_same_model and _names_suffice(later, earlier):
        return Succession(later, Proof.NAME)
    return Refusal(later, Objection.NO_EVIDENCE)


def _have_other_shapes(later: Checkpoint, earlier: Checkpoint) -> bool:
    new, old = later.description, earlier.description
    if new.tensors and old.tensors:
        return new.tensors.shapes != old.tensors.shapes and not _has_grown(new.tensors, old.tensors)
    # A mirror may know only how much a save holds.
    return bool(new.counts and old.counts and new.counts.weight_items != old.counts.weight_items)


def _value_that_may_name_a_run(later: Checkpoint, earlier: Checkpoint) -> str | None:
    """Return a number that only the earlier name has, unless it is shown to be a logged value."""
    if later.manifest.logs_values or earlier.manifest.logs_values:
        return None
    own, other = (parse(save.names[0], earlier.candidate.is_folder) for save in (earlier, later))
    counter = next((found for found in own.numbers if found.integer == earlier.candidate.name.counter), None)
    both_repeat = later.manifest.repeats_values and earlier.manifest.repeats_values
    for value, later_value in zip(own.decimals, other.decimals, strict=False):
        # What stands before the step usually names the run, and what follows it is usually a score.
        if value.text != later_value.text and (both_repeat or not counter or value.start < counter.start):
            return value.text
    return None


def _counters_fit_the_names(later: Checkpoint, earlier: Checkpoint) -> bool:
    """Whether counters that have risen also show that the numbers in the names count training."""
    if later.manifest.counts_steps and earlier.manifest.counts_steps:
        return True
    pair = [Numbered(save.candidate.name.counter or 0, save.description) for save in (earlier, later)]
    is_confirmed = (
        later.manifest.counts_steps or earlier.manifest.counts_steps or _have_credible_units(later, earlier)
    )
    return hold_their_numbers(*pair) or (is_confirmed and keep_pace(*pair))


def _have_credible_units(later: Checkpoint, earlier: Checkpoint) -> bool:
    return has_unit(later.candidate.name) and has_credible_unit(earlier.candidate.name, earlier.description)


def _names_suffice(later: Checkpoint, earlier: Checkpoint) -> bool:
    """Whether the names show a series, where no counter does."""
    saves = later, earlier
    if _have_credible_units(*saves) or all(save.manifest.counts_steps for save in saves):
        return True
    # A damaged save may have no counter to show. Nor have weights that a `latest` twin vouches for.
    if any(map(_is_damaged, saves)) and any(save.manifest.counts_steps for save in saves):
        return True
    has_counters = any(shared_counters(save.description, save.description) for save in saves)
    if later.manifest.counts_steps and not has_counters:
        return True
    name = earlier.candidate.name
    if name.naming is not Naming.STEPPED or belies_its_name(name, earlier.description):
        return False
    gap = (later.candidate.name.number or 0) - (name.number or 0)
    spacings = filter(None, (save.manifest.spacing for save in saves))
    # The last save of a run comes early, wherever the run ends.
    return any(gap % spacing == 0 for spacing in spacings) or 0 < gap < earlier.manifest.spacing
