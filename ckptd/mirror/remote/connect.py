"""Opens the store that a mirror's URL names."""

import functools

from ckptd.config.mirror_url import is_folder
from ckptd.mirror.remote.parallel import with_timeout
from ckptd.mirror.remote.stores import Store

_CONNECTING_S = 50.0


@functools.cache
def open_store(url: str) -> Store:
    if is_folder(url):
        from ckptd.mirror.remote.folder_store import FolderStore

        return FolderStore(url)
    from ckptd.mirror.remote.bucket_store import BucketStore

    # A profile may get its keys from a program, which may hang.
    return with_timeout(lambda: BucketStore(url), _CONNECTING_S)
