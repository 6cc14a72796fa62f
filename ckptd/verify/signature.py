"""Computes a checkpoint's signature: a hash of a few small samples, which costs the same at any size."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import xxhash

from ckptd.formats.window import opened
from ckptd.layouts.dating import dating_members
from ckptd.model.files import Candidate, Member

_EDGE_BYTES = 8 << 10
_SAMPLE_BYTES = 512
_SAMPLES = 16


def signature_of(candidate: Candidate) -> str:
    """Return the candidate's signature. Raises OSError.

    Equal signatures make equal bytes likely, but only digests prove it.
    """
    return _combined(candidate, lambda file, count: _hash_of(candidate.run / file.name, file.size, count))


def sample_hashes(path: Path, size: int) -> dict[int, bytes]:
    """Return what a file adds to a signature, for each number of samples that its save may call for."""
    return {count: _hash_of(path, size, count) for count in set(map(_samples_of_each, range(_SAMPLES + 1)))}


def signature_from(candidate: Candidate, hashes: Mapping[str, Mapping[int, bytes]]) -> str:
    """Return the signature of a save whose files are elsewhere, from the `sample_hashes` of each."""
    return _combined(candidate, lambda file, count: hashes[file.name][count])


def _samples_of_each(files: int) -> int:
    return max(1, _SAMPLES // max(1, files))


def _combined(candidate: Candidate, hash_of: Callable[[Member, int], bytes]) -> str:
    members = dating_members(candidate.members)
    hashes = sorted(hash_of(member, _samples_of_each(len(members))) for member in members)
    return xxhash.xxh3_64_hexdigest(b"".join(hashes))


def _hash_of(path: Path, size: int, samples: int) -> bytes:
    """Hash both ends, where a zip file has its pickle and its CRCs, and evenly spaced samples between."""
    hasher = xxhash.xxh3_64(seed=size)
    ranges = [(0, _EDGE_BYTES)]
    if size > _EDGE_BYTES:
        ranges += [(size * (2 * n + 1) // (2 * samples), _SAMPLE_BYTES) for n in range(samples)]
        ranges.append((size - _EDGE_BYTES, _EDGE_BYTES))
    with opened(path) as fd:
        for start, length in ranges:
            hasher.update(os.pread(fd, length, start))
    return hasher.digest()
