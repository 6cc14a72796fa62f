"""Finds the files that were put into a save's folder after it was saved."""

import math
import posixpath
from collections.abc import Sequence

from ckptd.history.changes import started_at
from ckptd.history.tracks import inner_track, is_of_a_model, name_inside
from ckptd.layouts.dating import after_a_pause
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import Member
from ckptd.model.structs import replace


def added_files(save: Checkpoint) -> dict[Member, str]:
    """Return what was put into its folder after it was saved, such as a converted model, with its track."""
    if not save.candidate.is_folder:
        return {}
    members = [member for member in save.candidate.members if is_of_a_model(name_inside(save, member))]
    by_time = sorted(members, key=lambda member: member.mtime_ns)
    seen_to_come = [member for member in by_time if member.name in save.manifest.additions]
    added = after_a_pause(members) + seen_to_come
    return {member: inner_track(save, name_inside(save, member)) for member in added}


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
