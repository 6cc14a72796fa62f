"""Reads and writes what a run's state folder remembers of its mirror."""

import os
import time
from contextlib import suppress

from ckptd.model.mirror import MirrorLink, MirrorPlace
from ckptd.model.structs import replace
from ckptd.store import documents
from ckptd.store.state import StateFolder

_MOST_FORMER = 100


def read_link(state: StateFolder, place: MirrorPlace, fallback: MirrorLink | None = None) -> MirrorLink:
    """Return the stored link to this place. Without one, the disk is a stranger to the mirror."""
    link, run = stored_link(state), str(state.run)
    if link and link.url == str(place):
        return replace(link, run=run)
    former = (*link.former_writers, link.writer)[-_MOST_FORMER:] if link and link.run in ("", run) else ()
    return fallback or MirrorLink(str(place), new_writer(), time.time(), run=run, former_writers=former)


def stored_link(state: StateFolder) -> MirrorLink | None:
    with suppress(OSError, ValueError, documents.NewerSchema):
        return documents.read(state.mirror_link, MirrorLink)
    return None


def link_to_elsewhere(state: StateFolder, place: MirrorPlace) -> MirrorLink | None:
    """Return the stored link, if the run was last mirrored to another place."""
    link = stored_link(state)
    return link if link and link.url != str(place) else None


def new_writer() -> str:
    return os.urandom(8).hex()


def write_link(state: StateFolder, link: MirrorLink) -> bool:
    """Store the link. Return False if it cannot be written, which must not stop an upload."""
    try:
        documents.replace_if_different(state.mirror_link, documents.encode(link))
    except OSError:
        return False
    return True
