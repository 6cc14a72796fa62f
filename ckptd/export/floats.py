"""Turns a tensor's bytes into numbers, and numbers into the bytes of another float dtype."""

import numpy as np

from ckptd.errors import UsageError
from ckptd.formats import dtypes
from ckptd.formats.arrays import Array
from ckptd.formats.dtypes import DType

FLOATS = ("float64", "float32", "float16", "bfloat16")


def has_numbers(dtype: DType) -> bool:
    """Whether `values_of` can read it as real numbers."""
    return dtype.name in FLOATS or (dtype in dtypes.BY_NUMPY.values() and dtype.floats == 1)


def cast(name: str, values: Array, target: DType) -> Array:
    """Return the bytes of floats in another dtype. Raises UsageError if a finite value overflows."""
    if target.name == "float64":
        return values.astype(np.float64).view(np.uint8)
    with np.errstate(over="ignore", invalid="ignore"):
        single = values.astype(np.float32, copy=False)  # torch too rounds twice
        result: Array = (
            _to_bfloat16(single) if target.name == "bfloat16" else single.astype(target.name, copy=False)
        )
    is_finite = np.isfinite(values_of(result, target))
    if not is_finite.all() and (lost := values[np.isfinite(values) & ~is_finite]).size:
        raise UsageError(
            f"{name} holds {float(lost[0]):g}, which overflows {target.name}; choose a wider --dtype"
        )
    return result.view(np.uint8)


def values_of(raw: Array, dtype: DType) -> Array:
    """Return raw bytes as numbers, with bfloat16 widened to float32.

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
