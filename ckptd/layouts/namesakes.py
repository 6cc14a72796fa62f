"""Splits a candidate whose files share a step and a name, but are separate saves.

A step that is trained again gets another score in its name, and `bert_full_step_5.pt` may be of another run
than `bert_step_5.pt`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckptd.layouts.conversions import specimen_alone
from ckptd.layouts.inferred import Lister
from ckptd.layouts.name_fields import ranks_in, track_of, values_in
from ckptd.layouts.names import parse_name, stem_of
from ckptd.layouts.timeline import Timeline, Written
from ckptd.model.files import Candidate, NameFacts


def split_namesakes(
    candidates: Sequence[Candidate], timeline: Timeline, facts: NameFacts, list_entries: Lister
) -> list[Candidate]:
    """Return a candidate for each separate save. The first keeps its key. This adds to `facts`."""
    for at_a_step in (found for found in timeline.by_step.values() if len(found) > 1):
        by_key: dict[str, list[Written]] = defaultdict(list)
        for written in at_a_step:
            if written.entry not in facts.conversions:
                by_key[written.candidate.key].append(written)
        for files in by_key.values():
            for start in _later_starts(files, timeline, list_entries):
                facts.namesakes.update({written.entry: files[start].entry for written in files[start:]})
    if not facts.namesakes:
        return list(candidates)
    return [save for candidate in candidates for save in _split(candidate, facts, list_entries)]


def _later_starts(files: Sequence[Written], timeline: Timeline, list_entries: Lister) -> Iterator[int]:
    """Yield the index of each file, in the order of writing, with which another save begins."""
    ranks = sorted({rank for written in files for rank in ranks_in(written.entry)})
    # The ranks of one job may have been copied together later. Those of adapters have gaps.
    is_one_job = bool(ranks) and (ranks[0] == 0 or ranks[-1] - ranks[0] < len(ranks))
    seen: dict[str, int] = {}  # by track: the index of its file in the present save
    for at, written in enumerate(files):
        track, start = track_of(written.entry), None
        if track in seen and values_in(files[seen[track]].entry, False) != values_in(written.entry, False):
            start = max(range(seen[track] + 1, at + 1), key=lambda i: files[i].time - files[i - 1].time)
        elif at and not is_one_job and _begins_another_run(files[at - 1], written, timeline, list_entries):
            start = at
        if start is not None:
            yield start
            seen = {track_of(files[index].entry): index for index in range(start, at)}
        seen[track] = at


def _begins_another_run(before: Written, late: Written, timeline: Timeline, list_entries: Lister) -> bool:
    if not (timeline.has_pause(before, late) and timeline.has_other_step(before, late)):
        return False
    specimen = specimen_alone(late, list_entries)
    return specimen is not None and specimen.description.has_weights


def _split(candidate: Candidate, facts: NameFacts, list_entries: Lister) -> Iterator[Candidate]:
    keys = {stem_of(entry): facts.namesakes[entry] for entry in candidate.entries if entry in facts.namesakes}
    if not keys:
        yield candidate
        return
    by_key: dict[str, list[str]] = defaultdict(list)
    for entry in candidate.entries:
        key = facts.namesakes.get(entry) or (
            entry.endswith(".json") and keys.get(entry.removesuffix(".json"))
        )
        by_key[key or candidate.key].append(entry)
    for key, entries in by_key.items():
        names = filter(None, (parse_name(entry, False) for entry in entries))
        scores = tuple(score for parsed in names for score in parsed.name.metrics)
        yield list_entries(key, replace(candidate.name, metrics=scores), tuple(entries))
