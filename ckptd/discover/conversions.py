"""Finds what someone has converted or copied from a save afterwards, and put beside it under its step."""

import bisect
from collections.abc import Iterator, Sequence
from itertools import permutations

from ckptd.discover.tracks import Pauses, Track, pair_name
from ckptd.layouts.dating import written_ns
from ckptd.model.files import DEFAULT_SERIES, Candidate, NameFacts
from ckptd.names.kinds import is_for_serving
from ckptd.names.parser import track_of


def without_conversions(tracks: Sequence[Track], pauses: Pauses, facts: NameFacts) -> list[Track]:
    """Take out the conversions that have their source's name. This adds to `facts`.

    Those with names of their own stay a series, which is never pruned.
    """
    numbered = [track for track in tracks if len(tracks) > 1 and track.steps and not track.first.declared]
    for source, track in permutations(numbered, 2):
        late = [save for save in _late_saves(track, source, pauses) if save.key not in facts.conversions]
        if late and not facts.together.get(pair_name(source, track)) and _is_made_from(track, source):
            has_own_name = track.series not in (source.series, DEFAULT_SERIES)
            facts.conversions.update({entry: has_own_name for save in late for entry in save.entries})
    if all(facts.conversions.values()):
        return list(tracks)
    left = (
        Track(t.name, [save for save in t.saves if facts.conversions.get(save.key, True)]) for t in tracks
    )
    return [track for track in left if track.saves]


def _late_saves(track: Track, source: Track, pauses: Pauses) -> Iterator[Candidate]:
    """Yield the saves of `track` that were written well after `source` had reached their step."""
    has_its_stem = _stem(track) == _stem(source)
    for step in track.steps[: bisect.bisect_right(track.steps, source.steps[-1])]:
        reached = source.steps[bisect.bisect_left(source.steps, step)]
        save, original = track.by_slot[step], source.by_slot[reached]
        # Its own source may have been pruned.
        if not save.is_link and written_ns(save) > written_ns(original) and (reached == step or has_its_stem):
            is_overtaken = has_its_stem and reached == step and source.has_saved_between(original, save)
            if is_overtaken or pauses.lie_between(original, save):
                yield save


def _stem(track: Track) -> str:
    return track_of(track.first_parsed.stem)


def _is_made_from(track: Track, source: Track) -> bool:
    copy, original = track.specimen, source.specimen
    if not (original and original.description.has_weights):
        return False
    has_its_name = _stem(track) == _stem(source) and track.series == source.series
    if is_for_serving(track.first.key):
        return has_its_name
    # As in `step_5_merged`. It may have been merged or quantised, so its tensors say nothing.
    is_named_after_it = _stem(track).startswith(_stem(source)) and _stem(track) != _stem(source)
    if (
        is_named_after_it
        and track.series != source.series
        and (source.series == DEFAULT_SERIES or track.series.startswith(source.series))
    ):
        return track.has_weights
    repeats_it = copy and copy.set_sizes and copy.set_sizes <= original.set_sizes and not track.has_optimizer
    return bool(repeats_it) and (has_its_name or original.is_self_contained)
