"""Sends the files that lie beside a save, with it or once they have appeared."""

import os
from collections.abc import Iterable
from contextlib import suppress

from ckptd.formats.window import open_to_read
from ckptd.layouts.inventory import attributes_of_file
from ckptd.mirror.remote.assets import LARGEST_BYTES, list_assets
from ckptd.mirror.remote.parallel import Progress, in_parallel
from ckptd.mirror.remote.records import RunMirror, access_in
from ckptd.mirror.remote.send_file import send_file
from ckptd.model.access import Attributes
from ckptd.model.files import path_in
from ckptd.model.mirror import Commit, MirrorListing, StoredFile
from ckptd.model.structs import replace
from ckptd.model.tasks import AssetSearch, Sync
from ckptd.verify.digest import digest_of_bytes

_FILES_AT_ONCE = 8
_UNREADABLE = "these cannot be read, and are not mirrored"


def with_assets(
    mirror: RunMirror, commit: Commit, search: AssetSearch, progress: Progress
) -> tuple[Commit, dict[str, str]]:
    """Send a new commit's assets. Return it with them, and by path why any other file is left out."""
    assets = list_assets(search, commit)
    commit = _send(mirror, commit, search, assets.wanted, progress)
    unread = set(assets.wanted) - {file.name for file in commit.assets}
    return commit, assets.left_out | dict.fromkeys(sorted(unread), _UNREADABLE)


def catch_up(
    mirror: RunMirror, task: Sync, listing: MirrorListing, progress: Progress
) -> tuple[bool, dict[str, str]]:
    """Add to this writer's latest commits what has appeared beside them since, such as a tokenizer.

    Return whether any commit has changed, and by path why any file is left out.
    """
    assert task.assets
    own = (commit for commit in listing.commits.values() if commit.writer == task.writer)
    latest = {commit.name.series: commit for commit in sorted(own, key=lambda commit: commit.written)}
    has_changed, left_out = False, dict[str, str]()
    for commit in latest.values():
        assets = list_assets(task.assets, commit)
        left_out |= assets.left_out
        lost = mirror.wrong_sizes(commit.identifier, commit.assets) if task.checks and commit.assets else {}
        kept = {
            file.name for file in commit.assets if file not in lost and not _is_outdated(file, commit, task)
        }
        newer = _send(mirror, commit, task.assets, [n for n in assets.wanted if n not in kept], progress)
        if newer != commit and mirror.has_commit(commit.identifier):
            mirror.write_commit(newer, task.run)
            has_changed = True
    return has_changed, left_out


def _is_outdated(asset: StoredFile, commit: Commit, task: Sync) -> bool:
    """A save keeps the config that it was written with, even if that is edited for the next launch."""
    with suppress(OSError):
        is_replaceable = commit.name.is_final or asset.mtime_ns > commit.committed * 1e9
        info = os.stat(path_in(task.run, asset.name))
        return is_replaceable and (info.st_mtime_ns, info.st_size) != (asset.mtime_ns, asset.size)
    return False


def _send(
    mirror: RunMirror, commit: Commit, search: AssetSearch, names: Iterable[str], progress: Progress
) -> Commit:
    """Send them as they are now. One that cannot be read does not hold up the save."""

    def send(name: str, advance: Progress) -> tuple[StoredFile, Attributes] | None:
        with suppress(OSError), open(path := path_in(search.run, name), "rb", opener=open_to_read) as file:
            info, attributes = os.fstat(file.fileno()), attributes_of_file(path, search.run)
            content = file.read(min(info.st_size, LARGEST_BYTES))
            advance(len(content))
            key, access = mirror.key_of(commit.identifier, name), access_in(mirror.place, path)
            send_file(mirror, key, lambda: iter([content]), len(content), access)
            return StoredFile(name, len(content), info.st_mtime_ns, digest_of_bytes(content)), attributes
        return None

    sent = dict(filter(None, in_parallel(send, list(names), _FILES_AT_ONCE, progress)))
    assets = {file.name: file for file in (*commit.assets, *sent)}
    attributes = commit.attributes | {file.name: attributes for file, attributes in sent.items()}
    return replace(commit, assets=tuple(assets.values()), attributes=attributes)
