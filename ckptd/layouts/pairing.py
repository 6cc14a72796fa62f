"""Decides whether two sequences of entries in a run are parts of the same saves."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from itertools import pairwise

from ckptd.layouts.inferred_names import number_of
from ckptd.layouts.name_fields import template_of
from ckptd.layouts.names import FIXED_WORDS, dating_members, is_long_after, written_ns
from ckptd.layouts.part_names import (
    HELPER_WORDS,
    LEAD_WORDS,
    MODEL_PART_WORDS,
    WEIGHT_WORDS,
    is_named_side_file,
    is_named_state,
    words_in,
)
from ckptd.layouts.specimens import Specimen, specimen_of
from ckptd.model.files import Candidate, Member, Naming

# A checkpoint's number or, for a fixed name, its label and any number.
Slot = int | tuple[str, int | None]

_SUFFIXES = {"bin", "json", "pkl", "ckpt", "pt", "pth", "safetensors", "txt", "yaml", "yml"}
_FILLER_WORDS = {"dict", "extra", "lr", "network", "rank", "snapshot", "train", "trainer", "training"}
_ADVERSARY_WORDS = {"critic", "d", "dis", "disc", "discriminator"}
_USUAL_SHARE = 2 / 3


class Relation(Enum):
    """How two parts stand to each other. Only what several saves have shown is certain."""

    TOGETHER = auto()
    TOGETHER_SO_FAR = auto()
    PARTNERS = auto()  # written side by side, but each may be a run of its own
    APART_SO_FAR = auto()
    APART = auto()


def slot_of(candidate: Candidate) -> Slot:
    number = number_of(candidate.name)
    if candidate.name.naming is not Naming.FIXED and number is not None:
        return number
    return "_".join(sorted(FIXED_WORDS & words_in(candidate.entries[0]))), number


@dataclass
class Part:
    """The candidates that hold the same thing at different steps, such as all `G_*.pth`."""

    name: str
    candidates: list[Candidate] = field(default_factory=list)

    @cached_property
    def by_number(self) -> Mapping[int, Candidate]:
        """The numbered ones, lowest first. Of two with one number, the later."""
        slots = {slot_of(candidate): candidate for candidate in sorted(self.candidates, key=written_ns)}
        return {slot: slots[slot] for slot in sorted(slot for slot in slots if isinstance(slot, int))}

    @property
    def first(self) -> Candidate:
        return next(iter(self.by_number.values()), self.candidates[0])

    @cached_property
    def specimen(self) -> Specimen | None:
        # The highest comes second, since the lowest ones may be what a trainer's rotation has left.
        numbered = list(self.by_number.values()) or self.candidates
        return specimen_of([numbered[0], *numbered[:0:-1]])

    @property
    def has_weights(self) -> bool:
        """Whether it holds weights. Where no save of it is whole, its name decides."""
        if self.specimen:
            return self.specimen.description.has_weights
        return not is_named_side_file(self.first.entries[0])

    @property
    def has_optimizer(self) -> bool:
        return self.specimen is not None and self.specimen.description.resumable

    @cached_property
    def words(self) -> frozenset[str]:
        """The words of its names, with any numbers that do not change from step to step."""
        numbers = re.findall(r"\d+(?:\.\d+)?", self.first.name.series)
        return words_in(self.first.entries[0]).difference(FIXED_WORDS).union(numbers)

    @property
    def scores(self) -> set[str]:
        """The names of the scores that it records."""
        return {*dict(self.first.name.metrics), *(self.specimen.description.metrics if self.specimen else ())}

    @property
    def rank(self) -> tuple[object, ...]:
        """Sorts first the part that gives a save its name and its key."""
        first = self.first
        return (
            not first.declared,
            not self.has_weights,
            bool(self.words & HELPER_WORDS),
            not self.words & LEAD_WORDS,
            not (first.is_folder and self.has_optimizer),
            first.name.is_inferred,
            self.name,
        )


def relation_of(main: Part, other: Part) -> Relation:
    """Return how `other` stands to `main`, which holds weights."""
    shared = [number for number in main.by_number if number in other.by_number]
    if not main.by_number and not other.by_number:
        is_side_file = main.first.name.series == other.first.name.series and not other.has_weights
        return Relation.TOGETHER_SO_FAR if is_side_file and _may_join(main, other) else Relation.APART_SO_FAR
    if not shared or other.first.declared:
        return Relation.APART_SO_FAR
    alternate = _alternate(main, other, shared)
    has_a_pause = not _have_no_pause(main, other, shared)
    if has_a_pause and not alternate:
        return Relation.APART
    if other.has_weights and alternate and not has_a_pause and _differ_by_a_number(main, other):
        return Relation.PARTNERS  # ranks without a label, even if some of their files are lost
    # Some trainers save their optimizer less often than their weights.
    is_optimizer = other.has_optimizer and not other.has_weights
    if not is_optimizer and (steps := _compare_steps(main, other, shared)) is not Relation.TOGETHER:
        return steps
    if other.has_weights and not alternate:
        if not _differ_by_role(main, other):
            return Relation.APART
        # A copy of a pair has such times too.
        if main.by_number.keys() != other.by_number.keys():
            return Relation.PARTNERS
    if has_a_pause and len(shared) < 2:
        # The next save shows whether they take turns.
        return Relation.PARTNERS if _differ_by_role(main, other) else Relation.APART_SO_FAR
    if not _may_join(main, other) or (other.has_weights and not _are_one_model(main, other)):
        return Relation.PARTNERS
    return Relation.TOGETHER if len(shared) > 1 and other.specimen else Relation.TOGETHER_SO_FAR


def _may_join(main: Part, other: Part) -> bool:
    """Whether their contents allow it. A known trainer's file is a whole save, and samples are no part."""
    for part in (main, other):
        layout = part.specimen.description.layout if part.specimen else "file"
        if layout != "file" and not (part.first.is_folder or part.first.declared):
            return False
    if other.has_weights:
        return main.specimen is not None and other.specimen is not None
    if other.has_optimizer:
        return True
    is_a_dump = other.specimen is not None and other.specimen.has_other_tensors and "rng" not in other.words
    own_words = [word for word in other.words - main.words - _SUFFIXES if word.isalpha()]
    return (
        not is_a_dump
        and bool(own_words)
        and all(is_named_side_file(word) or word in _FILLER_WORDS for word in own_words)
        and is_named_side_file(other.first.entries[0])
    )


def _differ_by_role(main: Part, other: Part) -> bool:
    """Whether their names differ only in words such as `critic` or `state`, and so name no other run."""
    differing = main.words ^ other.words
    unexplained = differing - MODEL_PART_WORDS - WEIGHT_WORDS - _SUFFIXES - _FILLER_WORDS
    if _name_parts(main, other):
        # A letter tells two generators apart, and an EMA copy may have its rate in its name.
        is_ema = "ema" in differing
        unexplained = frozenset(
            word
            for word in unexplained
            if not (word.isalpha() and len(word) == 1) and not (is_ema and "." in word)
        )
    return all(map(is_named_state, unexplained))


def _name_parts(main: Part, other: Part) -> bool:
    """Whether their names have words for the parts of a model. A lone `d` may just follow `c`."""
    words = (main.words | other.words) & MODEL_PART_WORDS
    return bool(words - {"g", "d"}) or ("g" in main.words and not other.words.isdisjoint({"g", "d"}))


def _differ_by_a_number(main: Part, other: Part) -> bool:
    return len({template_of(part.first.entries[0], part.first.is_folder).text for part in (main, other)}) == 1


def _are_one_model(main: Part, other: Part) -> bool:
    """Whether two parts with weights belong to one model, and not to two runs or a run and its exports."""
    if _differ_by_a_number(main, other):
        return False  # folds, seeds or sizes
    # Each may have a best of its own. Adversaries only log their two losses under one name.
    if main.scores & other.scores and not (main.words & LEAD_WORDS and other.words & _ADVERSARY_WORDS):
        return False
    by_role = _differ_by_role(main, other)
    if main.has_optimizer == other.has_optimizer:
        return by_role and _name_parts(main, other)
    if by_role and _is_state_beside_its_weights(main, other):
        return True
    whole, bare = (main, other) if main.has_optimizer else (other, main)
    assert whole.specimen and bare.specimen
    if not bare.words.isdisjoint(HELPER_WORDS):
        return by_role and _name_parts(main, other)
    is_a_conversion = bare.specimen.set_sizes <= whole.specimen.set_sizes
    return bare is main and not is_a_conversion


def _is_state_beside_its_weights(main: Part, other: Part) -> bool:
    pair = (main, other) if main.has_optimizer else (other, main)
    return is_named_state(pair[0].first.entries[0]) and pair[0].has_optimizer and not pair[1].has_optimizer


def _compare_steps(main: Part, other: Part, shared: list[int]) -> Relation:
    """Return TOGETHER if they are saved at the same steps. The newest save may still lack a part."""
    every = sorted({*main.by_number, *other.by_number})
    counted = every if every[-1] in shared else every[:-1]
    within = [number for number in counted if shared[0] <= number <= shared[-1]]
    if len(shared) <= _USUAL_SHARE * len(within) and len(within) > 2:
        return Relation.APART
    # An older part may have been pruned by itself, but one shared step alone can be chance.
    is_ragged = len(within) < len(counted) and (len(shared) < 2 or counted[-1] != shared[-1])
    return Relation.APART_SO_FAR if is_ragged else Relation.TOGETHER


def _have_no_pause(main: Part, other: Part, shared: list[int]) -> bool:
    """Whether the parts of most saves were written with no pause between them, or were all copied at once."""

    def is_one_burst(members: list[Member]) -> bool:
        by_time = sorted(members, key=lambda member: member.mtime_ns)
        return not any(is_long_after(later, earlier.mtime_ns) for earlier, later in pairwise(by_time))

    saves = [
        [member for part in (main, other) for member in dating_members(part.by_number[number].members)]
        for number in shared
    ]
    if sum(map(is_one_burst, saves)) >= len(saves) / 2:
        return True
    return is_one_burst([member for members in saves for member in members])


def _alternate(main: Part, other: Part, shared: list[int]) -> bool:
    """Whether most saves had both parts before the next one began."""
    times = [[written_ns(part.by_number[number]) for part in (main, other)] for number in shared]
    in_turn = sum(max(earlier) <= min(later) for earlier, later in pairwise(times))
    return in_turn >= _USUAL_SHARE * (len(times) - 1)
