"""Reads a parsed name as a save's: which number is its counter, and what its series is called."""

import posixpath
import re
from collections.abc import Mapping, Sequence

from ckptd.model.files import DEFAULT_SERIES, Candidate, CheckpointName, Naming
from ckptd.names.kinds import is_training_state
from ckptd.names.parser import SAVE_SUFFIX, Kind, Name, Number, parse, words_in
from ckptd.names.words import (
    CHECKPOINT_WORDS,
    FIXED_WORDS,
    GENERIC_WORDS,
    LEAD_WORDS,
    MODEL_WORDS,
    SPLIT_WORDS,
    UNIT_WORDS,
    WEIGHT_WORDS,
)

# A number that takes this many values along one run is a logged value, and names no run.
VALUES_TO_BE_SURE = 3
_LARGEST_STEP = 10**9
_OF_ANY_SAVE = GENERIC_WORDS | WEIGHT_WORDS | LEAD_WORDS | FIXED_WORDS | {"d", "steps"}
_BEFORE_A_SCORE = MODEL_WORDS | FIXED_WORDS | SPLIT_WORDS | {"avg", "mean"}
_ROUND_DECIMAL = re.compile(r"(0\.0*\d\d?|\d\.\d|\d\d\.0)(e-?\d+)?")


def counter_among(siblings: Sequence[Name]) -> int | None:
    """Return the index of the number that counts, in names that have no word for a step or an epoch."""
    first = siblings[0]
    if first.last(Kind.STEP) or first.last(Kind.EPOCH):
        return None
    is_dated = bool(words_in(first.stem) & CHECKPOINT_WORDS) or (
        first.is_folder and not first.pieces(first.numbers)
    )
    kinds = (Kind.SAVE, Kind.OTHER, Kind.DATE) if is_dated else (Kind.SAVE, Kind.OTHER)
    merits = {}
    for index, column in enumerate(zip(*(name.numbers for name in siblings), strict=False)):
        if all(number.kind in kinds and number.integer is not None for number in column):
            kind, values = column[0].kind, {number.integer or 0 for number in column}
            place = index if kind is Kind.SAVE else -1
            merits[index] = place, len(values) > 1, kind is not Kind.DATE, bool(column[0].unit), max(values)
    return max(merits, key=merits.__getitem__, default=None)


def read_name(name: Name, counter_index: int | None, logged: Sequence[Number] = ()) -> CheckpointName:
    """Return what it says of its save. `logged` has the values that its siblings show to be logged."""
    step, epoch = name.last(Kind.STEP), name.last(Kind.EPOCH)
    counter = None if counter_index is None else name.numbers[counter_index]
    if counter and counter.kind is Kind.OTHER:  # the word before it is the run's own
        counter = counter._replace(label_start=counter.start)
    counters = [number for number in (step, epoch, counter) if number]
    values = [number for number in name.numbers if number.kind is Kind.SCORE or number in logged]
    pieces = name.pieces([*counters, *values, *_unlabelled_values(name, counters)])
    words = {piece.lower() for piece in pieces}
    is_stepped = any(number.kind not in (Kind.OTHER, Kind.DATE) for number in counters)
    if counter and counter.kind is Kind.OTHER and words & FIXED_WORDS and not words <= _OF_ANY_SAVE:
        return read_name(name, None, logged)  # as in `resnet50_best.pt`
    naming = Naming.STEPPED if is_stepped else Naming.NUMBERED
    naming = Naming.FIXED if words & FIXED_WORDS or not counters else naming
    is_plain = is_stepped or _is_plain(name, words, counter)
    is_inferred = not (is_plain and (name.is_folder or SAVE_SUFFIX.fullmatch(name.suffix)))

    left_out = (
        CHECKPOINT_WORDS if name.is_folder and naming is not Naming.FIXED and is_plain else GENERIC_WORDS
    )
    left_out |= FIXED_WORDS if is_plain else FIXED_WORDS | UNIT_WORDS
    series = "_".join(piece for piece in pieces if piece.lower() not in left_out)
    if naming is Naming.FIXED and name.suffix.lower() == ".ckpt" and is_training_state(name.stem):
        series = name.stem  # it is no later version of `model.ckpt`
    # Beside an epoch, a lone integer that rises is the step.
    rising = [number for number in logged if 0 < (number.integer or 0) < _LARGEST_STEP]
    number = counter or (rising[0] if len(rising) == 1 and not step else None)
    epoch = counter if counter and counter.unit.startswith("epoch") else epoch
    return CheckpointName(
        series or DEFAULT_SERIES,
        naming,
        step=step.integer if step else None,
        epoch=epoch.integer if epoch else None,
        number=number.integer if number else None,
        metrics=tuple((value.label, value.value) for value in values if value.label and value.is_decimal),
        is_inferred=is_inferred,
    )


def _unlabelled_values(name: Name, counters: Sequence[Number]) -> list[Number]:
    """Return a version, and a decimal that ends the name right after its counter, as in `net.02-0.75.h5`."""
    ends = {counter.end + 1 for counter in counters}
    scores = (
        number for number in name.decimals[-1:] if number.start in ends and number.end == len(name.stem)
    )
    return [*scores, *(number for number in name.numbers if number.kind is Kind.VERSION)]


def _is_plain(name: Name, words: set[str], counter: Number | None) -> bool:
    """Whether a name with no word for its counter is a save's all the same. `fold_2.pt` is not."""
    if counter:
        return counter.kind is Kind.OTHER and words <= _OF_ANY_SAVE
    is_just_a_checkpoint = bool(words & CHECKPOINT_WORDS) and words <= GENERIC_WORDS and not name.is_folder
    return bool(words & FIXED_WORDS) or is_just_a_checkpoint or name.suffix.lower() == ".ckpt"


def may_be_logged(name: Name, save: CheckpointName) -> list[Number]:
    """Return the numbers in the name of its series that a trainer may have logged instead.

    What comes before the counter names the run. A count of samples or batches is never below the counter.
    """
    counters = [number for number in name.numbers if number.integer in {save.counter} - {None}]
    if not counters:
        return []
    own = min(counters, key=lambda number: number.kind is Kind.IDENTITY)
    silent = (name.last(Kind.STEP), name.last(Kind.EPOCH), *_unlabelled_values(name, [own]))
    return [
        number
        for number in name.numbers
        if number.start > own.start
        and number.kind not in (Kind.IDENTITY, Kind.SCORE)
        and number not in silent
        and (number.integer is None or number.integer > (own.integer or 0))
    ]


def loss_weights_in(name: Name) -> tuple[str, ...]:
    """Return the scores that may be settings instead, as the round one in `kl_loss_0.1_step_5` may."""
    counter = name.last(Kind.STEP) or name.last(Kind.EPOCH) or name.last(Kind.SAVE)

    def may_be_a_weight(number: Number) -> bool:
        before = re.search(r"([a-z]+)[-_]loss[-_=]?$", name.stem[: number.start].lower())
        is_placed_so = (
            before and before[1] not in _BEFORE_A_SCORE and counter and number.start < counter.start
        )
        return bool(is_placed_so and _ROUND_DECIMAL.fullmatch(number.text))

    return tuple(number.text for number in name.numbers if may_be_a_weight(number))


def pointer_names(content: str, candidate: Candidate) -> bool:
    """Whether a pointer file names the candidate: by its path, its name or stem, or its step."""
    if content.isascii() and content.isdigit() and len(content) < 19:
        return int(content) in (candidate.name.step, candidate.name.number, candidate.name.epoch)
    parts = content.split("/")
    return any(entry in parts or posixpath.splitext(entry)[0] == parts[-1] for entry in candidate.entries)


def pattern_for(entry: str, later: str, is_folder: bool, counters: Mapping[str, int | None]) -> str:
    """Return the `pattern` of a declared layout that matches both entries.

    `counters` has the first one's numbers, by the placeholders that are to stand for them.
    """
    left = {placeholder: value for placeholder, value in counters.items() if value is not None}
    pairs = zip(parse(entry, is_folder).numbers, parse(later, is_folder).numbers, strict=False)
    for number, other in reversed(list(pairs)):
        matching = [name for name, value in left.items() if value == number.integer and number.text.isdigit()]
        new = number.text if number.text == other.text else "*"
        if matching and (number.text != other.text or number.kind is not Kind.IDENTITY):
            new = matching[0]
            del left[new]
        entry = entry[: number.start] + new + entry[number.end :]
    return entry
