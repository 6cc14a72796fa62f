"""The tracks of a save: what its files are called, apart from the numbers that change from save to save."""

import functools
import math
import posixpath
from collections.abc import Sequence
from dataclasses import replace

from ckptd.history.changes import started_at
from ckptd.layouts.name_fields import RANK, track_of
from ckptd.layouts.names import (
    after_a_pause,
    dating_members,
    is_bookkeeping,
    is_shared_state,
    is_temporary,
    is_tensor_file,
)
from ckptd.layouts.part_names import is_note
from ckptd.layouts.unrecognised import is_harmless
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import Member


def entry_tracks(save: Checkpoint) -> dict[str, str]:
    """Return, by track, the save's files and folders in the run. Notes beside it are left out."""
    first, *others = save.names
    is_part, description = save.candidate.name.has_parts, save.description
    if description.named_by_trainer:
        return {"": first}
    parts = (name for name in others if (is_part or not is_harmless(name)) and not is_shared_state(name))
    # A declared pattern may have wildcards, so its names need not be alike.
    return {"" if description.is_declared else track_of(first): first} | {
        track_of(name): name for name in parts
    }


def inner_tracks(save: Checkpoint) -> dict[str, str]:
    """Return, by track, the files of tensors in the save's folders. Random state and results are left out."""
    files = (_inside(save, member) for member in dating_members(save.candidate.members))
    return {_inner_track(save, file): file for file in files if is_tensor_file(file) and _is_of_a_model(file)}


def added_files(save: Checkpoint) -> dict[Member, str]:
    """Return what was put into its folder after it was saved, such as a converted model, with its track."""
    if not save.candidate.is_folder:
        return {}
    members = [member for member in save.candidate.members if _is_of_a_model(_inside(save, member))]
    by_time = sorted(members, key=lambda member: member.mtime_ns)
    seen_to_come = [member for member in by_time if member.name in save.manifest.additions]
    added = after_a_pause(members) + seen_to_come
    return {member: _inner_track(save, _inside(save, member)) for member in added}


def with_conversions(oldest_first: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Note in each manifest which added files are not the trainer's, since a copy loses their times."""
    saves, next_began = list(oldest_first), math.inf
    for at, save in reversed(list(enumerate(saves))):
        if save.has_fixed_name or not save.candidate.is_folder or save.location is not Location.RUN:
            continue
        found, manifest = _conversions(save, next_began), save.manifest
        next_began = started_at(manifest) * 1e9
        if not found.issubset(manifest.conversions):
            additions, conversions = (
                sorted(found.union(manifest.additions)),
                sorted(found.union(manifest.conversions)),
            )
            manifest = replace(manifest, additions=tuple(additions), conversions=tuple(conversions))
            saves[at] = replace(save, manifest=manifest)
    return saves


def _conversions(save: Checkpoint, next_began: float) -> set[str]:
    """Return the added files that came after the next save began, or hold its weights in another format."""
    weights = () if save.description.is_declared else save.description.weight_files
    formats = {name: posixpath.splitext(name)[1] for name in weights}
    if len(set(formats.values())) < 2 and all(m.mtime_ns <= next_began for m in save.candidate.members):
        return set()
    added = {member.name: member for member in added_files(save)}
    own = {suffix for name, suffix in formats.items() if name not in added}
    in_another_format = {name for name in added.keys() & formats if own and formats[name] not in own}
    return in_another_format | {name for name, member in added.items() if member.mtime_ns > next_began}


def file_tracks(save: Checkpoint) -> set[str]:
    """Return the tracks of all the files in the save's folders."""
    return {_inner_track(save, _inside(save, member)) for member in save.candidate.members}


def _inside(save: Checkpoint, member: Member) -> str:
    """Return a member's name inside its entry, which is empty if it is an entry itself."""
    entry = next(entry for entry in save.candidate.entries if f"{member.name}/".startswith(f"{entry}/"))
    return member.name[len(entry) + 1 :]


def _inner_track(save: Checkpoint, file: str) -> str:
    # A layout that checks the ranks by itself allows their number to change.
    return track_of(RANK.sub("", file) if save.description.knows_its_files else file)


@functools.lru_cache(maxsize=4096)
def _is_of_a_model(file: str) -> bool:
    is_beside_the_point = is_harmless(file) or is_note(file) or is_bookkeeping(file) or is_temporary(file)
    return bool(file) and not is_beside_the_point
