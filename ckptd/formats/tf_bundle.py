"""Checks a TensorFlow checkpoint: an `.index` file that says how long each `.data` file beside it is.

The index is a LevelDB table whose values are protocol buffers. The tensors themselves are not read.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ckptd.formats import limits
from ckptd.formats.defects import Defect, Malformed, Missing, OverLimit, Truncated, UnknownFormat
from ckptd.formats.tensors import Contents
from ckptd.formats.window import Window, read_at

MAGIC = bytes.fromhex("57fb808b247547db")
DATA_SUFFIX = re.compile(r"\.data-\d{5}-of-\d{5}$")
_FOOTER_BYTES = 48
_MOST_SHARDS = 99_999
_OPTIMIZER = re.compile(rb"optimizer|/(Adam|Momentum|RMSProp)", re.IGNORECASE)
# The numbers of the fields in BundleHeaderProto and BundleEntryProto.
_SHARDS, _SHARD, _OFFSET, _SIZE = 1, 3, 4, 5


def starts_like_one(head: bytes) -> bool:
    """Whether a file starts with a bundle's header, which has an empty key."""
    return head[:2] == b"\0\0" and head[3:4] == b"\x08"


def read_bundle(path: Path, window: Window) -> Contents:
    if window.size > limits.ZIP_DIRECTORY_BYTES:
        raise OverLimit(f"is a TensorFlow index of more than {limits.ZIP_DIRECTORY_BYTES} bytes")
    table = read_at(window.fd, 0, window.size)
    if not table.endswith(MAGIC):
        raise Truncated(f"is cut short: {window.size} bytes and no footer")
    try:
        entries = {key: _fields(value) for key, value in _entries(table)}
    except IndexError:
        raise Malformed("its table is damaged") from None
    shards = entries.pop(b"", {}).get(_SHARDS, 0)
    if not 0 < shards <= _MOST_SHARDS:
        raise UnknownFormat("is a table, but no TensorFlow checkpoint")
    lengths: dict[int, int] = defaultdict(int)
    for fields in entries.values():
        shard = fields.get(_SHARD, 0)
        lengths[shard] = max(lengths[shard], fields.get(_OFFSET, 0) + fields.get(_SIZE, 0))
    for shard, length in lengths.items():
        _check_length(path.with_name(f"{path.stem}.data-{shard:05d}-of-{shards:05d}"), length)
    has_optimizer = any(map(_OPTIMIZER.search, entries))
    return Contents("tensorflow", None, has_opaque_weights=True, has_opaque_optimizer=has_optimizer)


def _check_length(data: Path, needed: int) -> None:
    defect: Defect
    try:
        size = os.stat(data).st_size
    except FileNotFoundError:
        defect = Missing("is missing, though the index names it")
    else:
        if size >= needed:
            return
        defect = Truncated(f"is cut short: it has {size} bytes and the index needs {needed}")
    defect.path = data
    raise defect


def _entries(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    footer = table[-_FOOTER_BYTES:]
    after_first_handle = _varint(footer, _varint(footer, 0)[1])[1]
    end = 0
    for _, handle in _block(table, footer[after_first_handle:]):
        if (start := _varint(handle, 0)[0]) < end:
            raise Malformed("the blocks of its table overlap")
        end = start + _varint(handle, _varint(handle, 0)[1])[0]
        yield from _block(table, handle)


def _block(table: bytes, handle: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the keys and values of the block at `handle`. A key starts with a part of the one before."""
    start, at = _varint(handle, 0)
    end = start + _varint(handle, at)[0]
    if table[end]:
        raise UnknownFormat("is a table with compressed blocks")
    restarts = int.from_bytes(table[end - 4 : end], "little")
    at, key = start, b""
    while at < end - 4 * (restarts + 1):
        shared, at = _varint(table, at)
        own, at = _varint(table, at)
        length, at = _varint(table, at)
        key = (key[:shared] + table[at : at + own])[: limits.PICKLE_LINE]
        yield key, table[at + own : at + own + length]
        at += own + length


def _fields(message: bytes) -> dict[int, int]:
    """Return the integer fields of a protocol buffer by their numbers."""
    fields, at = {}, 0
    while at < len(message):
        tag, at = _varint(message, at)
        if tag & 7 == 0:
            fields[tag >> 3], at = _varint(message, at)
        elif tag & 7 == 2:
            length, at = _varint(message, at)
            at += length
        else:
            at += 4 if tag & 7 == 5 else 8
    return fields


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the number at `at`, and where it ends."""
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << (7 * index)
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise Malformed("its table has a number without an end")
