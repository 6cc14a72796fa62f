"""Writes one file of a run to a mirror."""

from collections.abc import Callable, Iterator
from pathlib import Path

from ckptd.config.mirror_url import is_folder
from ckptd.layouts.access import access_for_copy
from ckptd.mirror.remote.records import RunMirror
from ckptd.mirror.remote.stores import SendAgain
from ckptd.model.access import PRIVATE, Access
from ckptd.model.mirror import MIRROR_FOLDER, MirrorPlace

MEMORY_BYTES = 96 << 20


def send_file(
    mirror: RunMirror,
    key: str,
    pieces: Callable[[], Iterator[bytes]],
    size: int,
    access: Access,
    memory: int = MEMORY_BYTES,
) -> None:
    try:
        mirror.store.write_stream(key, pieces(), size, memory, access)
    except SendAgain:
        mirror.store.write_stream(key, pieces(), size, memory, access)


def access_in(place: MirrorPlace, source: Path) -> Access:
    """Return who may read a file's copy in a mirror that is a folder."""
    try:
        return access_for_copy([source], Path(place.root, MIRROR_FOLDER) if is_folder(place.root) else None)
    except FileNotFoundError:  # it is open, so its upload can go on
        return PRIVATE
