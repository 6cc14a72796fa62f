"""Walks the fields of a protocol buffer without its schema.

A field's key is its number times 8, plus 0 for an integer, 1 for 8 bytes, 2 for a length or 5 for 4 bytes.
"""

from collections.abc import Iterator
from typing import Protocol


class Bytes(Protocol):
    """Bytes that may be in memory or still in a file."""

    def __len__(self) -> int: ...
    def __getitem__(self, part: slice, /) -> bytes: ...


def varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the number at `at`, and where it ends."""
    value = shift = 0
    for byte in data[at : at + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, at + shift // 7
    raise ValueError("a number has no end")


def message(data: bytes) -> dict[int, bytes]:
    """Return the content of each field by its key. Of a repeated field, it is the last."""
    return {key: data[start:end] for key, start, end in fields(data, 0, len(data))}


def repeated(data: bytes, wanted: int) -> list[bytes]:
    return [data[start:end] for key, start, end in fields(data, 0, len(data)) if key == wanted]


def fields(data: Bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Yield each field's key, and where its content starts and ends. The content itself is not read."""
    while at < end:
        head = data[at : at + 20]
        key, start = (head[0], 1) if head and head[0] < 0x80 else varint(head, 0)
        kind = key & 7
        if kind == 2:
            length, start = varint(head, start)
        elif kind == 0:
            length = varint(head, start)[1] - start
        elif kind in (1, 5):
            length = 8 if kind == 1 else 4
        else:
            raise ValueError("a field has an unknown type")
        start += at
        at = start + length
        if at > end:
            raise ValueError("a field is longer than its message")
        yield key, start, at
