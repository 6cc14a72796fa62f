"""File operations that deleting, guarding, quarantining and restoring share."""

import codecs
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from ckptd.model.files import Candidate
from ckptd.store import documents

# No entry of a run starts like this.
IN_A_FOLDER = ".-"
LONGEST_NAME = 255


def encode_name(name: str) -> str:
    """Scramble a name so that it matches no trainer's pattern. Calling this again undoes it."""
    return codecs.encode(name, "rot13")


def flat_name(entry: str) -> str:
    """Return an entry as one scrambled file name, though it may lie in a side folder."""
    return encode_name(IN_A_FOLDER + quote(os.fsencode(entry), safe="") if "/" in entry else entry)


def entry_from(flat: str) -> str:
    """Undo `flat_name`."""
    name = encode_name(flat)
    return os.fsdecode(unquote_to_bytes(name[2:])) if name.startswith(IN_A_FOLDER) else name


def move_back(path: Path, home: Path | None, run: Path) -> None:
    """Undo a move. If the trainer has saved under that name since, neither save may be lost."""
    if home is None or os.path.lexists(home):
        displace(path, home.name if home else "", run)
    else:
        os.rename(path, home)


def displace(path: Path, name: str, run: Path) -> Path:
    """Move a file or folder to a hidden name in the run that ends in `name`. Return where it went."""
    hidden = f".ckptd-displaced-{os.lstat(path).st_ino}-{flat_name(name)}"
    target = run / os.fsdecode(os.fsencode(hidden)[:LONGEST_NAME])
    os.rename(path, target)
    return target


def sync_checkpoint(candidate: Candidate) -> None:
    """Force a checkpoint to disk. Trainers do not sync, so it may exist only in the page cache."""
    files = [candidate.run / member.name for member in candidate.members]
    for path in (*files, *{file.parent for file in files}, candidate.run):
        documents.sync_path(path)


@contextmanager
def folder_fd(path: Path) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield fd
    finally:
        os.close(fd)


def remove_tree(path: Path) -> None:
    """Remove a file or a folder, if it is there. This follows no symlink."""
    with suppress(FileNotFoundError), folder_fd(path.parent) as parent:
        if stat.S_ISDIR(os.lstat(path.name, dir_fd=parent).st_mode):
            shutil.rmtree(path.name, dir_fd=parent)
        else:
            os.unlink(path.name, dir_fd=parent)
