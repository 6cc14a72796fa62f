"""Writes safetensors files as a stream. The library's own writer needs every tensor in memory at once."""

import json
import math
import os
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from ckptd.errors import CkptdError, UsageError
from ckptd.formats.arrays import Array, TensorReader
from ckptd.formats.dtypes import DType
from ckptd.formats.tensors import ShardedTensor, Tensor
from ckptd.verify.page_cache import WriteBehind
from ckptd.verify.sweep import Progress

TensorEntry = tuple[Tensor | ShardedTensor, DType]  # a tensor, and the dtype to write it in

FLOATS = ("float64", "float32", "float16", "bfloat16")
_CAST_BYTES = 1 << 20


def entry_bytes(entry: TensorEntry) -> int:
    return math.prod(entry[0].shape) * entry[1].size


def write_safetensors(path: Path, entries: dict[str, TensorEntry], mode: int, progress: Progress) -> None:
    """Write and sync a new file, and check that the safetensors library opens it."""
    # Wider dtypes first, after a header padded to 8 bytes, keeps every tensor aligned.
    names = sorted(entries, key=lambda name: -entries[name][1].size)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor, dtype = entries[name]
        shape = [*tensor.shape[:-1], 2 * tensor.shape[-1]] if dtype.safetensors == "F4" else tensor.shape
        end = offset + entry_bytes(entries[name])
        header[name] = {"dtype": dtype.safetensors, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    with (
        open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file,
        TensorReader() as reader,
    ):
        behind = WriteBehind(file)
        behind.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            tensor, dtype = entries[name]
            for block in reader.blocks(tensor):
                if dtype is tensor.dtype:
                    progress(behind.write(block.data))
                    continue
                for start in range(0, len(block), _CAST_BYTES):
                    cast = _cast(name, block[start : start + _CAST_BYTES], tensor.dtype, dtype)
                    progress(behind.write(cast.data))
        behind.sync()
    _reopen(path, names)


def _cast(name: str, block: Array, source: DType, target: DType) -> Array:
    """Return a block's bytes in another float dtype. Raises UsageError if a finite value overflows."""
    values = _values(block, source)
    with np.errstate(over="ignore", invalid="ignore"):
        single = values.astype(np.float32, copy=False)  # torch too rounds twice
        cast: Array = (
            _to_bfloat16(single) if target.name == "bfloat16" else single.astype(target.name, copy=False)
        )
    is_finite = np.isfinite(_values(cast, target))
    if not is_finite.all() and (lost := values[np.isfinite(values) & ~is_finite]).size:
        raise UsageError(
            f"{name} holds {float(lost[0]):g}, which overflows {target.name}; choose a wider --dtype"
        )
    return cast.view(np.uint8)


def _values(raw: Array, dtype: DType) -> Array:
    """Return raw bytes as floats, with bfloat16 widened to float32.

    NumPy has no bfloat16, and the library that adds it takes over a second to import.
    """
    if dtype.name != "bfloat16":
        return raw.view(dtype.name)
    return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _to_bfloat16(single: Array) -> Array:
    """Return the bits of float32 values as bfloat16, rounded to the nearest and on a tie to even."""
    bits = single.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(single), 0x7FC0, rounded).astype(np.uint16)


def _reopen(path: Path, names: list[str]) -> None:
    try:
        with safe_open(path, "numpy", backend="pread") as file:
            found = file.keys()
    except SafetensorError as error:
        raise CkptdError(f"the safetensors library refuses the export: {error}") from None
    if sorted(found) != sorted(names):
        raise CkptdError("the export does not list the tensors that were written to it")
