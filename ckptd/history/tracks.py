"""The tracks of a save: what its files are called, apart from the numbers that change from save to save."""

import functools

from ckptd.layouts.dating import dating_members
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.files import Member
from ckptd.names.kinds import (
    is_bookkeeping,
    is_harmless,
    is_note,
    is_shared_state,
    is_temporary,
    is_tensor_file,
)
from ckptd.names.parser import RANK, track_of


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
    files = (name_inside(save, member) for member in dating_members(save.candidate.members))
    return {inner_track(save, file): file for file in files if is_tensor_file(file) and is_of_a_model(file)}


def file_tracks(save: Checkpoint) -> set[str]:
    """Return the tracks of all the files in the save's folders."""
    return {inner_track(save, name_inside(save, member)) for member in save.candidate.members}


def name_inside(save: Checkpoint, member: Member) -> str:
    """Return a member's name inside its entry, which is empty if it is an entry itself."""
    entry = next(entry for entry in save.candidate.entries if f"{member.name}/".startswith(f"{entry}/"))
    return member.name[len(entry) + 1 :]


def inner_track(save: Checkpoint, file: str) -> str:
    # A layout that checks the ranks by itself allows their number to change.
    return track_of(RANK.sub("", file) if save.description.knows_its_files else file)


@functools.lru_cache(maxsize=4096)
def is_of_a_model(file: str) -> bool:
    is_beside_the_point = is_harmless(file) or is_note(file) or is_bookkeeping(file) or is_temporary(file)
    return bool(file) and not is_beside_the_point
