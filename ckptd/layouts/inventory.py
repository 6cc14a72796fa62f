"""Lists every file, folder and symlink of a save, so that each kind of copy accounts for the same things."""

import os
from collections.abc import Mapping
from pathlib import Path

from ckptd.layouts.access import access_of, access_through_folders, set_access
from ckptd.layouts.names import is_temporary
from ckptd.layouts.sidecars import names_in
from ckptd.model.access import Attributes
from ckptd.model.files import Candidate, path_in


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


def strays_in(final_model: Candidate) -> list[str]:
    """Return what lies in a final model's folders and is no part of it. Raises OSError."""
    folders = (name for name, attributes in inventory_of(final_model).items() if attributes.is_folder)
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
