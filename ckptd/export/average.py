"""The mean of the same weights in several checkpoints."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct

from ckptd.errors import UsageError
from ckptd.export.floats import FLOATS, values_of
from ckptd.formats.arrays import Array, TensorReader
from ckptd.formats.dtypes import DType
from ckptd.formats.tensors import Shape, ShardedTensor, Tensor
from ckptd.units import format_list

Stored = Tensor | ShardedTensor

_QUANTIZED = re.compile(r"weight(_packed)?$|\.quant_state\.")


class Mean(Struct, frozen=True, eq=False):
    """A tensor whose values are the mean of those of `members`."""

    dtype: DType
    shape: Shape
    members: tuple[Stored, ...]

    def values(self, reader: TensorReader, start: int, stop: int) -> Array:
        """Return a range of its items, summed in float64."""
        total = np.zeros(stop - start)
        with np.errstate(invalid="ignore"):
            for member in self.members:
                total += values_of(reader.read(member, start, stop), member.dtype)
        total /= len(self.members)
        return total


def mean_of(newest_first: Sequence[tuple[str, Mapping[str, Stored]]]) -> dict[str, Stored | Mean]:
    """Return the mean of each float tensor, and the newest of any other. Each save comes with its name.

    Raises UsageError if the saves do not match.
    """
    (newest, tensors), *others = newest_first
    for other, theirs in others:
        if only_one := sorted(tensors.keys() ^ theirs.keys()):
            raise UsageError(f"only one of {newest} and {other} has {format_list(only_one, 3)}")
        for name, tensor in tensors.items():
            if (own := _describe(tensor)) != (their := _describe(theirs[name])):
                raise UsageError(f"{name} is {own} in {newest}, but {their} in {other}")
    result: dict[str, Stored | Mean] = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.dtype.name in FLOATS:
            result[name] = Mean(
                tensor.dtype, tensor.shape, tuple(weights[name] for _, weights in newest_first)
            )
        elif tensor.dtype.name.startswith(("float", "complex")) or _QUANTIZED.search(name):
            raise UsageError(
                f"{name} is {tensor.dtype.name}; quantized or complex weights cannot be averaged"
            )
    return result


def _describe(tensor: Stored) -> str:
    return f"{tensor.dtype.name} {list(tensor.shape)}"
