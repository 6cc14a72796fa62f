"""One run's part of a mirror: where its saves lie, and its commits, notes, claims and holds.

docs/mirror.md describes the layout. All records lie in one folder, so that one listing shows them together.
"""

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

from ckptd.config.mirror_url import is_folder
from ckptd.errors import Damaged, MirrorUnreachable, TryAgain
from ckptd.layouts.access import access_for_copy
from ckptd.mirror.remote.connect import open_store
from ckptd.mirror.remote.own_rights import WithOwnRights
from ckptd.mirror.remote.parallel import Progress, in_parallel, with_timeout
from ckptd.mirror.remote.stores import AccessRefused, Store, StoredObject
from ckptd.model.access import PRIVATE, Access
from ckptd.model.mirror import (
    MIRROR_FOLDER,
    SERIES_PREFIX,
    Claim,
    Commit,
    MirrorListing,
    MirrorPlace,
    Note,
    StoredFile,
)
from ckptd.store import documents

# A restore that has not ended after this long is taken to have died.
HOLD_S = 86400.0
MOST_RECORD_BYTES = 64 << 20
# The folder that stands for `..`, where a part of a save lies beside its run.
_PARENT = "ckptd-parent"
_RECORD = re.compile(r"(commit|note|claim|hold|first)-([\w-]+)(\.\w+)?\.json", re.ASCII)
# It lies among the records from the first claim until the first commit. Only with it are files without any
# commit known to be an upload that was cut short, and not saves whose records were lost.
_FIRST_UPLOAD = "first-upload.json"
_THREADS = 16
_PATIENCE_S = 60.0
_CLAIM_TRIES = 20


class RunMirror:
    """Reads and writes the records of one run. Every call may raise MirrorUnreachable."""

    def __init__(self, place: MirrorPlace) -> None:
        self.place, self.store = place, cast(Store, WithOwnRights(open_store(place.root)))
        folder = f"{place.run}/{MIRROR_FOLDER}".lstrip("/")
        self._records, self.saves = f"{folder}/records", f"{folder}/saves"

    def key_of(self, identifier: str, file: str) -> str:
        return f"{self.saves}/{identifier}/{_stored_name(file)}"

    def sizes_in(self, identifier: str) -> dict[str, int]:
        """Return the sizes of the files that have arrived, by key."""
        folder = f"{self.saves}/{identifier}"
        found = with_timeout(lambda: self.store.walk(folder), _PATIENCE_S)
        return {f"{folder}/{name}": stored.size for name, stored in found.items()}

    def untouched_files(self, commit: Commit) -> dict[StoredFile, str]:
        """Return the keys of a committed save's files that nobody has written since its commit."""
        folder = f"{self.saves}/{commit.identifier}"
        records, _ = with_timeout(lambda: self.store.children(self._records), _PATIENCE_S)
        if not (record := records.get(self._key("commit", commit.identifier).rpartition("/")[2])):
            return {}
        found = with_timeout(lambda: self.store.walk(folder), _PATIENCE_S)
        return {
            file: self.key_of(commit.identifier, file.name)
            for file in commit.files
            if (stored := found.get(_stored_name(file.name)))
            and stored.size == file.size
            and stored.modified <= record.modified
        }

    def unrecorded_saves(self, listing: MirrorListing) -> list[str]:
        """Return the folders that hold files though no commit is left, and may be all there is of a run."""
        if listing.commits or listing.damaged or _FIRST_UPLOAD in listing.versions:
            return []
        paths = with_timeout(lambda: self.store.walk(self.saves), _PATIENCE_S)
        whole = (path for path in paths if f"/{documents.TEMPORARY_PREFIX}" not in path)
        return sorted({path.partition("/")[0] for path in whole if not path.startswith(".")})

    def what_is_missing(self, commit: Commit) -> str | None:
        """Say which file of a save is absent or has another size, if any."""
        wrong = self.wrong_sizes(commit.identifier, commit.files)
        return next((f"{file.name} {fault}" for file, fault in wrong.items()), None)

    def incomplete_among(
        self, listing: MirrorListing, identifiers: Iterable[str]
    ) -> list[tuple[Commit, str]]:
        """Return those of these saves that have lost a file, each with what is missing."""
        commits = [listing.commits[identifier] for identifier in identifiers]
        faults = in_parallel(
            lambda one, _: self.what_is_missing(one), commits, _THREADS, patience=_PATIENCE_S
        )
        return [(commit, missing) for commit, missing in zip(commits, faults, strict=True) if missing]

    def wrong_sizes(self, identifier: str, files: Iterable[StoredFile]) -> dict[StoredFile, str]:
        """Return the files that are absent or have another size, each with which of the two it is."""
        sizes = self.sizes_in(identifier)
        return {
            file: "is missing" if size is None else "has another size"
            for file in files
            if (size := sizes.get(self.key_of(identifier, file.name))) != file.size
        }

    def listing(self, known: MirrorListing | None = None) -> MirrorListing:
        """List the records, and read those that are not `known`."""
        known = known or MirrorListing()
        objects = with_timeout(lambda: self._objects() or self._checked_if_empty(), _PATIENCE_S)
        parsed = {name: match for name in sorted(objects) if (match := _RECORD.fullmatch(name))}

        def record(name: str, _: Progress) -> Commit | Note | Exception:
            kind, identifier = parsed[name][1], parsed[name][2]
            before = (known.commits if kind == "commit" else known.notes).get(identifier)
            if before and known.versions.get(name) == objects[name].version:
                return before
            try:
                return self._read(name, objects[name], identifier, kind == "commit")
            except (FileNotFoundError, ValueError) as error:
                return error

        names = [name for name, match in parsed.items() if match[1] in ("commit", "note")]
        records = in_parallel(record, names, _THREADS, patience=_PATIENCE_S)
        found = [(parsed[name][2], content) for name, content in zip(names, records, strict=True)]
        commits = {identifier: commit for identifier, commit in found if isinstance(commit, Commit)}
        claimed = [int(match[2]) for match in parsed.values() if match[1] == "claim" and match[2].isdecimal()]
        return MirrorListing(
            commits=commits,
            notes={identifier: note for identifier, note in found if isinstance(note, Note)},
            generation=max([0, *claimed, *(commit.order.generation for commit in commits.values())]),
            claims=frozenset(claimed),
            damaged=frozenset(identifier for identifier, content in found if isinstance(content, ValueError)),
            held=_held(objects),
            versions={name: objects[name].version for name in parsed},
        )

    def has_commit(self, identifier: str) -> bool:
        with suppress(FileNotFoundError):
            with_timeout(lambda: self.store.read(self._key("commit", identifier)), _PATIENCE_S)
            return True
        return False

    def read_note(self, identifier: str) -> Note | None:
        """Return a note as it is now. Raises ValueError if it is damaged."""
        try:
            return documents.decode(self.store.read(self._key("note", identifier)), Note)
        except FileNotFoundError:
            return None
        except documents.NewerSchema:
            raise ValueError("a later version has written it") from None

    def held(self) -> frozenset[str]:
        return _held(self._objects())

    def write_commit(self, commit: Commit, run: Path) -> None:
        """Raises Damaged for a commit that could not be read back."""
        content = documents.encode(commit)
        try:
            if len(content) > MOST_RECORD_BYTES:
                raise ValueError("it is too large")
            parse_commit(content, commit.identifier)
        except ValueError as error:
            raise Damaged(f"the record of {commit.description.path} would be of no use: {error}") from None
        key, access = self._key("commit", commit.identifier), access_in(self.place, run)
        with_timeout(lambda: self.store.write(key, content, access), _PATIENCE_S)

    def begin_first_upload(self, listing: MirrorListing) -> None:
        """Record that nothing has been committed here yet, if that is so."""
        if not (listing.commits or listing.damaged or self.unrecorded_saves(listing)):
            self.store.write(f"{self._records}/{_FIRST_UPLOAD}", b"{}\n")

    def end_first_upload(self, listing: MirrorListing) -> None:
        """Withdraw that record once there is a commit, if this writer may delete."""
        if listing.commits and _FIRST_UPLOAD in listing.versions:
            with suppress(AccessRefused):
                self.store.delete(f"{self._records}/{_FIRST_UPLOAD}")

    def write_note(self, identifier: str, note: Note, run: Path) -> None:
        self.store.write(self._key("note", identifier), documents.encode(note), access_in(self.place, run))

    def delete_records(self, identifier: str) -> None:
        """Remove the commit, which ends the save, and only then the note, which may reject it."""
        self.store.delete(self._key("commit", identifier))
        self.store.delete(self._key("note", identifier))

    def claim(self, after: int) -> Claim:
        """Claim the next free generation, and find out whether the store would give it out twice."""
        token = os.urandom(8).hex()
        for generation in range(after + 1, after + 1 + _CLAIM_TRIES):
            key, claim = self._key("claim", str(generation)), Claim(generation, token)
            content = documents.encode(claim)
            # A request that is sent again may collide with itself.
            if self.store.create(key, content) or self.is_claimed_by(claim):
                return Claim(generation, token, is_exclusive=not self.store.create(key, content))
        raise TryAgain(f"other writers keep claiming {self.place}")

    def is_claimed_by(self, claim: Claim) -> bool:
        with suppress(FileNotFoundError, ValueError, documents.NewerSchema):
            content = self.store.read(self._key("claim", str(claim.generation)))
            return documents.decode(content, Claim).token == claim.token
        return False

    def delete_stale_records(self, listing: MirrorListing) -> None:
        """Remove the claims that are long overtaken, and the holds and notes that a crash has left."""
        for match in filter(None, map(_RECORD.fullmatch, listing.versions)):
            kind, identifier = match[1], match[2]
            is_stale = {
                "claim": identifier.isdecimal() and int(identifier) < listing.generation - _CLAIM_TRIES,
                "hold": identifier not in listing.held,
                "note": f"commit-{identifier}.json" not in listing.versions,
            }
            if is_stale.get(kind) and not identifier.startswith(SERIES_PREFIX):
                self.store.delete(f"{self._records}/{match[0]}")

    @contextmanager
    def holding(self, identifier: str) -> Iterator[None]:
        """Keep a save's files from deletion, if this reader may write. Look for its commit only afterwards.

        A deleter removes the commit and then looks for holds, so one of the two always sees the other.
        """
        key = self._key("hold", f"{identifier}.{os.urandom(8).hex()}")
        with suppress(MirrorUnreachable):
            self.store.write(key, b"{}\n")
        try:
            yield
        finally:
            with suppress(MirrorUnreachable):
                with_timeout(lambda: self.store.delete(key), _PATIENCE_S)

    def _key(self, kind: str, identifier: str) -> str:
        return f"{self._records}/{kind}-{identifier}.json"

    def _objects(self) -> dict[str, StoredObject]:
        return self.store.children(self._records)[0]

    def _checked_if_empty(self) -> dict[str, StoredObject]:
        """Ask for the first record by its name, since any web page passes for an empty listing."""
        try:
            self.store.read(self._key("claim", "1"))
        except FileNotFoundError:
            return {}
        if objects := self._objects():  # a writer has just begun
            return objects
        raise MirrorUnreachable(f"{self.place} does not answer as a bucket does; check the endpoint")

    def _read(self, name: str, listed: StoredObject, identifier: str, is_commit: bool) -> Commit | Note:
        if listed.size > MOST_RECORD_BYTES:
            raise ValueError("it is too large")
        content = self.store.read(f"{self._records}/{name}")
        try:
            return parse_commit(content, identifier) if is_commit else documents.decode(content, Note)
        except documents.NewerSchema:
            raise TryAgain(f"a later version of ckptd has written {self.place}; upgrade this one") from None


def access_in(place: MirrorPlace, source: Path) -> Access:
    """Return who may read what a folder mirror holds of `source`: a file's copy, or a run's records."""
    try:
        return access_for_copy([source], Path(place.root, MIRROR_FOLDER) if is_folder(place.root) else None)
    except FileNotFoundError:  # it was removed meanwhile, and an upload that has it open can go on
        return PRIVATE


def parse_commit(content: bytes, identifier: str) -> Commit:
    """Parse a commit. Raises ValueError, also if one of its paths is not that of a save in a run."""
    commit = documents.decode(content, Commit)
    names = [file.name for file in commit.files]
    entries = tuple(f"{entry}/" for entry in commit.entries)
    if commit.identifier != identifier or not names or len(set(names)) < len(names):
        raise ValueError("it does not describe its own save")
    if not all(f"{name}/".startswith(entries) for name in names):
        raise ValueError("one of its files is in none of its entries")
    paths = (*names, *commit.entries, *commit.note.pointers, *(file.name for file in commit.assets))
    if not all(is_plain_path(path.removeprefix("../")) for path in paths):
        raise ValueError("one of its paths would leave the run")
    if min(file.size for file in (*commit.files, *commit.assets)) < 0 or min(commit.order) < 0:
        raise ValueError("one of its numbers is negative")
    return commit


def is_plain_path(path: str) -> bool:
    """Whether a path leads down from a folder, and to nothing there that is hidden or ckptd's own."""
    parts = path.split("/")
    return not ({"", ".", ".."} & {*parts} or "\0" in path or parts[0].startswith((".", "_ckptd")))


def _stored_name(file: str) -> str:
    return f"{_PARENT}/{file[3:]}" if file.startswith("../") else file


def _held(objects: dict[str, StoredObject]) -> frozenset[str]:
    recent = (name for name, stored in objects.items() if stored.modified > time.time() - HOLD_S)
    return frozenset(match[2] for match in map(_RECORD.fullmatch, recent) if match and match[1] == "hold")
