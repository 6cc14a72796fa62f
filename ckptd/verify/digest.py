"""A file's digest, which is the hash of its blocks' hashes. Blocks can therefore be hashed in any order."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

import xxhash

# Stored digests depend on this size.
BLOCK_BYTES = 16 << 20


def digest_of(block_hashes: Iterable[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(block_hashes))


def digest_of_bytes(content: bytes) -> str:
    blocks = (memoryview(content)[at : at + BLOCK_BYTES] for at in range(0, len(content), BLOCK_BYTES))
    return digest_of(map(xxhash.xxh3_128_digest, blocks))


def digest_of_file(path: Path, progress: Callable[[int], None]) -> str:
    """Return the digest of what is on the disk, and not in the page cache. The file has been synced."""
    hashes = []
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        while block := file.read(BLOCK_BYTES):
            hashes.append(xxhash.xxh3_128_digest(block))
            progress(len(block))
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return digest_of(hashes)
