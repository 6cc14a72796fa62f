"""Sends one verified save to the mirror. Its commit goes last, and only if every digest was right."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import xxhash

from ckptd.errors import Damaged, MirrorUnreachable, TryAgain
from ckptd.mirror.assets import LARGEST_BYTES, links_from_above, list_assets
from ckptd.mirror.parallel import Progress, in_parallel
from ckptd.mirror.records import RunMirror
from ckptd.mirror.stores import SendAgain, part_size
from ckptd.model.files import Member, path_in
from ckptd.model.mirror import Commit, StoredFile
from ckptd.model.tasks import Upload
from ckptd.verify.digest import BLOCK_BYTES, digest_of, digest_of_bytes

MEMORY_BYTES = 96 << 20
_PIECE_BYTES = 1 << 20
_FILES_AT_ONCE = 8
_MOST_KEPT_OPEN = 500


class SourceChanged(TryAgain):
    """The trainer has overwritten or removed the save since it was verified."""


def upload(task: Upload, progress: Progress) -> Commit | None:
    """Upload a save, and return its commit, or None if it was there already. Raises a CkptdError."""
    mirror, commit = RunMirror(task.place), task.commit
    sources = {file: task.run / task.sources[file.name].name for file in commit.files}
    largest_first = sorted(commit.files, key=lambda file: -file.size)
    with ExitStack() as stack:
        # An open file outlasts the trainer's rotation, and a new save that is renamed over it.
        opened = {file: stack.enter_context(_open(sources[file])) for file in largest_first[:_MOST_KEPT_OPEN]}
        if mirror.has_commit(commit.identifier):
            return None
        # Only a file with the right digest is ever completed, so those of an earlier attempt can stay.
        arrived = mirror.sizes_in(commit.identifier)
        keys = {file: mirror.key_of(commit.identifier, file.name) for file in commit.files}
        files = [file for file in largest_first if arrived.get(keys[file]) != file.size]
        threads = max(1, min(_FILES_AT_ONCE, MEMORY_BYTES // (2 * part_size(largest_first[0].size))))
        in_large_files = sum(file.size for file in files[:threads]) or 1

        def send(file: StoredFile, advance: Progress) -> None:
            with opened.get(file) or _open(sources[file]) as source:
                memory = MEMORY_BYTES * file.size // in_large_files
                pieces = partial(
                    _checked_pieces, source, task.sources[file.name], file.digest, sources[file], advance
                )
                _write(mirror, keys[file], pieces, file.size, memory)

        in_parallel(send, files, threads, progress)
    commit = replace(commit, assets=_send_assets(mirror, task, progress), committed=time.time())
    if task.has_parent:
        pointers = commit.note.pointers | links_from_above(task.run, commit)
        commit = replace(commit, note=replace(commit.note, pointers=pointers))
    if missing := mirror.what_is_missing(commit):
        raise MirrorUnreachable(f"{task.place} has not kept what it was sent: {missing}")
    mirror.write_commit(commit)
    return commit


def _write(
    mirror: RunMirror, key: str, pieces: Callable[[], Iterator[bytes]], size: int, memory: int
) -> None:
    try:
        mirror.store.write_stream(key, pieces(), size, memory)
    except SendAgain:
        mirror.store.write_stream(key, pieces(), size, memory)


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("rb", buffering=0)
    except FileNotFoundError:
        raise SourceChanged(f"{path} was removed before its upload") from None
    except OSError as error:
        raise TryAgain(f"{path} cannot be read: {error.strerror}") from None


def _checked_pieces(
    source: BinaryIO, file: Member, digest: str, path: Path, progress: Progress
) -> Iterator[bytes]:
    """Yield a file's bytes, and raise instead of ending if they are not those that were verified."""
    hashes = []
    for start in range(0, file.size, BLOCK_BYTES):
        hasher = xxhash.xxh3_128()
        for at in range(start, min(start + BLOCK_BYTES, file.size), _PIECE_BYTES):
            piece = _read(source, min(_PIECE_BYTES, file.size - at), at, file, path)
            hasher.update(piece)
            progress(len(piece))
            yield piece
        hashes.append(hasher.digest())
    if digest_of(hashes) != digest:
        raise Damaged(f"{path} has other bytes than when it was verified")


def _read(source: BinaryIO, size: int, start: int, file: Member, path: Path) -> bytes:
    try:
        piece, info = os.pread(source.fileno(), size, start), os.fstat(source.fileno())
    except OSError as error:
        raise TryAgain(f"{path} cannot be read: {error.strerror}") from None
    if (info.st_size, info.st_mtime_ns) != (file.size, file.mtime_ns):
        raise SourceChanged(f"{path} was overwritten during its upload")
    return piece


def _send_assets(mirror: RunMirror, task: Upload, progress: Progress) -> tuple[StoredFile, ...]:
    """Send the assets as they are now. One that cannot be read does not hold up the save."""

    def send(name: str, advance: Progress) -> StoredFile | None:
        with suppress(OSError), path_in(task.run, name).open("rb") as file:
            info = os.fstat(file.fileno())
            content = file.read(min(info.st_size, LARGEST_BYTES))
            advance(len(content))
            key = mirror.key_of(task.commit.identifier, name)
            _write(mirror, key, lambda: iter([content]), len(content), MEMORY_BYTES)
            return StoredFile(name, len(content), info.st_mtime_ns, digest_of_bytes(content))
        return None

    names = list_assets(
        task.run, {*task.not_assets, *task.commit.entries}, task.commit.options.ignore, task.has_parent
    )
    return tuple(filter(None, in_parallel(send, names, _FILES_AT_ONCE, progress)))
