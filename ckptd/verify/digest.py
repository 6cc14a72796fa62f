"""A file's digest, which is the hash of its blocks' hashes. Blocks can therefore be hashed in any order."""

from collections.abc import Iterable

import xxhash

# Stored digests depend on this size.
BLOCK_BYTES = 16 << 20


def digest_of(block_hashes: Iterable[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(block_hashes))


def digest_of_bytes(content: bytes) -> str:
    blocks = (memoryview(content)[at : at + BLOCK_BYTES] for at in range(0, len(content), BLOCK_BYTES))
    return digest_of(map(xxhash.xxh3_128_digest, blocks))
