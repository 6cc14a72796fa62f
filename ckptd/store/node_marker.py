"""The file that tells every ckptd on a node that new saves in a folder are that node's shares.

It is written before the trainer starts, and so before there is a state folder. It lies beside the folder
where it can, since some trainers refuse a folder that exists or is not empty.
"""

import os
from contextlib import suppress
from pathlib import Path

from ckptd.model.nodes import NodeMarker
from ckptd.store import documents

_NAME = ".ckptd-node"
# `exec` renews it while it lives. This is longer than a trainer can outlive an `exec` that was killed.
LASTS_S = 300.0


def write_marker(path: Path, marker: NodeMarker) -> None:
    """Write or renew it. Raises OSError."""
    beside, inside = _places(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The folder may be the mount point of a volume that outlasts the folder above it.
    is_inside = os.path.ismount(path) or not os.access(path.parent, os.W_OK)
    documents.replace_file(inside if is_inside else beside, documents.encode(marker))


def remove_marker(path: Path) -> None:
    for place in _places(path):
        with suppress(OSError):
            place.unlink()


def has_marker(path: Path) -> bool:
    return any(map(os.path.lexists, _places(path)))


def marker_at(run: Path, when: float) -> NodeMarker | None:
    """Return the marker of the run or of a folder above it, if that was still in force at this time."""
    for place in (place for folder in (run, *run.parents[:-1]) for place in _places(folder)):
        with suppress(OSError, ValueError, documents.NewerSchema):
            info = os.lstat(place)
            # Others may write to a folder above, as they can to /tmp.
            if when < info.st_mtime + LASTS_S and info.st_uid in (0, os.stat(run).st_uid):
                return documents.read(place, NodeMarker)
    return None


def _places(path: Path) -> tuple[Path, Path]:
    return path.parent / f"{_NAME}.{path.name}", path / _NAME
