"""Turns the entries of a folder into candidates, where that takes more than each entry's own name."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckptd.layouts.conversions import without_conversions
from ckptd.layouts.entries import Entries, kinds_in
from ckptd.layouts.inferred import infer_candidates
from ckptd.layouts.inferred_names import number_of
from ckptd.layouts.joining import join_parts, joined_candidate
from ckptd.layouts.logged_values import merge_series
from ckptd.layouts.lone_states import lone_states
from ckptd.layouts.members import list_candidate
from ckptd.layouts.name_fields import template_of, track_of
from ckptd.layouts.names import DEFAULT_SERIES, FIXED_WORDS, STATE_FOLDER
from ckptd.layouts.namesakes import split_namesakes
from ckptd.layouts.part_names import is_named_state, words_in
from ckptd.layouts.shared_state import attach_shared_state
from ckptd.layouts.sweeps import kept_as_a_sweep
from ckptd.layouts.timeline import Timeline
from ckptd.model.files import Candidate, CheckpointName, NameFacts, Naming


@dataclass(frozen=True)
class Grouped:
    """A folder's candidates, with what follows from their names. `Listing` describes the fields."""

    candidates: list[Candidate]
    facts: NameFacts
    kept: dict[str, str]
    partners: list[tuple[str, str]]


def group_entries(
    entries: Entries,
    known: Sequence[Candidate],
    side_folders: Sequence[str],
    facts: NameFacts,
    links: list[str],
) -> Grouped:
    """Add to the `known` candidates those that their siblings reveal, and join the parts of each save.

    The symlinks in new candidates are added to `links`.
    """
    run, facts, kept = entries.folder, facts | NameFacts(), dict[str, str]()

    def list_entries(key: str, name: CheckpointName, names: tuple[str, ...]) -> Candidate:
        return list_candidate(run, key, name, names, links, not entries.linked_files.isdisjoint(names))

    doubtful = [candidate for candidate in known if _may_be_numbered(candidate)]
    taken = {entry for candidate in known if candidate not in doubtful for entry in candidate.entries}
    side_files, side_subfolders = _side_entries(entries, side_folders)
    files = [*(entries.files - taken), *side_files]
    linked = [name for name in entries.linked_files - taken if template_of(name, False).fields]
    inferred = infer_candidates(
        run, [*files, *linked], [*(entries.folders - taken), *side_subfolders], known, list_entries
    )
    found = [*(candidate for candidate in known if candidate not in doubtful), *inferred]
    if facts.conversions or facts.namesakes or _has_several_kinds(found):
        timeline = Timeline(found)
        found = without_conversions(found, timeline, facts, list_entries)
        found = split_namesakes(found, timeline, facts, list_entries)
    has_latest = any(words_in(os.path.basename(link)) & {"last", "latest"} for link in links)
    joined = join_parts(merge_series(found, facts, kept), facts, has_latest)
    placed = {entry for candidate in joined.candidates for entry in candidate.entries} if doubtful else set()
    candidates = [
        *joined.candidates,
        *(candidate for candidate in doubtful if candidate.entries[0] not in placed),
    ]
    candidates = attach_shared_state(candidates, [*entries.files, *side_files], list_entries, kept)
    candidates += lone_states(
        entries, {e for candidate in candidates for e in candidate.entries}, facts, list_entries
    )
    if entries.ignored_files:
        candidates = [_with_ignored_parts(candidate, candidates, entries) for candidate in candidates]
    return Grouped(_join_fixed_names(candidates), facts, kept | kept_as_a_sweep(candidates), joined.partners)


def _has_several_kinds(candidates: Sequence[Candidate]) -> bool:
    """Whether the numbered entries are more than one series of single files or folders, all named alike."""
    numbered = [candidate for candidate in candidates if candidate.name.naming is not Naming.FIXED]
    has_siblings = any(len(candidate.entries) > 1 for candidate in numbered)
    return has_siblings or len({track_of(candidate.entries[0]) for candidate in numbered}) > 1


def _may_be_numbered(candidate: Candidate) -> bool:
    """Whether it counts as a fixed name only for its suffix, as `vae-1000.ckpt` does."""
    if candidate.name.naming is not Naming.FIXED or candidate.declared or len(candidate.entries) > 1:
        return False
    entry = candidate.entries[0]
    return (
        entry.lower().endswith(".ckpt")
        and not words_in(entry) & FIXED_WORDS
        and entry != template_of(entry, False).text
    )


def _side_entries(entries: Entries, side_folders: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the files and the folders in the side folders, as paths from the run."""
    files: list[str] = []
    folders: list[str] = []
    for side in side_folders:
        path = entries.folder / side
        try:
            kinds = kinds_in(path)
        except OSError:
            continue
        # One with pins and an order of its own stays a run of its own, if it can be resumed from alone.
        if (
            STATE_FOLDER in kinds
            and os.path.lexists(path / STATE_FOLDER / "index.json")
            and not is_named_state(side)
        ):
            continue
        plain = {name: kind for name, kind in kinds.items() if kind != "link"}
        inside = Entries.of(type(path)(os.path.normpath(path)), plain, {}, entries.ignore)
        files += [f"{side}/{name}" for name in inside.files]
        folders += [f"{side}/{name}" for name in inside.folders]
    return files, folders


def _with_ignored_parts(save: Candidate, every: Sequence[Candidate], entries: Entries) -> Candidate:
    """Add the ignored files that would be parts of it, since without them it would look torn."""
    if not save.name.has_parts:
        return save
    siblings = (candidate for candidate in every if candidate.name.series == save.name.series)
    templates = {template_of(entry, False).text for candidate in siblings for entry in candidate.entries}
    names = tuple(
        name
        for name in sorted(entries.ignored_files.difference(save.entries))
        if template_of(name, False).text in templates
        and number_of(save.name) in [field.integer for field in template_of(name, False).fields]
    )
    if not names:
        return save
    return joined_candidate([save, list_candidate(save.run, save.key, save.name, names)], save.name.series)


def _join_fixed_names(candidates: list[Candidate]) -> list[Candidate]:
    """Put names like `last.ckpt`, which name no series, into the run's series if it has only one."""
    series = {c.name.series for c in candidates if c.name.naming is not Naming.FIXED}
    if len(series) != 1:
        return candidates
    (only,) = series

    def joined(name: CheckpointName) -> CheckpointName:
        return (
            replace(name, series=only)
            if name.naming is Naming.FIXED and name.series == DEFAULT_SERIES
            else name
        )

    return [c if c.name.naming is not Naming.FIXED else replace(c, name=joined(c.name)) for c in candidates]
