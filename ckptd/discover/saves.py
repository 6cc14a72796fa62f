"""Takes a folder's entries through each step, from their names to its saves."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ckptd.discover.conversions import without_conversions
from ckptd.discover.doubtful_names import doubtful_word, unfinished
from ckptd.discover.entries import Entries, entries_taken_by
from ckptd.discover.families import Family, Piece, families_in, inferred_pieces
from ckptd.discover.folders import is_remnant, saves_among
from ckptd.discover.logged_values import with_logged_values
from ckptd.discover.members import joined
from ckptd.discover.overwritten import saves_with_any_name, with_shared_state
from ckptd.discover.parts import MOST_COMPARED, group_tracks
from ckptd.discover.series import saves_in, with_fixed_names_in_the_series
from ckptd.discover.tracks import Pauses, tracks_of
from ckptd.layouts.dating import is_long_after, written_ns
from ckptd.layouts.declared import parse_declared
from ckptd.model.files import Candidate, CheckpointName, DeclaredLayout, Naming
from ckptd.model.structs import replace
from ckptd.names.kinds import YAML_SUFFIXES, is_text_record
from ckptd.names.parser import RANK_OR_SHARD, parse


class Found(NamedTuple):
    """A folder's saves, and what else in it is named like one."""

    saves: list[Candidate]
    partners: list[tuple[str, str]]
    unfinished: dict[str, CheckpointName]  # by entry
    refused: list[Candidate]
    held_back: set[str]
    kept: dict[str, str]
    # What it was worked out from:
    inputs: object
    listed: list[Candidate]


def find_saves(
    entries: Entries, layouts: Sequence[DeclaredLayout], trusts_names: bool, before: object
) -> Found:
    """Return what was found `before`, if no name and no file has changed since.

    With `trusts_names`, the trainer keeps a list of its saves, so that any files make a folder one.
    """
    inputs = entries.fingerprint(), layouts, trusts_names, entries.facts
    if isinstance(before, Found) and before.inputs == inputs:
        if all(entries.candidate(save.name, save.entries) == save for save in before.listed):
            return before
        entries.listed.clear()
    found = _find_anew(entries, layouts, trusts_names)
    taken = entries_taken_by(found.saves)
    # What could not be opened just now may prove to be a save.
    is_certain = all(save.key in taken or not save.name.is_inferred for save in entries.listed)
    return found._replace(inputs=inputs if is_certain else None)


def _find_anew(entries: Entries, layouts: Sequence[DeclaredLayout], trusts_names: bool) -> Found:
    names = {*entries.files, *entries.folders, *entries.linked_files, *entries.linked_folders}
    declared = _declared(entries, names, layouts)
    names -= entries_taken_by(declared)
    families = families_in(entries, [*names, *entries.ignored_files, *entries.side_entries])
    named_families = [family for family in families if family.is_named]
    unknown = [family for family in families if not (family.is_named or entries.ignores(family.entries))]
    staging = _take_out_unfinished(named_families, entries)
    listed = [piece for family in named_families if family.by_spelling for piece in family.pieces()]
    named = _that_are_saves(listed, entries, trusts_names)
    pieces = [*named, *inferred_pieces(entries, unknown, [*(piece.candidate for piece in named), *declared])]

    tracks = tracks_of(with_logged_values(pieces, entries), declared)
    pauses = Pauses(tracks)
    tracks = [*without_conversions(tracks[:MOST_COMPARED], pauses, entries.facts), *tracks[MOST_COMPARED:]]
    groups, partners = group_tracks(tracks, pauses, entries.facts)
    saves = [save for save in saves_in(groups, entries) if not entries.ignores(save.entries)]
    saves = with_shared_state(saves, [*entries.files, *entries.side_entries], entries)
    taken = {
        *staging,
        *entries.held_back,
        *entries.facts.conversions,
        *entries_taken_by(saves),
    }
    saves += saves_with_any_name(entries, taken)
    saves = with_fixed_names_in_the_series(_with_notes(saves, entries))
    accepted = {piece.candidate.key for piece in named}
    refused = [piece.candidate for piece in listed if piece.candidate.key not in accepted]
    saves.sort(key=lambda save: save.key)
    return Found(saves, partners, staging, refused, entries.held_back, entries.kept, None, entries.listed)


def _declared(entries: Entries, names: Iterable[str], layouts: Sequence[DeclaredLayout]) -> list[Candidate]:
    """Return the saves that match a declared layout. A pattern for one rank's file covers all ranks."""
    matches: dict[tuple[DeclaredLayout, str], list[tuple[str, CheckpointName]]] = defaultdict(list)
    for name in sorted(names) if layouts else ():
        first_rank = name if entries.is_folder(name) else RANK_OR_SHARD.sub(_as_rank_0, name)
        if match := parse_declared(name, layouts) or parse_declared(first_rank, layouts):
            matches[match[1], first_rank].append((name, match[0]))
    saves = (
        replace(entries.candidate(ranks[0][1], [name for name, _ in ranks]), declared=layout)
        for (layout, _), ranks in matches.items()
    )
    return [save for save in saves if save.changed]


def _as_rank_0(rank: re.Match[str]) -> str:
    return re.sub(r"\d", "0", rank[0])


def _take_out_unfinished(families: Sequence[Family], entries: Entries) -> dict[str, CheckpointName]:
    """Remove the saves that are still being written under a temporary name, and return those by entry."""
    if not any(doubtful_word(name.series) for family in families for _, _, name in family.read(1).values()):
        return {}
    names = {
        entry: name
        for family in families
        for spelled, (_, _, name) in family.read().items()
        for entry in family.by_spelling[spelled]
    }
    staging = unfinished(names, entries.facts)
    for family in families:
        family.keep_only([spelled for spelled, own in family.by_spelling.items() if own[0] not in staging])
    return staging


def _that_are_saves(listed: Sequence[Piece], entries: Entries, trusts_names: bool) -> list[Piece]:
    """Return those of the pieces with a save's name that are there, and are no run or other thing."""
    # Without an ignored file, the rest of its save would look torn.
    in_use = {piece.candidate.name.series for piece in listed if not entries.ignores(piece.candidate.entries)}
    # A link like `best` or `latest` may lead to another run's checkpoint.
    pieces = [
        piece
        for piece in listed
        if (save := piece.candidate).changed
        and save.name.series in in_use
        and not (is_remnant(save) or (save.is_link and save.name.naming is Naming.FIXED))
    ]
    if trusts_names:
        return pieces
    folders = {save.key for save in saves_among([p.candidate for p in pieces if p.candidate.is_folder])}
    return [piece for piece in pieces if not piece.candidate.is_folder or piece.candidate.key in folders]


def _with_notes(saves: Sequence[Candidate], entries: Entries) -> list[Candidate]:
    """Add the JSON files that have the stem of a save's file, and such YAML files if they came with it."""
    free = {name for name in entries.files if is_text_record(name) and name not in entries.facts.conversions}
    if not free:
        return list(saves)
    free -= entries_taken_by(saves)
    found = []
    for save in saves:
        stems = [parse(entry).stem for entry in save.entries if entry in entries.files and not save.declared]
        parts = [save]
        for name in sorted(
            free.intersection(stem + end for stem in stems for end in (".json", *YAML_SUFFIXES))
        ):
            free.remove(name)
            note = entries.candidate(save.name, [name])
            if name.endswith(".json") or not any(
                is_long_after(file, written_ns(save)) for file in note.members
            ):
                parts.append(note)
            elif save.name.naming is not Naming.FIXED:
                entries.facts.conversions[name] = False
        found.append(
            replace(joined(parts, save.name.series, False), name=save.name) if len(parts) > 1 else save
        )
    return found
