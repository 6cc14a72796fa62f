"""Decodes the `Event` protocol buffers of a TensorBoard log, as far as scalars and restarts need."""

import struct
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from ckptd.formats import limits

# A field's key is its number times 8, plus 0 for an integer, 1 for 8 bytes, 2 for a length or 5 for 4 bytes.
_WALL_TIME, _STEP, _SUMMARY, _SESSION_LOG = 0x09, 0x10, 0x2A, 0x3A  # in Event
_VALUE = 0x0A  # in Summary
_TAG, _SIMPLE_VALUE, _TENSOR, _METADATA = 0x0A, 0x15, 0x42, 0x4A  # in Summary.Value
_DTYPE, _SHAPE = 0x08, 0x12  # in TensorProto
# By dtype: how to unpack it, and the fields that may hold it, as raw content, packed or unpacked.
_FLOATS = {b"\x01": ("<f", (0x22, 0x2A, 0x2D)), b"\x02": ("<d", (0x22, 0x32, 0x31))}
_PLUGIN = _PLUGIN_NAME = 0x0A  # in SummaryMetadata and its PluginData
_STATUS, _START = 0x08, b"\x01"  # in SessionLog


class Bytes(Protocol):
    """Bytes that may be in memory or still in a file."""

    def __len__(self) -> int: ...
    def __getitem__(self, part: slice, /) -> bytes: ...


class Event(NamedTuple):
    """What one record says."""

    time: float
    step: int
    scalars: list[tuple[str, float]]
    is_restart: bool  # written for `purge_step`: the launch that begins here repeats `step` and what follows


def decode_event(data: Bytes) -> Event:
    """Raises ValueError if `data` is no protocol buffer."""
    time, step, is_restart = 0.0, 0, False
    scalars: list[tuple[str, float]] = []
    for key, start, end in _fields(data, 0, len(data)):
        if key == _WALL_TIME:
            (time,) = struct.unpack("<d", data[start:end])
        elif key == _STEP:
            step = varint(data[start:end], 0)[0]
        elif key == _SESSION_LOG and end - start <= limits.EVENT_VALUE_BYTES:
            is_restart = _message(data[start:end]).get(_STATUS) == _START
        elif key == _SUMMARY:
            for inner, first, last in _fields(data, start, end):
                is_small = inner == _VALUE and last - first <= limits.EVENT_VALUE_BYTES
                if is_small and len(scalars) <= limits.EVENT_TAGS and (scalar := _scalar(data[first:last])):
                    scalars.append(scalar)
    return Event(time, step, scalars, is_restart)


def varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the number at `at`, and where it ends."""
    value = shift = 0
    for byte in data[at : at + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, at + shift // 7
    raise ValueError("a number has no end")


def _scalar(data: bytes) -> tuple[str, float] | None:
    value = _message(data)
    tag = value.get(_TAG, b"").decode("utf-8", "replace")
    if _SIMPLE_VALUE in value:
        return tag, struct.unpack("<f", value[_SIMPLE_VALUE])[0]
    # Some writers name the plugin only in a tag's first value.
    plugin = _message(_message(value.get(_METADATA, b"")).get(_PLUGIN, b"")).get(_PLUGIN_NAME, b"scalars")
    if _TENSOR not in value or plugin != b"scalars":
        return None
    tensor = _message(value[_TENSOR])
    if tensor.get(_SHAPE) or tensor.get(_DTYPE) not in _FLOATS:
        return None
    code, keys = _FLOATS[tensor[_DTYPE]]
    number = next((tensor[key] for key in keys if key in tensor), b"")
    return (tag, struct.unpack(code, number)[0]) if len(number) == struct.calcsize(code) else None


def _message(data: bytes) -> dict[int, bytes]:
    return {key: data[start:end] for key, start, end in _fields(data, 0, len(data))}


def _fields(data: Bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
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
