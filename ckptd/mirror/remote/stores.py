"""The few operations that a mirror needs of a bucket or a folder."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from ckptd.errors import MirrorUnreachable
from ckptd.model.access import PUBLIC, Access

_SMALLEST_PART = 8 << 20
_MOST_PARTS = 9000  # S3 allows 10,000


def part_size(size: int) -> int:
    """Return the size of the parts in which a file is sent to a bucket, in whole MiB."""
    return max(_SMALLEST_PART, -(-size // (_MOST_PARTS << 20)) << 20)


class SendAgain(MirrorUnreachable):
    """The store has refused this way of sending, and the next attempt takes another."""


class MirrorFull(MirrorUnreachable):
    """The store has no room for what was to be written. Deleting may still work."""


class AccessRefused(MirrorUnreachable):
    """The store answers, but will not give or take this object. Asking again would not help."""


class StoredObject(NamedTuple):
    """What a listing says of one object. Its `version` changes whenever it is written."""

    size: int
    modified: float
    version: str


class Store(Protocol):
    """Objects by key. Each appears whole or not at all, and is durable once its call has returned.

    Reading an absent key raises FileNotFoundError, but only on the word of the store itself.
    Every other failure raises MirrorUnreachable.
    """

    def children(self, folder: str) -> tuple[dict[str, StoredObject], list[str]]:
        """Return the objects directly in a folder, by name, and the names of its folders."""

    def walk(self, folder: str) -> dict[str, StoredObject]:
        """Return all objects below a folder, by their paths from it."""

    def read(self, key: str) -> bytes:
        """Return a small object."""

    def read_range(self, key: str, start: int, end: int) -> Iterator[memoryview]:
        """Yield a part of an object, in pieces."""

    def write(self, key: str, content: bytes, access: Access = PUBLIC) -> None:
        """Write a small object. Only a folder heeds `access`."""

    def create(self, key: str, content: bytes) -> bool:
        """Write a small object unless it exists, and return whether it was written. Some stores always do."""

    def write_stream(
        self, key: str, pieces: Iterator[bytes], size: int, memory: int, access: Access = PUBLIC
    ) -> None:
        """Write an object, with about `memory` bytes under way. If `pieces` raises, nothing is left.

        A folder gives the file this `access`, and a bucket goes by its own policy.
        Raises SendAgain at most once for each object.
        """

    def copy(self, source: str, key: str) -> None:
        """Make a second object of the same bytes, if the store can do so by itself. Otherwise do nothing."""

    def delete(self, key: str) -> None:
        """Remove an object, if it is there."""

    def delete_below(self, folder: str) -> None:
        """Remove a folder with all that is in it."""
