"""Reads and writes what a run's state folder remembers of its mirror."""

import os
import time
from contextlib import suppress

from ckptd.model.mirror import MirrorLink, MirrorPlace
from ckptd.store import documents
from ckptd.store.state import StateFolder


def read_link(state: StateFolder, place: MirrorPlace, fallback: MirrorLink | None = None) -> MirrorLink:
    """Return the stored link to this place. Without one, the disk is a stranger to the mirror."""
    with suppress(OSError, ValueError, documents.NewerSchema):
        if (link := documents.read(state.mirror_link, MirrorLink)).url == str(place):
            return link
    return fallback or MirrorLink(str(place), os.urandom(8).hex(), time.time())


def write_link(state: StateFolder, link: MirrorLink) -> bool:
    """Store the link. Return False if it cannot be written, which must not stop an upload."""
    try:
        documents.replace_if_different(state.mirror_link, documents.encode(link))
    except OSError:
        return False
    return True
