"""Gives what is restored the modes that it had, unless that would let more people read it than could."""

import os
from pathlib import Path

from ckptd.layouts.access import access_of, access_through_folders, set_access
from ckptd.layouts.model_files import is_named_as_a_model_file
from ckptd.model.access import PRIVATE, Access
from ckptd.model.mirror import RUN_FOLDER, Commit
from ckptd.store.state import StateFolder


def close_new_run(state: StateFolder, commit: Commit) -> None:
    """Make a run's folder as private as it was, if nothing else lies in it yet."""
    recorded, now = commit.attributes.get(RUN_FOLDER), access_of(state.run)
    if recorded and not recorded.access.is_public and set(os.listdir(state.run)) <= {state.path.name}:
        set_access(state.run, now.limited_to(recorded.access).for_a_folder())


def restored_access(run: Path, commit: Commit, name: str) -> Access | None:
    """Return the access for a file or folder. None stands for the usual one."""
    if not (recorded := commit.attributes.get(name)):
        # The first mirrors recorded no modes, and took along files that may be private.
        is_asset = any(asset.name == name for asset in commit.assets)
        return PRIVATE if is_asset and not is_named_as_a_model_file(os.path.basename(name)) else None
    access = Access(recorded.mode & (0o2777 if recorded.is_folder else 0o777), recorded.group)
    home = run.parent if name.startswith("../") else run
    can_enter = access_through_folders([home / "file"])
    is_as_closed = can_enter.limited_to(commit.enclosure) == can_enter
    return access if is_as_closed else access.limited_to(commit.enclosure)
