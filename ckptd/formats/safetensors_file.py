"""Reads a safetensors file: a length, a JSON header, and data that the header must cover exactly."""

import json
import math
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ckptd.formats import dtypes, limits
from ckptd.formats.defects import Malformed, OverLimit, Truncated, Unsupported
from ckptd.formats.tensors import AnyTensor, Contents, OpaqueTensor, Record, Tensor, row_major
from ckptd.formats.torch_pickle import checked_shape
from ckptd.formats.window import Window, read_at

_SUB_BYTE_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


def read_safetensors(path: Path, window: Window) -> Contents:
    """Parse a safetensors file, and check the outcome against the safetensors library.

    Trainers load the file with that library, so it counts as unsupported wherever the two disagree.
    """
    try:
        contents = _parse(path, window)
    except Malformed as defect:
        if _library_error(path):
            raise
        raise Unsupported(f"opens in the safetensors library, but {defect}") from None
    if refusal := _library_error(path):
        raise Unsupported(f"is refused by the safetensors library: {refusal}")
    return contents


def _library_error(path: Path) -> str | None:
    """Return the error with which the safetensors library refuses the file, or None if it opens it."""
    try:
        with safe_open(path, "numpy", backend="pread"):
            return None
    except SafetensorError as error:
        return str(error)


def _parse(path: Path, window: Window) -> Contents:
    header_bytes = int.from_bytes(read_at(window.fd, 0, 8), "little")
    data_start = 8 + header_bytes
    if data_start > window.size:
        raise Truncated(f"is cut short: {window.size} bytes, and its header alone needs {data_start}")
    if header_bytes > limits.SAFETENSORS_HEADER_BYTES:
        raise OverLimit(
            f"has a header of {header_bytes} bytes; the limit is {limits.SAFETENSORS_HEADER_BYTES}"
        )
    tensors: dict[str, AnyTensor] = {}
    records = []
    try:
        header = json.loads(read_at(window.fd, 8, header_bytes).decode())
        metadata = header.pop("__metadata__", None) or {}
        if not all(type(value) is str for value in metadata.values()):
            raise Malformed("its header has metadata that is not text")
        for name, entry in header.items():
            begin, end = checked_shape(entry["data_offsets"])
            records.append(Record(name, end - begin, path, data_start + begin))
            tensors[name] = _tensor(entry, records[-1])
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise Malformed(f"its header is damaged ({error})") from None

    position = data_start
    for record in sorted(records, key=lambda record: (record.offset, record.size)):
        if record.offset != position:
            raise Malformed(f"its header leaves a gap or an overlap before {record.name}")
        position += record.size
    if position > window.size:
        raise Truncated(f"is cut short: it has {window.size} bytes and needs {position}")
    if position < window.size:
        raise Malformed(f"has {window.size - position} bytes after its last tensor")
    if "DCP_SHARDING_INFO" in metadata:
        what = "one rank's slice of a tensor"
        tensors = {
            name: OpaqueTensor(what, (t,)) if isinstance(t, Tensor) else t for name, t in tensors.items()
        }
    return Contents("safetensors", tensors, records, metadata)


def _tensor(entry: dict[str, Any], record: Record) -> AnyTensor:
    code, shape = entry["dtype"], checked_shape(entry["shape"])
    dtype = dtypes.BY_SAFETENSORS.get(code)
    bits = _SUB_BYTE_BITS.get(code) or (dtype.size * 8 if dtype else None)
    if bits is None:
        raise Unsupported(f"{record.name} has the unknown dtype {code}")
    if math.prod(shape) * bits != record.size * 8:
        raise Malformed(f"the shape of {record.name} does not match its {record.size} bytes")
    if dtype is None or (code == "F4" and (not shape or shape[-1] % 2)):
        return OpaqueTensor(f"a tensor of {code}, which torch has no dtype for")
    if code == "F4":  # torch counts pairs
        shape = (*shape[:-1], shape[-1] // 2)
    return Tensor(dtype, shape, row_major(shape), record)
