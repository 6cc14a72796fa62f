"""Decides which tracks are parts of the same saves, such as `G_*.pth` and `D_*.pth`."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto

from ckptd.discover.tracks import Pauses, Slot, Track, pair_name
from ckptd.formats.limits import MARKER_BYTES
from ckptd.model.files import DEFAULT_SERIES, NameFacts
from ckptd.names.kinds import (
    could_be_a_save,
    is_for_serving,
    is_named_marker,
    is_named_side_file,
    is_named_state,
    role_words,
)
from ckptd.names.parser import parse, words_in
from ckptd.names.words import (
    ADVERSARY_WORDS,
    FILLER_WORDS,
    HELPER_WORDS,
    LEAD_WORDS,
    PART_WORDS,
    STATE_WORDS,
    WEIGHT_WORDS,
)

MOST_COMPARED = 50
_USUAL_SHARE = 2 / 3


class Relation(Enum):
    """How two tracks stand to each other. Only what several saves have shown is certain."""

    TOGETHER = auto()
    TOGETHER_SO_FAR = auto()
    PARTNERS = auto()  # written side by side, but each may be a run of its own
    APART_SO_FAR = auto()
    APART = auto()


def group_tracks(
    tracks: Sequence[Track], pauses: Pauses, facts: NameFacts
) -> tuple[list[list[Track]], list[tuple[str, str]]]:
    """Return the tracks of each series, the main one first, and the series that are partners."""
    slots = [slot for track in tracks for slot in track.by_slot] if len(tracks) > 1 else []
    if len(set(slots)) == len(slots) and all(facts.together.values()):
        return [[track] for track in tracks], []
    groups, partners = list[list[Track]](), []
    for track in sorted(tracks, key=_main_first):
        # Where two runs share a folder, a part belongs to the one whose name is most like its own.
        for group in sorted(groups[:MOST_COMPARED], key=lambda group: len(group[0].words ^ track.words)):
            relation = _remembered(group[0], track, _relation(group[0], track, pauses), facts)
            if relation in (Relation.TOGETHER, Relation.TOGETHER_SO_FAR):
                group.append(track)
                break
            if relation is Relation.PARTNERS and (track.has_weights or track.has_optimizer):
                partners.append((group[0].series, track.series))
            elif relation is Relation.APART and have_one_name(group[0], track):
                _tell_apart(group[0], track)
        else:
            groups.append([track])
    return groups, partners


def _tell_apart(one: Track, other: Track) -> None:
    """Give two runs such as `bert` and `bert_full` the words that a series' name usually leaves out."""
    words = [role_words(track.first.key) for track in (one, other)]
    for track, own in ((one, words[0] - words[1]), (other, words[1] - words[0])):
        if own:
            track.rename(
                "_".join([*([] if track.series == DEFAULT_SERIES else [track.series]), *sorted(own)])
            )


def _main_first(track: Track) -> tuple[object, ...]:
    return (
        not track.first.declared,
        not track.has_weights,
        # The run's own name may have such a word too.
        sum(len(words_in(piece) & HELPER_WORDS) for piece in parse(track.first.key).pieces(())),
        not track.words & LEAD_WORDS,
        not (track.first.is_folder and track.has_optimizer),
        track.first.name.is_inferred,
        not could_be_a_save(track.first.key),
        track.name,
    )


def _remembered(main: Track, other: Track, relation: Relation, facts: NameFacts) -> Relation:
    """Return what earlier saves have shown, since pruning may have left one shared step or none."""
    pair = pair_name(main, other)
    if pair in facts.together:
        return Relation.TOGETHER if facts.together[pair] else Relation.APART
    if pair in facts.partners and relation is not Relation.TOGETHER:
        return Relation.PARTNERS
    if relation in (Relation.TOGETHER, Relation.APART):
        facts.together[pair] = relation is Relation.TOGETHER
    elif relation is Relation.PARTNERS and len(set(main.steps) & set(other.steps)) > 1:
        facts.partners[pair] = True
    return relation


def have_one_name(main: Track, other: Track) -> bool:
    """Whether they are files that differ only as `model_step_5.pt` and `ema_step_5.safetensors` do.

    Two `.ckpt` files of one step are more often two whole saves.
    """
    return main.series == other.series and not any(
        track.first.name.is_inferred or track.first.declared or track.name.lower().endswith(("/", ".ckpt"))
        for track in (main, other)
    )


def _relation(main: Track, other: Track, pauses: Pauses) -> Relation:
    steps = [step for step in main.steps if step in other.by_slot]
    slots: Sequence[Slot] = steps or [
        slot for slot in main.by_slot if slot in other.by_slot and not (main.steps or other.steps)
    ]
    is_namesake = have_one_name(main, other)
    if is_namesake and not (steps and other.has_weights):
        return (
            Relation.TOGETHER_SO_FAR if main.by_slot.keys() & other.by_slot.keys() else Relation.APART_SO_FAR
        )
    if not (slots and main.has_weights) or other.first.declared:
        return Relation.APART_SO_FAR
    pairs = [(main.by_slot[slot], other.by_slot[slot]) for slot in slots]
    is_paused = _mostly(pauses.lie_between(*pair) for pair in pairs)
    in_turn = not _mostly(main.has_saved_between(*pair) or other.has_saved_between(*pair) for pair in pairs)
    if is_paused and not in_turn:
        return Relation.APART
    if is_namesake:
        return Relation.TOGETHER_SO_FAR
    if other.has_weights and in_turn and not is_paused and _differ_by_a_number(main, other):
        return Relation.PARTNERS  # ranks without a label, even if some of their files are lost
    # Some trainers save their optimizer less often than their weights.
    if steps and (other.has_weights or not other.has_optimizer) and (apart := _by_steps(main, other, steps)):
        return apart
    # The next save shows whether they take turns. A copy of a pair has the times of two runs.
    if (is_paused and len(steps) < 2) or (other.has_weights and not in_turn and main.steps != other.steps):
        return Relation.PARTNERS if _differ_by_role(main, other) else Relation.APART_SO_FAR
    if not _complements(main, other):
        return Relation.PARTNERS if in_turn and steps else Relation.APART_SO_FAR
    return Relation.TOGETHER if len(steps) > 1 and other.specimen else Relation.TOGETHER_SO_FAR


def _mostly(answers: Iterable[bool]) -> bool:
    every = list(answers)
    return sum(every) > len(every) / 2


def _by_steps(main: Track, other: Track, shared: list[int]) -> Relation | None:
    """Return None if they are saved at the same steps. The newest save may still lack a part."""
    every = sorted({*main.steps, *other.steps})
    counted = every if every[-1] in shared else every[:-1]
    within = [step for step in counted if shared[0] <= step <= shared[-1]]
    if len(shared) <= _USUAL_SHARE * len(within) and len(within) > 2:
        return Relation.APART
    # An older part may have been pruned by itself, but one shared step alone can be chance.
    is_ragged = len(within) < len(counted) and (len(shared) < 2 or counted[-1] != shared[-1])
    return Relation.APART_SO_FAR if is_ragged else None


def _complements(main: Track, other: Track) -> bool:
    """Whether `other` holds a part of what `main` is saved for, and not samples, an export or another run."""
    own_words = {word for word in other.words - main.words if word.isalpha()} - FILLER_WORDS
    if is_for_serving(other.first.key):
        return main.series == other.series and len(own_words) == 1  # its suffix
    for track in (main, other):
        is_a_known_file = track.specimen and track.specimen.description.layout != "file"
        if is_a_known_file and not (track.first.is_folder or track.first.declared):
            return False  # a known trainer's file is a whole save
    if other.has_weights:
        return _are_one_model(main, other)
    is_a_dump = other.specimen is not None and other.specimen.has_other_tensors and "rng" not in other.words
    is_side_file = is_named_side_file(other.first.key) and all(
        map(is_named_side_file, own_words - WEIGHT_WORDS)
    )
    is_side_file |= any(map(is_named_marker, own_words)) and other.first.size <= MARKER_BYTES
    return other.has_optimizer or (is_side_file and bool(own_words) and not is_a_dump)


def _are_one_model(main: Track, other: Track) -> bool:
    if not (main.specimen and other.specimen) or _differ_by_a_number(main, other):
        return False
    # Each may have a best of its own. Adversaries only log their two losses under one name.
    if _scores(main) & _scores(other) and not (main.words & LEAD_WORDS and other.words & ADVERSARY_WORDS):
        return False
    if main.first.name.is_inferred and parse(main.first.key).stem == parse(other.first.key).stem:
        return True  # a framework that tells its files apart by their suffixes
    by_role = _differ_by_role(main, other)
    if main.has_optimizer == other.has_optimizer:
        return by_role and _name_parts(main, other)
    whole, bare = (main, other) if main.has_optimizer else (other, main)
    if by_role and is_named_state(whole.first.key):
        return True
    if bare.words & HELPER_WORDS:
        return by_role and _name_parts(main, other)
    return bare is main and not main.specimen.set_sizes <= other.specimen.set_sizes


def _scores(track: Track) -> set[str]:
    return {*dict(track.first.name.metrics), *(track.specimen.description.metrics if track.specimen else ())}


def _differ_by_role(main: Track, other: Track) -> bool:
    """Whether their names differ only in words such as `critic` or `state`, and so name no other run."""
    differing = main.words ^ other.words
    unexplained = differing - PART_WORDS - WEIGHT_WORDS - STATE_WORDS - FILLER_WORDS
    # A letter tells two generators apart, and an EMA copy may have its rate in its name.
    return not unexplained or (
        _name_parts(main, other)
        and all(
            (word.isalpha() and len(word) == 1) or ("." in word and "ema" in differing)
            for word in unexplained
        )
    )


def _name_parts(main: Track, other: Track) -> bool:
    """Whether their names have words for the parts of a model. A lone `d` may just follow `c`."""
    words = (main.words | other.words) & PART_WORDS
    return bool(words - {"g", "d"}) or ("g" in main.words and not other.words.isdisjoint({"g", "d"}))


def _differ_by_a_number(main: Track, other: Track) -> bool:
    first, second = (track.first_parsed.template for track in (main, other))
    return first == second and "/" not in other.first.key
