"""Tries each operation that a mirror needs, on one small object that it removes again."""

import os
from typing import NamedTuple

from ckptd.errors import MirrorUnreachable
from ckptd.mirror.remote.bucket_store import BucketStore
from ckptd.mirror.remote.connect import open_store
from ckptd.mirror.remote.parallel import with_timeout
from ckptd.model.mirror import MIRROR_FOLDER

_PATIENCE_S = 90.0


class Trial(NamedTuple):
    """What a store can do besides listing, writing and reading."""

    is_exclusive: bool  # it refuses to create an object twice
    why_no_deleting: str | None
    keeps_versions: bool  # so deleting frees no room


def try_store(url: str) -> Trial:
    """Raise MirrorUnreachable if the store cannot be listed, written or read."""
    return with_timeout(lambda: _try(url), _PATIENCE_S)


def _try(url: str) -> Trial:
    store, name, content = open_store(url), f"{MIRROR_FOLDER}-trial-{os.urandom(8).hex()}", os.urandom(32)
    store.create(name, content)
    try:
        is_exclusive = not store.create(name, content)
        is_sound = name in store.children("")[0] and b"".join(store.read_range(name, 8, 24)) == content[8:24]
    except FileNotFoundError:
        is_sound = False
    finally:
        try:
            store.delete(name)
            why_no_deleting = None
        except MirrorUnreachable as error:
            why_no_deleting = f"{error}; {name} stays there"
    if not is_sound:
        raise MirrorUnreachable(f"{url} does not list, or does not give back, what was just written to it")
    return Trial(is_exclusive, why_no_deleting, isinstance(store, BucketStore) and store.keeps_versions)
