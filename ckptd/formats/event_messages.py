"""Decodes the `Event` protocol buffers of a TensorBoard log, as far as scalars and restarts need."""

import struct
from typing import NamedTuple

from ckptd.formats import limits
from ckptd.formats.protobuf import Bytes, fields, message, varint

_WALL_TIME, _STEP, _SUMMARY, _SESSION_LOG = 0x09, 0x10, 0x2A, 0x3A  # in Event
_VALUE = 0x0A  # in Summary
_TAG, _SIMPLE_VALUE, _TENSOR, _METADATA = 0x0A, 0x15, 0x42, 0x4A  # in Summary.Value
_DTYPE, _SHAPE = 0x08, 0x12  # in TensorProto
# By dtype: how to unpack it, and the fields that may hold it, as raw content, packed or unpacked.
_FLOATS = {b"\x01": ("<f", (0x22, 0x2A, 0x2D)), b"\x02": ("<d", (0x22, 0x32, 0x31))}
_PLUGIN = _PLUGIN_NAME = 0x0A  # in SummaryMetadata and its PluginData
_STATUS, _START = 0x08, b"\x01"  # in SessionLog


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
    for key, start, end in fields(data, 0, len(data)):
        if key == _WALL_TIME:
            (time,) = struct.unpack("<d", data[start:end])
        elif key == _STEP:
            step = varint(data[start:end], 0)[0]
        elif key == _SESSION_LOG and end - start <= limits.EVENT_VALUE_BYTES:
            is_restart = message(data[start:end]).get(_STATUS) == _START
        elif key == _SUMMARY:
            for inner, first, last in fields(data, start, end):
                is_small = inner == _VALUE and last - first <= limits.EVENT_VALUE_BYTES
                if is_small and len(scalars) <= limits.LOG_TAGS and (scalar := _scalar(data[first:last])):
                    scalars.append(scalar)
    return Event(time, step, scalars, is_restart)


def _scalar(data: bytes) -> tuple[str, float] | None:
    value = message(data)
    tag = value.get(_TAG, b"").decode("utf-8", "replace")
    if _SIMPLE_VALUE in value:
        return tag, struct.unpack("<f", value[_SIMPLE_VALUE])[0]
    # Some writers name the plugin only in a tag's first value.
    plugin = message(message(value.get(_METADATA, b"")).get(_PLUGIN, b"")).get(_PLUGIN_NAME, b"scalars")
    if _TENSOR not in value or plugin != b"scalars":
        return None
    tensor = message(value[_TENSOR])
    if tensor.get(_SHAPE) or tensor.get(_DTYPE) not in _FLOATS:
        return None
    code, keys = _FLOATS[tensor[_DTYPE]]
    number = next((tensor[key] for key in keys if key in tensor), b"")
    return (tag, struct.unpack(code, number)[0]) if len(number) == struct.calcsize(code) else None
