"""Decides which groups of tracks are series of saves, and makes one candidate of each step."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from ckptd.discover.doubtful_names import doubtful_word, has_own_words
from ckptd.discover.entries import Entries, entries_taken_by
from ckptd.discover.folders import could_be_steps
from ckptd.discover.members import joined
from ckptd.discover.parts import MOST_COMPARED, have_one_name
from ckptd.discover.probes import MOST_OPENED, opened
from ckptd.discover.tracks import Slot, Track, slot_of
from ckptd.layouts.counters import Numbered, holds_its_number, rising_numbers, shared_counters
from ckptd.layouts.dating import written_ns
from ckptd.model.files import DEFAULT_SERIES, Candidate, Naming
from ckptd.model.structs import replace
from ckptd.names.kinds import could_be_a_save, is_named_best, is_named_temporary
from ckptd.names.parser import track_of, words_in
from ckptd.names.words import CHECKPOINT_WORDS, FIXED_WORDS, INPUT_WORDS


def saves_in(groups: Sequence[list[Track]], entries: Entries) -> list[Candidate]:
    """Return the saves of the groups that are named as series, and of those whose contents show it."""
    found: list[Track] = []
    for group in sorted(groups, key=lambda group: _certain_first(group, entries)):
        whole = Track(group[0].name, list(_saves_of(group)))
        is_accepted = _is_a_series if _is_inferred(group) else _is_what_it_is_named
        if whole.saves and is_accepted(whole, found, entries):
            found.append(whole)
        elif whole.saves:
            if _is_disguised(whole):
                entries.held_back.update(entries_taken_by(whole.saves))
            # `latest_G.pth` is a save, even if `20_G.pth` is none.
            named = [save for track in group for save in track.saves if not save.name.is_inferred]
            found += [Track(whole.name, named)] if named and _is_inferred(group) else []
    return [save for series in found for save in _in_the_plain_series(series, found[:MOST_COMPARED])]


def _in_the_plain_series(track: Track, others: Sequence[Track]) -> list[Candidate]:
    """Return its saves, as those of another series if they only add a score to its names.

    Some trainers do that for each new best, as in `epoch_50_Lift_success_0.62.pth` after `epoch_40.pth`.
    """
    name = track.first_parsed
    for plain in others if track.steps and name.decimals and not track.first.declared else ():
        short = plain.first_parsed
        if plain.steps and not short.decimals and track_of(name.stem).startswith(track_of(short.stem)):
            scored = [other for other in others if track_of(other.first.key) == track_of(track.first.key)]
            saves = sorted((save for one in (plain, *scored) for save in one.numbered), key=written_ns)
            is_in_order = all(early.name.counters < late.name.counters for early, late in pairwise(saves))
            if is_in_order and (plain.series == DEFAULT_SERIES or track.series.startswith(plain.series)):
                return [replace(save, name=replace(save.name, series=plain.series)) for save in track.saves]
    return track.saves


def _is_inferred(group: list[Track]) -> bool:
    return all(track.first.name.is_inferred for track in group)


def _certain_first(group: list[Track], entries: Entries) -> tuple[bool, ...]:
    main = group[0]
    is_new = main.name not in entries.facts.series
    return _is_inferred(group), bool(doubtful_word(main.series)), is_new, not main.steps


def _saves_of(group: list[Track]) -> Iterator[Candidate]:
    """Yield a candidate for each step. A side file that is alone at its step is left out."""
    main = group[0]
    if len(group) == 1:
        yield from main.saves
        return
    by_slot: dict[Slot, list[dict[Track, Candidate]]] = defaultdict(list)
    for track in group:
        for save in sorted(track.saves, key=written_ns, reverse=True):
            # A step that was trained again under another score has two saves.
            free = [parts for parts in by_slot[slot_of(save)] if track not in parts]
            if not free:
                by_slot[slot_of(save)].append(parts := {})
            else:
                parts = min(
                    free, key=lambda parts: abs(max(map(written_ns, parts.values())) - written_ns(save))
                )
            parts[track] = save
    has_parts = not all(have_one_name(main, track) for track in group)
    for slot, parts in ((at, parts) for at in by_slot for parts in by_slot[at]):
        holds_a_model = isinstance(slot, int) and any(t.has_weights or t.has_optimizer for t in parts)
        if main in parts or holds_a_model or not all(save.name.is_inferred for save in parts.values()):
            yield joined(list(parts.values()), main.series, has_parts)


def _is_what_it_is_named(whole: Track, others: Sequence[Track], entries: Entries) -> bool:
    """Whether saves are such, though a word like `grads` or `tmp` may say otherwise. Counters decide."""
    word = None if whole.first.declared else doubtful_word(whole.series)
    if not (word and whole.specimen and (held := whole.specimen.description).has_weights):
        return True
    if not (held.resumable or shared_counters(held, held)):
        reason = f"its name says {word}, and it holds no counter; to have it pruned, declare its layout"
        entries.kept.update({save.key: reason for save in whole.saves})
        if _has_a_rival(whole, others) or not has_own_words(whole.series):
            return False
    entries.facts.series[whole.series] = True
    return True


def _is_a_series(whole: Track, others: Sequence[Track], entries: Entries) -> bool:
    """Whether saves that are not named as such can be resumed from. Pruning asks for more."""
    has_a_namesake = whole.steps and any(other.steps and other.series == whole.series for other in others)
    if has_a_namesake or "/" in whole.first.key:
        return False
    if not entries.facts.series.get(whole.name):
        has_weights = whole.specimen is not None and whole.has_weights
        is_lone = len(whole.steps) < 2 and (_is_an_input(whole) or is_named_temporary(whole.first.key))
        if is_lone or not has_weights or _has_a_rival(whole, others):
            return False
        if not _follow_one_another(whole, entries):
            return False
    if whole.steps:
        entries.facts.series[whole.name] = True
    return _is_what_it_is_named(whole, others, entries)


def _is_disguised(track: Track) -> bool:
    """Whether it holds weights under a name that would not stop a start from scratch."""
    if not (track.specimen and track.has_weights) or (_is_an_input(track) and len(track.saves) < 2):
        return False
    return bool(doubtful_word(track.series)) or not could_be_a_save(track.first.key.rpartition("/")[2])


def _is_an_input(track: Track) -> bool:
    """Whether it is named as what training starts from, as `pretrained_300.pt` is."""
    return bool(track.words & INPUT_WORDS) and not track.has_optimizer


def _has_a_rival(whole: Track, others: Sequence[Track]) -> bool:
    """Whether a plainly named series holds as much, so that these may be copies or dumps of it."""
    named = (other for other in others if other.steps and not other.first.name.is_inferred)
    return any(other.has_weights and other.has_optimizer >= whole.has_optimizer for other in named)


def _follow_one_another(whole: Track, entries: Entries) -> bool:
    """Whether their numbers are steps, as those of an ensemble's members are not."""
    numbered = whole.numbered
    if not numbered:
        return any(words_in(save.key) & (FIXED_WORDS | CHECKPOINT_WORDS) for save in whole.saves)
    has_twin = any(save.name.naming is Naming.FIXED and not is_named_best(save.key) for save in whole.saves)
    has_unit = any(number.unit for number in whole.first_parsed.numbers)
    if has_twin or has_unit or entries.has_latest_link or whole.series == DEFAULT_SERIES:
        return True
    if could_be_steps([save.name for save in numbered]):
        return True
    read = ((save.name.counter or 0, opened(save)) for save in numbered[:MOST_OPENED])
    saves = [Numbered(number, specimen.description) for number, specimen in read if specimen]
    if len(numbered) == 1 and saves:
        return saves[0].number > 1 and holds_its_number(saves[0])
    return bool(rising_numbers(saves))


def with_fixed_names_in_the_series(saves: Sequence[Candidate]) -> list[Candidate]:
    """Put names like `last.ckpt`, which name no series, into the run's series if it has only one."""
    names = {save.name.series for save in saves if save.name.naming is not Naming.FIXED}
    only = names.pop() if len(names) == 1 else DEFAULT_SERIES
    return [
        replace(save, name=replace(save.name, series=only))
        if save.name.series == DEFAULT_SERIES != only
        else save
        for save in saves
    ]
