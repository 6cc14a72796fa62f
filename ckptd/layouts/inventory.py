"""Lists every file, folder and symlink of a save, so that each kind of copy accounts for the same things."""

import os
from collections.abc import Mapping
from pathlib import Path

from ckptd.layouts.access import access_of, access_through_folders, set_access
from ckptd.layouts.model_files import belonging_to_the_model, is_loader_config, is_named_as_a_model_file
from ckptd.layouts.sidecars import names_in
from ckptd.model.access import Attributes
from ckptd.model.files import Candidate, Naming, path_in
from ckptd.model.structs import replace
from ckptd.names.kinds import is_temporary, is_training_state
from ckptd.names.parser import words_in


def inventory_of(save: Candidate) -> dict[str, Attributes]:
    """Return them by their paths from the run, each folder before what is in it. Raises OSError.

    A symlink to a file counts as that file, since that is what was verified.
    """
    found, waiting = {}, sorted(save.entries, reverse=True)
    files = {member.name for member in save.members}
    while waiting:
        name = waiting.pop()
        if save.name.is_final and not _is_needed(name, save):
            continue
        path = path_in(save.run, name)
        if is_temporary(name) and not path.is_dir():
            continue
        if name in files:
            found[name] = attributes_of_file(path, path.parent)
        elif path.is_symlink() and not (save.is_link and name in save.entries):
            found[name] = Attributes(0o777, -1, link=os.readlink(path))
        elif path.is_dir():
            found[name] = Attributes(*access_of(path)[:2], is_folder=True)
            waiting += [f"{name}/{child}" for child in sorted(names_in(path), reverse=True)]
    return found


def as_mirrored(save: Candidate) -> Candidate:
    """Return the save itself, or only the model in it if it is a folder such as `final_model/`.

    Such a folder is listed as a save. With a loader's config and no trainer's state, it is a final model.
    """
    is_called_final = save.name.naming is Naming.FIXED and "final" in words_in(save.names[0])
    if save.name.is_final or not is_called_final or len(save.entries) > 1:
        return save
    folder = path_in(save.run, save.entries[0])
    inside = {member.name.removeprefix(f"{save.entries[0]}/"): member for member in save.members}
    if any(map(_is_trainer_state, inside)) or not any(map(is_loader_config, inside)):
        return save
    wanted = belonging_to_the_model(folder.parent, (f"{folder.name}/{name}" for name in inside))
    members = tuple(member for name, member in inside.items() if f"{folder.name}/{name}" in wanted)
    return replace(save, name=replace(save.name, is_final=True), members=members)


def _is_trainer_state(path: str) -> bool:
    if is_named_as_a_model_file(os.path.basename(path)):  # such as a pipeline's scheduler_config.json
        return False
    return any(is_training_state(part) or "state" in words_in(part) for part in path.split("/"))


def strays_in(final_model: Candidate, inventory: Mapping[str, Attributes]) -> list[str]:
    """Return what lies in a final model's folders and is no part of it. Raises OSError."""
    folders = (name for name, attributes in inventory.items() if attributes.is_folder)
    children = (f"{name}/{child}" for name in folders for child in names_in(f"{final_model.run}/{name}"))
    return sorted(name for name in children if not _is_needed(name, final_model))


def _is_needed(name: str, final_model: Candidate) -> bool:
    """Whether it is one of the model's files, or a folder on the way to one."""
    is_a_component = name in final_model.entries  # such as the empty folder of a normalising module
    return is_a_component or any(f"{member.name}/".startswith(f"{name}/") for member in final_model.members)


def attributes_of_file(path: Path, home: Path) -> Attributes:
    """Return those for a copy that lies in `home`, with no link or private folder between the two."""
    return Attributes(*access_of(path).limited_to(access_through_folders([path], home / "file"))[:2])


def links_in(inventory: Mapping[str, Attributes]) -> list[str]:
    return [name for name, attributes in inventory.items() if attributes.link]


def make_folders_and_links(places: Mapping[Path, Attributes]) -> None:
    """Make all of an inventory but its files. Each folder stays open to its owner, who is to fill it."""
    for path, attributes in places.items():
        if attributes.is_folder:
            path.mkdir(0o700, exist_ok=True)
            set_access(path, attributes.access._replace(mode=attributes.mode | 0o700))
        elif attributes.link and not os.path.lexists(path):
            os.symlink(attributes.link, path)
