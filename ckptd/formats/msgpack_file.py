"""Reads a msgpack file by its length fields, with the arrays that Flax stores in it.

The msgpack library would load every array into memory.
"""

import io
import math
import re
import struct
from pathlib import Path
from typing import Any

from ckptd.formats import dtypes, limits
from ckptd.formats.defects import OverLimit, Truncated, UnknownFormat
from ckptd.formats.tensors import AnyTensor, Contents, OpaqueTensor, Record, Tensor, row_major
from ckptd.formats.torch_pickle import checked_shape
from ckptd.formats.values import tensors_under
from ckptd.formats.window import Window

# A map whose first key is a short string.
_START = re.compile(rb"(?:[\x81-\x8f]|\xde..)([\xa1-\xbf])([ -~]+)", re.DOTALL)
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {0xCA + index: struct.Struct(f">{code}") for index, code in enumerate("fdBHIQbhiq")}
# For each type that has a length field: its kind, and the size of that field.
_SIZED = {
    0xC4: ("bytes", 1), 0xC5: ("bytes", 2), 0xC6: ("bytes", 4),
    0xC7: ("extension", 1), 0xC8: ("extension", 2), 0xC9: ("extension", 4),
    0xD9: ("text", 1), 0xDA: ("text", 2), 0xDB: ("text", 4),
    0xDC: ("list", 2), 0xDD: ("list", 4), 0xDE: ("map", 2), 0xDF: ("map", 4),
}  # fmt: skip
_FLAX_ARRAYS = (1, 3)


def starts_like_one(head: bytes) -> bool:
    match = _START.match(head)
    return match is not None and len(match[2]) >= match[1][0] & 0x1F


def read_msgpack(path: Path, window: Window) -> Contents:
    reader = _Reader(path, window)
    tree = reader.value(0)
    if reader.stream.tell() != window.size:
        raise UnknownFormat("starts like msgpack, but goes on after its first value")
    return Contents("msgpack", tree)


class _Reader:
    """Reads values one after another. A byte string becomes a `Record`, and is not loaded."""

    def __init__(self, path: Path, window: Window) -> None:
        self.path, self.size, self.stream = path, window.size, io.BufferedReader(window)
        self.values = 0

    def value(self, depth: int) -> Any:
        self.values += 1
        if depth > limits.NESTING or self.values > limits.PICKLE_OBJECTS:
            raise OverLimit(
                f"is nested over {limits.NESTING} deep, or has over {limits.PICKLE_OBJECTS} values"
            )
        code = self.take(1)[0]
        if code < 0x80 or code >= 0xE0:
            return code if code < 0x80 else code - 0x100
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code in _NUMBERS:
            return _NUMBERS[code].unpack(self.take(_NUMBERS[code].size))[0]
        kind, length = self.kind_and_length(code)
        if length > self.size - self.stream.tell():
            raise Truncated(f"is cut short: {self.size} bytes, and a value ends later")
        if kind == "map":
            return self.map(length, depth + 1)
        if kind == "list":
            return [self.value(depth + 1) for _ in range(length)]
        if kind == "extension":
            return self.extension(length, depth + 1)
        if kind == "text" and length <= limits.PICKLE_LINE:
            return self.take(length).decode("utf-8", "replace")
        return Record("an array", length, self.path, self.stream.seek(length, io.SEEK_CUR) - length)

    def kind_and_length(self, code: int) -> tuple[str, int]:
        if code in _SIZED:
            return _SIZED[code][0], int.from_bytes(self.take(_SIZED[code][1]), "big")
        if 0xD4 <= code <= 0xD8:
            return "extension", 1 << (code - 0xD4)
        if code < 0xA0:
            return "map" if code < 0x90 else "list", code & 0x0F
        if code < 0xC0:
            return "text", code & 0x1F
        raise UnknownFormat("starts like msgpack, but is none")

    def map(self, length: int, depth: int) -> object:
        pairs = ((self.value(depth), self.value(depth)) for _ in range(length))
        items = {key: item for key, item in pairs if type(key) in (str, int)}
        if "__msgpack_chunked_array__" in items:
            return OpaqueTensor(
                "an array that Flax has split in chunks", tensors_under(items, [limits.PATHS])
            )
        return items

    def extension(self, length: int, depth: int) -> AnyTensor | None:
        kind, end = self.take(1)[0], self.stream.tell() + length
        if end > self.size:
            raise Truncated(f"is cut short: it has {self.size} bytes and needs {end}")
        fields = self.value(depth) if kind in _FLAX_ARRAYS else None
        self.stream.seek(end)
        match fields:
            case [list() as sizes, str() as name, Record() as record]:
                shape, dtype = checked_shape(sizes), dtypes.BY_NAME.get(name)
                if dtype is None or math.prod(shape) * dtype.size != record.size:
                    return OpaqueTensor(f"an array of {name}, which ckptd cannot convert")
                return Tensor(dtype, shape, row_major(shape), record)
        return None

    def take(self, size: int) -> bytes:
        data = self.stream.read(size)
        if len(data) < size:
            raise Truncated(f"is cut short: {self.size} bytes, and a value ends later")
        return data
