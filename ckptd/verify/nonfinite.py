"""Counts NaN and Inf in raw bytes, and decides in which tensors they mean damage."""

import math
import re

import numpy as np

from ckptd.formats.dtypes import DType
from ckptd.formats.tensors import AnyTensor, OpaqueTensor

# Causal masks, quantization observers and running extremes start out infinite.
_MAY_BE_INFINITE = re.compile(r"(mask|masked_bias|(min|max)_val(ue)?s?)$", re.IGNORECASE)
_PARAMETER = re.compile(r"weight|bias|kernel", re.IGNORECASE)
_PLACEHOLDER_ITEMS = 16
_INTEGERS = {
    (size, order == ">"): (np.dtype(f"{order}u{size}"), np.dtype(f"{order}i{size}"))
    for size in (1, 2, 4, 8)
    for order in "<>"
}


def scan_floats(data: memoryview, dtype: DType, big_endian: bool = False) -> tuple[int, int, int]:
    """Return the counts of NaN and of Inf, and the bits of the largest magnitude if all is finite.

    Finite data costs two integer maximums.
    """
    unsigned, signed = _INTEGERS[dtype.word, big_endian]
    bits = np.frombuffer(data, unsigned)
    if dtype.nan_from is None:
        return int(np.count_nonzero(bits == dtype.nan_byte)), 0, 0
    lowest, sign = dtype.inf or dtype.nan_from, 1 << (8 * dtype.word - 1)
    if not len(bits):
        return 0, 0, 0
    # As unsigned integers the largest is the most negative float, and as signed ones the most positive.
    # A call of `argmax` costs a sixth of what one of `max` does, which counts for small tensors.
    as_signed = bits.view(signed)
    peak = max(bits.item(bits.argmax()) & (sign - 1), as_signed.item(as_signed.argmax()))
    if peak < lowest:
        return 0, 0, peak
    magnitude = bits & bits.dtype.type(sign - 1)
    nan = int(np.count_nonzero(magnitude >= bits.dtype.type(dtype.nan_from)))
    return nan, int(np.count_nonzero(magnitude >= bits.dtype.type(lowest))) - nan, 0


def packed_names(weights: dict[str, AnyTensor]) -> set[str]:
    """Return the names of bitsandbytes' 4-bit weights, in whose float dtype any bit pattern is valid."""
    return {
        name.partition(".quant_state.bitsandbytes__")[0]
        for name in weights
        if ".quant_state.bitsandbytes__" in name
    }


def is_certain(name: str, tensor: AnyTensor, nan: int) -> bool | None:
    """Decide whether the NaN or Inf in a weight means damage.

    Return True if it always does, False if it does only when the weight was finite in the last good
    checkpoint, and None if it never does.
    """
    if not nan:
        return None if _MAY_BE_INFINITE.search(name) else False
    if isinstance(tensor, OpaqueTensor):
        return True
    items = math.prod(tensor.shape)
    # Small all-NaN buffers stand for "not calibrated yet".
    is_small_and_all_nan = items <= _PLACEHOLDER_ITEMS and nan == items
    is_parameter = _PARAMETER.search(name.rpartition(".")[2]) is not None
    return is_parameter or not is_small_and_all_nan
