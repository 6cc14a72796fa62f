"""Checks a TensorFlow checkpoint: an `.index` file that says how long each `.data` file beside it is.

The index is a LevelDB table whose values are protocol buffers. The tensors are read only for an export.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ckptd.formats import limits
from ckptd.formats.defects import Defect, Malformed, Missing, OverLimit, Truncated, UnknownFormat
from ckptd.formats.dtypes import BY_NAME
from ckptd.formats.tensors import AnyTensor, Contents, OpaqueTensor, Record, Tensor, byte_count, row_major
from ckptd.formats.window import Window, read_at

MAGIC = bytes.fromhex("57fb808b247547db")
DATA_SUFFIX = re.compile(r"\.data-\d{5}-of-\d{5}$")
_FOOTER_BYTES = 48
_MOST_SHARDS, _MOST_DIMENSIONS = 99_999, 64
_OPTIMIZER = re.compile(rb"optimizer|/(Adam|Momentum|RMSProp)", re.IGNORECASE)
# The numbers of the fields in BundleHeaderProto and BundleEntryProto.
_SHARDS, _IS_BIG_ENDIAN = 1, 2
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE = 1, 2, 3, 4, 5
_STRING = 7
_DTYPES = {
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 9: "int64", 10: "bool",
    14: "bfloat16", 19: "float16",
}  # fmt: skip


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
        messages = dict(_entries(table))
        entries = {key: _integers(message) for key, message in messages.items()}
        shapes = {key: _shape(message) for key, message in messages.items() if key}
    except IndexError:
        raise Malformed("its table is damaged") from None
    header = entries.pop(b"", {})
    shards = header.get(_SHARDS, 0)
    if not 0 < shards <= _MOST_SHARDS:
        raise UnknownFormat("is a table, but no TensorFlow checkpoint")
    lengths: dict[int, int] = defaultdict(int)
    for fields in entries.values():
        shard = fields.get(_SHARD, 0)
        lengths[shard] = max(lengths[shard], fields.get(_OFFSET, 0) + fields.get(_SIZE, 0))
    files = {shard: path.with_name(f"{path.stem}.data-{shard:05d}-of-{shards:05d}") for shard in lengths}
    for shard, length in lengths.items():
        _check_length(files[shard], length)
    # Keras files a model's own variables under its optimizer.
    moments = {key for key in entries if _OPTIMIZER.search(key) and b"_trainable_variables" not in key}
    weights = {
        key.decode(errors="replace").removesuffix("/.ATTRIBUTES/VARIABLE_VALUE"): _tensor(
            fields, shapes[key], files[fields.get(_SHARD, 0)], bool(header.get(_IS_BIG_ENDIAN))
        )
        for key, fields in entries.items()
        if key not in moments and fields.get(_DTYPE) != _STRING
    }
    return Contents(
        "tensorflow", None, has_opaque_weights=True, has_opaque_optimizer=bool(moments), exportable=weights
    )


def _tensor(fields: dict[int, int], shape: tuple[int, ...], file: Path, is_big_endian: bool) -> AnyTensor:
    record = Record(file.name, fields.get(_SIZE, 0), file, fields.get(_OFFSET, 0), big_endian=is_big_endian)
    if dtype := BY_NAME.get(_DTYPES.get(fields.get(_DTYPE, 0), "")):
        tensor = Tensor(dtype, shape, row_major(shape), record)
        if byte_count(tensor) == record.size:
            return tensor
    return OpaqueTensor(
        "a TensorFlow variable that is stored in slices, or has a type that ckptd cannot convert"
    )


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


def _integers(message: bytes) -> dict[int, int]:
    return {number: value for number, value in _fields(message) if isinstance(value, int)}


def _shape(entry: bytes) -> tuple[int, ...]:
    """Return the size in each `dim` of an entry's TensorShapeProto."""
    shapes = (value for number, value in _fields(entry) if number == _SHAPE and isinstance(value, bytes))
    dimensions = (value for shape in shapes for _, value in _fields(shape) if isinstance(value, bytes))
    return tuple(_integers(dimension).get(1, 0) for dimension in islice(dimensions, _MOST_DIMENSIONS))


def _fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Yield the integers and the inner messages of a protocol buffer, with the numbers of their fields."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        if tag & 7 == 0:
            value, at = _varint(message, at)
            yield tag >> 3, value
        elif tag & 7 == 2:
            length, at = _varint(message, at)
            yield tag >> 3, message[at : at + length]
            at += length
        else:
            at += 4 if tag & 7 == 5 else 8


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the number at `at`, and where it ends."""
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << (7 * index)
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise Malformed("its table has a number without an end")
