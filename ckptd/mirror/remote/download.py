"""Fetches files from the mirror, many blocks at once, and checks them against their digests."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import xxhash

from ckptd.mirror.remote.parallel import Progress, in_parallel
from ckptd.mirror.remote.records import RunMirror
from ckptd.model.mirror import StoredFile
from ckptd.verify.digest import BLOCK_BYTES, digest_of

_THREADS = 6


def download(
    mirror: RunMirror, identifier: str, targets: Mapping[StoredFile, Path], progress: Progress
) -> dict[StoredFile, str]:
    """Write each file, and return what is wrong with those that are damaged in the mirror.

    Raises MirrorUnreachable, or OSError if a target cannot be written.
    """
    damage = mirror.wrong_sizes(identifier, targets)
    wrong = [file for file in targets if file not in damage]
    for _ in range(2):  # bytes that were wrong once may have been damaged on their way
        wrong = _fetch(mirror, identifier, {file: targets[file] for file in wrong}, progress)
    return damage | dict.fromkeys(wrong, "has other bytes than were uploaded")


def _fetch(
    mirror: RunMirror, identifier: str, targets: Mapping[StoredFile, Path], progress: Progress
) -> list[StoredFile]:
    """Return the files whose digests are wrong."""
    for path in targets.values():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")

    def fetch_block(block: tuple[StoredFile, int], advance: Progress) -> bytes:
        file, start = block
        key, hasher = mirror.key_of(identifier, file.name), xxhash.xxh3_128()
        with targets[file].open("r+b") as target:
            target.seek(start)
            try:
                for piece in mirror.store.read_range(key, start, min(start + BLOCK_BYTES, file.size)):
                    hasher.update(piece)
                    advance(target.write(piece))
            except FileNotFoundError:
                return b""
        return hasher.digest()

    blocks = [(file, start) for file in targets for start in range(0, file.size, BLOCK_BYTES)]
    hashes: dict[StoredFile, list[bytes]] = defaultdict(list)
    for (file, _), block_hash in zip(
        blocks, in_parallel(fetch_block, blocks, _THREADS, progress), strict=True
    ):
        hashes[file].append(block_hash)
    for file, path in targets.items():
        os.utime(path, ns=(file.mtime_ns, file.mtime_ns))
    return [file for file in targets if digest_of(hashes[file]) != file.digest]
