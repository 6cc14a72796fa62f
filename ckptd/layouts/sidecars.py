"""Tells the files that syncing tools and file managers scatter among a run's files, and inside its saves.

They come and go at any time, so they are no part of a save and no scan sees them.
"""

import os
import re
from collections.abc import Container
from pathlib import Path

_NOTES = (
    r"\._.+|\.DS_Store|Thumbs\.db|desktop\.ini|.+:Zone\.Identifier"  # macOS and Windows
    r"|\..+\.crc|.+_\$folder\$"  # Hadoop's filesystems
    r"|\.st(folder|ignore)|\.dropbox(\.attr)?"
)
_MARKER = r".*\.(\w+[-_])?(upload(ed|ing)|sync(h?ed|h?ing)|copied|transferred)"
_SIDECAR = re.compile(rf"{_NOTES}|(?P<marker>{_MARKER})", re.IGNORECASE)
# A script may also rename the save itself to `NAME.uploaded`.
_LARGEST_MARKER = 512


def is_named_as_a_sidecar(name: str) -> bool:
    return _SIDECAR.fullmatch(name.rpartition("/")[2]) is not None


def is_sidecar(folder: Path | str, name: str) -> bool:
    if not (match := _SIDECAR.fullmatch(name)):
        return False
    try:
        path = os.path.join(folder, name)
        return not (match["marker"] and (os.path.isdir(path) or os.path.getsize(path) > _LARGEST_MARKER))
    except OSError:
        return True


def names_in(folder: Path | str, without: Container[str] = ()) -> list[str]:
    """Like `os.listdir`, but without sidecars."""
    return [name for name in os.listdir(folder) if name not in without and not is_sidecar(folder, name)]


def readable_names_in(folder: Path, without: Container[str] = ()) -> list[str]:
    """Return the names in order, or none if the folder cannot be listed."""
    try:
        return sorted(names_in(folder, without))
    except OSError:
        return []
