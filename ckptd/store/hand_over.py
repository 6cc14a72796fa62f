"""Gives a run's owner the files that root has left in the run's state folder.

Root changes owners here in a place that the user controls. So no symlink is followed, and nothing is
given away that the user could have put there.
"""

import os
import stat
from contextlib import nullcontext, suppress
from pathlib import Path

from ckptd.rights import current_ids, is_acting_for_a_user, is_at, own_rights

_NO_LINK = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
# Saves were moved into the folders below these, so they have the owner that they always had.
_WITH_MOVED_SAVES = ("quarantine", "trash")
_DEEPEST = 24


def hand_over(state_folder: Path) -> None:
    """Give what is root's to the user whose rights this thread has, if there is one."""
    if not is_acting_for_a_user():
        return
    ids = current_ids()
    with suppress(OSError):
        # Opened as the user, who therefore cannot lead the way to a folder that is out of reach.
        parent = os.open(state_folder.parent, os.O_PATH | os.O_DIRECTORY)
        try:
            with own_rights():
                if _is_a_state_folder(parent, state_folder):
                    _hand_over(parent, (state_folder.name,), ids, is_out_of_reach=False)
        finally:
            os.close(parent)


def make_as_root(folder: Path) -> None:
    """Make a folder for the user whose rights this thread has, in a folder of root's. Raises OSError."""
    ids = current_ids()
    parent = os.open(folder.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        with own_rights() if _is_roots_own(parent, folder.parent) else nullcontext():
            os.mkdir(folder.name, dir_fd=parent)
            os.chown(folder.name, *ids, dir_fd=parent, follow_symlinks=False)
    finally:
        os.close(parent)


def _is_roots_own(fd: int, path: Path) -> bool:
    return os.fstat(fd).st_uid == 0 and is_at(fd, str(path))


def _is_a_state_folder(parent: int, path: Path) -> bool:
    """Whether it is one, and not some other folder of root's that was given that name."""
    saves = os.lstat(f"{path.name}/saves", dir_fd=parent)
    return is_at(parent, str(path.parent)) and stat.S_ISDIR(saves.st_mode)


def _hand_over(parent: int, names: tuple[str, ...], ids: tuple[int, int], is_out_of_reach: bool) -> None:
    """Hand over an entry, after all that is in it. `is_out_of_reach` says that only root writes `parent`."""
    listed = os.lstat(names[-1], dir_fd=parent)
    if not (stat.S_ISDIR(listed.st_mode) or (stat.S_ISREG(listed.st_mode) and listed.st_uid == 0)):
        return
    fd = os.open(names[-1], _NO_LINK, dir_fd=parent)
    try:
        info = os.fstat(fd)
        if stat.S_ISDIR(info.st_mode):
            is_closed = info.st_uid == 0 and not info.st_mode & 0o022
            for name in os.listdir(fd) if len(names) < _DEEPEST else ():
                if not (len(names) == 3 and names[1] in _WITH_MOVED_SAVES and not name.endswith(".json")):
                    with suppress(OSError):
                        _hand_over(fd, (*names, name), ids, is_closed)
        elif info.st_nlink > 1 or not (is_out_of_reach or info.st_mode & stat.S_IROTH):
            return
        if info.st_uid == 0:
            # The user's group must not gain what only root's had.
            os.fchmod(fd, stat.S_IMODE(info.st_mode) & (0o707 | (info.st_mode & 0o007) << 3))
            os.fchown(fd, *ids)
    finally:
        os.close(fd)
