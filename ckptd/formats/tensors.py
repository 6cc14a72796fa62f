"""Describes tensors by where their bytes lie in a file, without loading their values."""

import functools
import math
from pathlib import Path

from msgspec import Struct

from ckptd.formats.dtypes import DType

Shape = tuple[int, ...]


class Record(Struct, eq=False):
    """A range of bytes in a file. It is mutable because a pickle names it before its offset is known."""

    name: str
    size: int
    path: Path
    offset: int = 0
    crc: int | None = None
    deflated_size: int | None = None
    big_endian: bool = False


class Tensor(Struct, frozen=True, eq=False):
    """A strided view of a record. `start` counts bytes and `stride` counts items."""

    dtype: DType
    shape: Shape
    stride: Shape
    record: Record
    start: int = 0
    negated: bool = False
    conjugated: bool = False

    @property
    def span(self) -> int:
        """The number of bytes from the first item to the end of the last."""
        return _items_spanned(self.shape, self.stride) * self.dtype.size

    @property
    def has_gaps(self) -> bool:
        """Whether the span may hold items that are not this tensor's."""
        covered = 1
        for step, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size > 1 and step > covered:
                return True
            covered += (size - 1) * step
        return False


class ShardedTensor(Struct, frozen=True, eq=False):
    """A tensor that ranks saved in pieces. They cover `grid`, which is `shape` or its flattened form."""

    dtype: DType
    shape: Shape
    grid: Shape
    pieces: tuple[tuple[Shape, Tensor], ...]


class OpaqueTensor(Struct, frozen=True, eq=False):
    """A tensor whose parts can be verified, but which cannot be exported. `what` describes it in errors."""

    what: str
    parts: tuple[Tensor, ...] = ()
    has_no_data: bool = False


AnyTensor = Tensor | ShardedTensor | OpaqueTensor


class Contents(Struct, frozen=True):
    """A parsed file. `tree` is what loading it would give, with the types above in place of tensors."""

    format: str
    tree: object
    records: list[Record] = []
    metadata: dict[str, str] = {}
    # What it holds, where that shows though the tensors themselves cannot be read.
    has_opaque_weights: bool = False
    has_opaque_optimizer: bool = False
    exportable: dict[str, AnyTensor] = {}  # those weights, for an export alone


@functools.lru_cache(maxsize=4096)
def _items_spanned(shape: Shape, stride: Shape) -> int:
    last = sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return 0 if 0 in shape else last + 1


def row_major(shape: Shape) -> Shape:
    """Return the strides, in items, of a contiguous tensor of this shape."""
    stride = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        stride[axis - 1] = stride[axis] * shape[axis]
    return tuple(stride)


def parts_of(tensor: AnyTensor) -> tuple[Tensor, ...]:
    """Return the plain tensors that hold a tensor's values."""
    if isinstance(tensor, Tensor):
        return (tensor,)
    if isinstance(tensor, OpaqueTensor):
        return tensor.parts
    return tuple(piece for _, piece in tensor.pieces)


def item_count(tensor: AnyTensor) -> int:
    """Return how many values the file holds for it."""
    shapes = [part.shape for part in tensor.parts] if isinstance(tensor, OpaqueTensor) else [tensor.shape]
    return sum(map(math.prod, shapes))


def is_empty(tensor: AnyTensor) -> bool:
    """Return True if the tensor is known to have no values."""
    return tensor.has_no_data if isinstance(tensor, OpaqueTensor) else 0 in tensor.shape


def byte_count(tensor: Tensor | ShardedTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.size
