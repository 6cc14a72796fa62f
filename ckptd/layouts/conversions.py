"""Finds what someone has converted or copied from a save afterwards, and put beside it under its step."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckptd.layouts.inferred import Lister
from ckptd.layouts.name_fields import track_of
from ckptd.layouts.names import is_tensor_file, stem_of
from ckptd.layouts.specimens import Specimen, opened
from ckptd.layouts.timeline import Timeline, Written
from ckptd.model.files import Candidate, NameFacts

_MOST_MISSES = 5


def without_conversions(
    candidates: Sequence[Candidate], timeline: Timeline, facts: NameFacts, list_entries: Lister
) -> list[Candidate]:
    """Take the conversions out of the series whose names they share. This adds to `facts`.

    Those with names of their own stay a series, which is never pruned.
    """
    misses: Counter[tuple[str, str]] = Counter()  # so that a long second run is not opened save by save
    for source, late in _late_entries(timeline):
        tracks = track_of(source.entry), track_of(late.entry)
        if late.entry in facts.conversions or misses[tracks] == _MOST_MISSES:
            continue
        if _is_made_from(late, source, list_entries):
            facts.conversions[late.entry] = True
        else:
            misses[tracks] += 1
    return _take_out(candidates, facts, list_entries) if facts.conversions else list(candidates)


def _take_out(candidates: Sequence[Candidate], facts: NameFacts, list_entries: Lister) -> list[Candidate]:
    """Return the saves without their conversions, and the series that hold nothing but conversions."""
    own = {save.key: tuple(e for e in save.entries if e not in facts.conversions) for save in candidates}
    only_conversions = {
        save.key
        for save in candidates
        if own[save.key] != save.entries and not any(map(is_tensor_file, own[save.key]))
    }
    series_with_saves = {save.name.series for save in candidates if save.key not in only_conversions}
    remaining = []
    for save in candidates:
        if save.key in only_conversions:
            if save.name.series not in series_with_saves:
                remaining.append(save)
        elif own[save.key] == save.entries:
            remaining.append(save)
        else:
            remaining.append(list_entries(save.key, save.name, own[save.key]))
    return remaining


def _late_entries(timeline: Timeline) -> Iterator[tuple[Written, Written]]:
    """Yield each entry that came too late to be of its step's save, after the entry that it may be from."""
    furthest: dict[str, Written] = {}  # by the track of the name without its suffix
    for late in timeline.entries:
        source = timeline.by_step[late.step][0]
        further = furthest.setdefault(track := track_of(stem_of(late.entry)), late)
        if further.step < late.step:
            furthest[track] = further = late
        # The trainer had already gone on under this very name, in another format.
        is_behind = further.step > late.step and track_of(further.entry) != track_of(late.entry)
        if source is late:
            if is_behind and timeline.has_pause(further, late):  # its own source has been pruned
                yield further, late
        elif timeline.has_pause(source, late) or (is_behind and source.time < further.time < late.time):
            yield source, late


def _is_made_from(late: Written, source: Written, list_entries: Lister) -> bool:
    copy, original = (specimen_alone(written, list_entries) for written in (late, source))
    if not (copy and original and copy.description.has_weights and original.description.has_weights):
        return False
    is_named_after_it = track_of(stem_of(late.entry)).startswith(track_of(stem_of(source.entry)))
    if late.candidate.name.series != source.candidate.name.series and is_named_after_it:
        # It may have been merged or quantised. As a series of its own, it is only kept.
        return stem_of(late.entry).startswith(stem_of(source.entry))
    repeats_it = bool(copy.set_sizes) and copy.set_sizes <= original.set_sizes
    if track_of(late.entry) == track_of(source.entry) or copy.description.resumable or not repeats_it:
        return False
    return is_named_after_it or original.is_self_contained


def specimen_alone(written: Written, list_entries: Lister) -> Specimen | None:
    """Return what one entry of a candidate holds."""
    name = replace(written.candidate.name, has_parts=False)
    return opened(list_entries(written.entry, name, (written.entry,)))
