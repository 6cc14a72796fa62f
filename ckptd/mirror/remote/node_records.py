"""The records through which the nodes of a job speak to one another. They lie in the mirror, in *rooms*.

A room serves one stage of one attempt. Only node 0 reads the records of all nodes. The others read what it
makes of them, so that the requests grow with the number of nodes and not with its square.
"""

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Generic, TypeVar

from msgspec import Struct

from ckptd.config.mirror_url import is_folder
from ckptd.errors import MirrorUnreachable, TryAgain, UsageError
from ckptd.mirror.remote.parallel import STALLED_S, in_parallel, with_timeout
from ckptd.mirror.remote.records import RunMirror
from ckptd.mirror.remote.send_file import send_file
from ckptd.model.access import PRIVATE
from ckptd.model.mirror import MIRROR_FOLDER, MirrorPlace
from ckptd.store import documents

Record = TypeVar("Record")

# A node that is at work renews its record this often, and one that has been silent for longer is given up.
RENEW_S, SILENT_S = 10.0, 60.0
# Hidden, so that no search for runs enters it.
_FOLDER = f"{MIRROR_FOLDER}/.nodes"
_ATTEMPT = re.compile(r"attempt-(\d{1,9})\.json")
_ATTEMPTS_KEPT = 20
# In a folder, a record that is replaced within one tick of the clock may seem to have the same version.
_COARSEST_TIME_S = 2.0
_THREADS = 16
_PATIENCE_S = 60.0


class Attempt(Struct, frozen=True):
    """One start of the whole job, which node 0 has claimed."""

    number: int
    token: str

    @property
    def name(self) -> str:
        """One that no other attempt gets, even if the mirror is emptied."""
        return f"{self.number}-{self.token}"


class Presence(Struct, frozen=True):
    """What a node says of itself while the saves are checked and sent."""

    offers: dict[str, str] = {}  # by label, its answer for each open save
    folders: dict[str, tuple[str, ...]] = {}  # by label, from the job's folder
    awaiting_all: tuple[str, ...] = ()  # the labels whose verdict must wait for every node that still trains
    runs: tuple[str, ...] = ()  # from the job's folder, those in which it has saved a model by itself
    is_finished: bool | None = None  # once its trainer has ended, whether that exited with 0
    failed: str = ""  # the request whose files it could not send
    bytes_done: int = 0  # only shows that it is at work


class Request(Struct, frozen=True):
    """The save that all nodes are to send now. Without a `label`, its writer is only showing progress."""

    token: str
    label: str = ""
    identifier: str = ""
    digest: str = ""  # of the list of its files
    waits_for: tuple[int, ...] = ()
    beat: int = 0
    is_last: bool = False  # its writer has ended


class Room:
    """Reads and writes the records below one key. Every call may raise MirrorUnreachable."""

    def __init__(self, root: str, key: str) -> None:
        self._mirror, self.key = RunMirror(MirrorPlace(root)), key
        self.root, self._store = root, self._mirror.store

    def below(self, name: str) -> "Room":
        return Room(self.root, f"{self.key}/{name}")

    def read(self, name: str, kind: type[Record], patience: float = _PATIENCE_S) -> Record | None:
        """Return None if it is absent, or is not whole."""
        try:
            return documents.decode(with_timeout(lambda: self._store.read(self._key(name)), patience), kind)
        except (FileNotFoundError, ValueError):
            return None
        except documents.NewerSchema:
            raise UsageError(
                "another node has a later version of ckptd; install one version on all"
            ) from None

    def read_all(self, names: Iterable[str], kind: type[Record]) -> list[Record | None]:
        return in_parallel(
            lambda name, _: self.read(name, kind, STALLED_S), list(names), _THREADS, patience=STALLED_S
        )

    def write(self, name: str, record: object) -> None:
        with_timeout(lambda: self._store.write(self._key(name), documents.encode(record)), _PATIENCE_S)

    def write_privately(self, name: str, record: object) -> None:
        """Write a record of any size that has some of a save's contents."""
        content, key = documents.encode(record), self._key(name)
        with_timeout(
            lambda: send_file(self._mirror, key, lambda: iter([content]), len(content), PRIVATE), STALLED_S
        )

    def create(self, name: str, record: object) -> bool:
        return with_timeout(
            lambda: self._store.create(self._key(name), documents.encode(record)), _PATIENCE_S
        )

    def children(self) -> tuple[dict[str, str], list[str]]:
        """Return the version of each record by its file's name, and the names of the folders."""
        objects, folders = with_timeout(lambda: self._store.children(self.key), _PATIENCE_S)
        return {name: stored.version for name, stored in objects.items()}, folders

    def discard(self, name: str) -> None:
        """Remove a record, if this node may delete."""
        with suppress(MirrorUnreachable):
            with_timeout(lambda: self._store.delete(self._key(name)), _PATIENCE_S)

    def discard_folder(self, name: str) -> None:
        with suppress(MirrorUnreachable):
            with_timeout(lambda: self._store.delete_below(f"{self.key}/{name}"), _PATIENCE_S)

    def _key(self, name: str) -> str:
        return f"{self.key}/{name}.json"


class Roll(Generic[Record]):
    """Follows the records that the nodes keep in a room, and reads only those that have changed."""

    def __init__(self, room: Room, kind: type[Record]) -> None:
        self._room, self._kind = room.below("nodes"), kind
        self._versions: dict[int, str] = {}
        self._read_again_at: dict[int, float] = {}
        self.records: dict[int, Record] = {}  # by rank

    def write(self, rank: int, record: Record) -> None:
        self._room.write(str(rank), record)

    def read(self, rank: int) -> Record | None:
        return self._room.read(str(rank), self._kind)

    def refresh(self) -> set[int]:
        """Return the ranks whose records have changed."""
        names = ((name.removesuffix(".json"), version) for name, version in self._room.children()[0].items())
        listed = {int(name): version for name, version in names if name.isdecimal()}
        now = time.monotonic()
        due = [rank for rank in listed if listed[rank] != self._versions.get(rank)]
        again = [rank for rank, when in self._read_again_at.items() if when < now and rank not in due]
        ranks = [*due, *again]
        found = zip(ranks, self._room.read_all(map(str, ranks), self._kind), strict=True)
        read = {rank: record for rank, record in found if record is not None}
        changed = {rank for rank, record in read.items() if record != self.records.get(rank)}
        self.records |= read
        self._versions |= {rank: listed[rank] for rank in due if rank in read}
        self._read_again_at = {rank: when for rank, when in self._read_again_at.items() if rank not in again}
        if is_folder(self._room.root):
            self._read_again_at |= dict.fromkeys(due, now + _COARSEST_TIME_S)
        return changed


class Attempts:
    """The attempts of the job whose folder is mirrored to `place`."""

    def __init__(self, place: MirrorPlace) -> None:
        self._place, self._room = place, Room(place.root, f"{place.run}/{_FOLDER}".lstrip("/"))

    def room_of(self, attempt: Attempt) -> Room:
        return self._room.below(attempt.name)

    def latest(self) -> Attempt | None:
        return self._room.read(f"attempt-{number}", Attempt) if (number := self._highest()) else None

    def open(self) -> Attempt:
        """Claim the next one. Raises UsageError if the store would give it out twice."""
        attempt = Attempt(self._highest() + 1, os.urandom(4).hex())
        name = f"attempt-{attempt.number}"
        # A request that is sent again may collide with itself.
        if not self._room.create(name, attempt) and self._room.read(name, Attempt) != attempt:
            raise TryAgain(f"another node 0 is starting in {self._place}; give each node a rank of its own")
        self.check_is_exclusive(attempt)
        return attempt

    def check_is_exclusive(self, attempt: Attempt) -> None:
        """Raise UsageError if the store lets an attempt be claimed a second time."""
        if self._room.create(f"attempt-{attempt.number}", attempt):
            raise UsageError(
                f"{self._place} ignores conditional writes, which --nodes needs; use another store"
            )

    def discard_those_before(self, attempt: Attempt) -> None:
        """Remove their rooms. The last few claims stay, since a stale node looks for the next one."""
        records, folders = self._room.children()
        for name in folders:
            if (number := name.partition("-")[0]).isdecimal() and int(number) < attempt.number:
                self._room.discard_folder(name)
        for match in filter(None, map(_ATTEMPT.fullmatch, records)):
            if int(match[1]) < attempt.number - _ATTEMPTS_KEPT:
                self._room.discard(f"attempt-{match[1]}")

    def _highest(self) -> int:
        return max((int(m[1]) for m in map(_ATTEMPT.fullmatch, self._room.children()[0]) if m), default=0)


def is_overtaken(room: Room) -> bool:
    """Whether a later attempt has been opened than the one that this room belongs to."""
    top, _, rest = room.key.partition(f"{_FOLDER}/")
    number = int(rest.partition("-")[0])
    return Room(room.root, top + _FOLDER).read(f"attempt-{number + 1}", Attempt) is not None
