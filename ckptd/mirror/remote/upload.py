"""Sends one verified save to the mirror. Its commit goes last, and only if every digest was right."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import xxhash

from ckptd.errors import Damaged, MirrorUnreachable, TryAgain, UsageError
from ckptd.formats.window import open_to_read
from ckptd.layouts.access import access_of, access_through_folders
from ckptd.layouts.inventory import as_mirrored, inventory_of, strays_in
from ckptd.mirror.remote.assets import leads_into_the_run, links_from_above
from ckptd.mirror.remote.parallel import Progress, in_parallel
from ckptd.mirror.remote.records import MOST_RECORD_BYTES, RunMirror, access_in, is_plain_path, parse_commit
from ckptd.mirror.remote.requests_to_nodes import RequestToNodes
from ckptd.mirror.remote.send_assets import with_assets
from ckptd.mirror.remote.send_file import MEMORY_BYTES, send_file
from ckptd.mirror.remote.stores import part_size
from ckptd.model.access import Attributes
from ckptd.model.files import Member, path_in
from ckptd.model.mirror import RUN_FOLDER, Commit, StoredFile
from ckptd.model.nodes import WholeSave
from ckptd.model.structs import replace
from ckptd.model.tasks import Upload, Uploaded
from ckptd.store import documents
from ckptd.verify.digest import BLOCK_BYTES, digest_of

_PIECE_BYTES = 1 << 20
_FILES_AT_ONCE = 8
_MOST_KEPT_OPEN = 500
_COPYING_S = 120.0
_LEADS_OUT = "these links lead out of the run, and are not mirrored"
_STRAY = "these are no known part of the final model, and are not mirrored"


class SourceChanged(TryAgain):
    """The trainer has overwritten or removed the save since it was verified."""


def upload(task: Upload, progress: Progress) -> Uploaded:
    """Upload a save, unless it is there already. Raises a CkptdError."""
    began, mirror = time.monotonic(), RunMirror(task.place)
    commit, left_out = _with_inventory(task)
    _check_it_can_be_read_back(commit)
    if mirror.has_commit(commit.identifier):
        return Uploaded(None, time.monotonic() - began)
    _remove_strays(mirror, commit)
    request = RequestToNodes(task, progress) if task.marker else None
    progress = request.progress if request else progress
    _copy_from_twins(mirror, task, progress)
    send_files(mirror, commit.identifier, task.run, _own_files(task), progress)
    if request:
        request.wait()
    commit, beside = with_assets(mirror, commit, task.assets, progress)
    commit = replace(commit, committed=time.time())
    if mirror.what_is_missing(commit):  # the store has dropped a file, and the daemon counts such uploads
        return Uploaded(None, time.monotonic() - began)
    mirror.write_commit(commit, task.run)
    if request:
        request.close()
    return Uploaded(commit, time.monotonic() - began, left_out | beside)


def _with_inventory(task: Upload) -> tuple[Commit, dict[str, str]]:
    """Return the commit with its modes, folders and links, and by path why anything is left out."""
    commit, attributes = task.commit, {}
    left_out: dict[str, str] = {}
    save = as_mirrored(task.candidate)
    try:
        inventory = inventory_of(save)
        strays = strays_in(save, inventory) if save.name.is_final else []
    except FileNotFoundError as error:
        raise SourceChanged(f"{error.filename} was removed before its upload") from None
    for entry, name_in_run in task.names.items():
        inside = (name for name in strays if name.startswith(f"{entry}/"))
        left_out |= {name_in_run + name.removeprefix(entry): _STRAY for name in inside}
        for name in (name for name in inventory if f"{name}/".startswith(f"{entry}/")):
            stored, link = name_in_run + name.removeprefix(entry), inventory[name].link
            if link and not leads_into_the_run(stored, link):
                left_out[stored] = _LEADS_OUT
            else:
                attributes[stored] = inventory[name]
    if task.whole:
        attributes = _of_other_nodes(task.whole, attributes) | attributes
    attributes[RUN_FOLDER] = Attributes(*access_of(task.run)[:2], is_folder=True)
    pointers = commit.note.pointers | (links_from_above(task.run, commit) if task.assets.has_parent else {})
    pointers = {
        name: pointer for name, pointer in pointers.items() if is_plain_path(name.removeprefix("../"))
    }
    return replace(
        commit,
        attributes=attributes,
        enclosure=access_through_folders(path_in(task.run, entry) for entry in commit.entries),
        note=replace(commit.note, pointers=pointers),
    ), left_out


def _of_other_nodes(whole: WholeSave, own: Mapping[str, Attributes]) -> dict[str, Attributes]:
    """Return the attributes of all files. A group's number may mean another group on their nodes."""
    group = next((attributes.group for attributes in own.values()), -1)
    return {file.name: Attributes(mode, group) for file, mode in zip(whole.members, whole.modes, strict=True)}


def _own_files(task: Upload) -> dict[StoredFile, Member]:
    """Return the files that this node sends, each with its source."""
    files = {file.name: file for file in task.commit.files}
    if task.whole and task.marker:
        files = {name: files[name] for name in task.whole.sent_by(task.marker.node.rank) if name in files}
    return {file: task.sources[name] for name, file in files.items()}


def _remove_strays(mirror: RunMirror, commit: Commit) -> None:
    """Remove what an earlier try has left, such as half a file from a lost machine."""
    keys = {mirror.key_of(commit.identifier, file.name) for file in commit.files}
    for key in mirror.sizes_in(commit.identifier).keys() - keys:
        with suppress(MirrorUnreachable):  # a writer need not be allowed to delete
            mirror.store.delete(key)


def _copy_from_twins(mirror: RunMirror, task: Upload, progress: Progress) -> None:
    """Have the store copy the files that it has already. Whatever it does not copy is sent as usual."""
    sources = {file.digest: key for twin in task.twins for file, key in mirror.untouched_files(twin).items()}

    def copy(file: StoredFile, _: Progress) -> None:
        mirror.store.copy(sources[file.digest], mirror.key_of(task.commit.identifier, file.name))

    if files := [file for file in task.commit.files if file.digest in sources]:
        with suppress(MirrorUnreachable):
            in_parallel(copy, files, _FILES_AT_ONCE, progress, patience=_COPYING_S)


def _check_it_can_be_read_back(commit: Commit) -> None:
    """Refuse a save whose commit would count as damaged, since that would be sent again and again."""
    try:
        if len(content := documents.encode(commit)) > MOST_RECORD_BYTES:
            raise ValueError("it has too many files")
        parse_commit(content, commit.identifier)
    except ValueError as error:
        raise UsageError(f"{commit.description.path} cannot be recorded in a mirror: {error}") from None


def send_files(
    mirror: RunMirror, identifier: str, run: Path, members: Mapping[StoredFile, Member], progress: Progress
) -> None:
    """Send each file from its member of `run`, unless it has arrived already. Raises a CkptdError."""
    sources = {file: run / member.name for file, member in members.items()}
    largest_first = sorted(members, key=lambda file: -file.size)
    with ExitStack() as stack:
        # An open file outlasts the trainer's rotation, and a new save that is renamed over it.
        opened = {file: stack.enter_context(_open(sources[file])) for file in largest_first[:_MOST_KEPT_OPEN]}
        access = {file: access_in(mirror.place, sources[file]) for file in members}
        # Only a file with the right digest is ever completed, so those of an earlier attempt can stay.
        arrived = mirror.sizes_in(identifier)
        keys = {file: mirror.key_of(identifier, file.name) for file in members}
        files = [file for file in largest_first if arrived.get(keys[file]) != file.size]
        threads = max(1, min(_FILES_AT_ONCE, MEMORY_BYTES // (2 * part_size(files[0].size if files else 0))))
        in_large_files = sum(file.size for file in files[:threads]) or 1

        def send(file: StoredFile, advance: Progress) -> None:
            with opened.get(file) or _open(sources[file]) as source:
                memory = MEMORY_BYTES * file.size // in_large_files
                pieces = partial(_checked_pieces, source, members[file], file.digest, sources[file], advance)
                send_file(mirror, keys[file], pieces, file.size, access[file], memory)

        in_parallel(send, files, threads, progress)


def _open(path: Path) -> BinaryIO:
    try:
        return open(path, "rb", buffering=0, opener=open_to_read)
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
