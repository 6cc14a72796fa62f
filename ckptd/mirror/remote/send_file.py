"""Writes one file of a run to a mirror."""

from collections.abc import Callable, Iterator

from ckptd.mirror.remote.records import RunMirror
from ckptd.mirror.remote.stores import SendAgain
from ckptd.model.access import Access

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
