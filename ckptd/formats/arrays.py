"""Reads a tensor's bytes in row-major, little-endian order, in blocks of bounded size."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptd.formats.tensors import Record, Shape, ShardedTensor, Tensor, row_major
from ckptd.formats.window import Window, opened, page_aligned, window_on

_BLOCK_BYTES = 2 << 20
# A transposed block costs one read for each of its columns, so it pays to make it large.
_STRIDED_BLOCK_BYTES = 48 << 20
_SCRATCH_BYTES = 2 << 20
# Reading through a gap this short is cheaper than another system call.
_CHEAP_GAP_BYTES = 16 << 10
_OPEN_FILES = 64

Array = NDArray[Any]


class TensorReader(ExitStack):
    """Reads tensors of any strides, and keeps their files open from one tensor to the next."""

    def __init__(self) -> None:
        super().__init__()
        self._fds: dict[Path, int] = {}
        self._last: tuple[Record, Window] | None = None
        self._block = np.empty(0, np.uint8)
        self._scratch = np.frombuffer(page_aligned(_SCRATCH_BYTES), np.uint8)

    def blocks(self, tensor: Tensor | ShardedTensor) -> Iterator[Array]:
        """Yield the tensor's bytes as flat arrays. Each is overwritten when the next one is read."""
        item = tensor.dtype.size
        pieces: tuple[tuple[Shape, Tensor], ...]
        if isinstance(tensor, Tensor):
            origin = (0,) * len(tensor.shape)
            grid, pieces = tensor.shape, ((origin, tensor),)
        else:
            grid, pieces = tensor.grid, tensor.pieces
        plain = all(_is_row_major(piece.shape, piece.stride) for _, piece in pieces)
        for corner, shape in _boxes(grid, (_BLOCK_BYTES if plain else _STRIDED_BLOCK_BYTES) // item):
            size = math.prod(shape) * item
            if size > len(self._block):
                self._block = np.frombuffer(page_aligned(size), np.uint8)
            block = self._block[:size].view(_raw_dtype(item)).reshape(shape)
            for origin, piece in pieces:
                self._copy_overlap(piece, origin, block, corner)
            yield self._block[:size]

    def _copy_overlap(self, piece: Tensor, origin: Shape, block: Array, corner: Shape) -> None:
        """Copy the items that `piece`, which starts at `origin`, shares with `block`, at `corner`."""
        start = piece.start
        where: list[Any] = []
        for axis in range(block.ndim):
            low = max(origin[axis], corner[axis])
            high = min(origin[axis] + piece.shape[axis], corner[axis] + block.shape[axis])
            if low >= high:
                return
            start += (low - origin[axis]) * piece.stride[axis] * piece.dtype.size
            where.append(slice(low - corner[axis], high - corner[axis]))
        target = block[(*where, ...)]
        stride = tuple(step * piece.dtype.size for step in piece.stride)
        self._gather(self._window(piece.record), start, stride, target)
        if piece.record.big_endian or piece.negated or piece.conjugated:
            _apply_flags(piece, target)

    def _gather(self, window: Window, start: int, stride: Shape, target: Array) -> None:
        """Fill `target` from the view at `start` whose strides are given in bytes."""
        item, shape = target.itemsize, target.shape
        if target.flags.c_contiguous and _is_row_major(shape, stride, item):
            window.seek(start)
            window.readinto(target.reshape(-1).view(np.uint8).data)
            return
        span = item + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        axis = max(range(target.ndim), key=lambda axis: stride[axis] if shape[axis] > 1 else -1)
        slice_span = span - (shape[axis] - 1) * stride[axis]
        far_apart = stride[axis] - slice_span > _CHEAP_GAP_BYTES
        if span <= _SCRATCH_BYTES and not far_apart:
            window.seek(start)
            window.readinto(self._scratch[:span].data)
        elif far_apart and shape[axis] * slice_span <= _SCRATCH_BYTES:
            scratch = self._scratch.data
            for index in range(shape[axis]):
                window.seek(start + index * stride[axis])
                window.readinto(scratch[index * slice_span : (index + 1) * slice_span])
            stride = (*stride[:axis], slice_span, *stride[axis + 1 :])
        else:
            half = shape[axis] // 2
            first, second = np.split(target, [half], axis)
            self._gather(window, start, stride, first)
            self._gather(window, start + half * stride[axis], stride, second)
            return
        strides = [step if size > 1 else 0 for size, step in zip(shape, stride, strict=True)]
        target[...] = np.ndarray(shape, target.dtype, self._scratch, 0, strides)

    def _window(self, record: Record) -> Window:
        if self._last is None or self._last[0] is not record:
            if record.path not in self._fds:
                if len(self._fds) == _OPEN_FILES:
                    self._fds.clear()
                    self.close()
                self._fds[record.path] = self.enter_context(opened(record.path))
            self._last = record, window_on(self._fds[record.path], record)
        return self._last[1]


def _raw_dtype(item: int) -> np.dtype[Any]:
    return np.dtype(f"<u{item}" if item <= 8 else f"V{item}")


def _is_row_major(shape: Shape, stride: Shape, item: int = 1) -> bool:
    steps = zip(shape, stride, row_major(shape), strict=True)
    return all(size == 1 or step == expected * item for size, step, expected in steps)


def _boxes(shape: Shape, most: int) -> Iterator[tuple[Shape, Shape]]:
    """Split a shape into boxes of at most `most` items. Yield each corner and shape, in row-major order."""
    if 0 in shape:
        return
    if math.prod(shape) <= most:
        yield (0,) * len(shape), shape
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    inner = shape[axis + 1 :]
    rows = most // math.prod(inner)
    for outer in itertools.product(*map(range, shape[:axis])):
        for row in range(0, shape[axis], rows):
            yield (*outer, row, *(0,) * len(inner)), (*(1,) * axis, min(rows, shape[axis] - row), *inner)


def _apply_flags(piece: Tensor, target: Array) -> None:
    """Apply the byte order, negation and conjugation in place. Torch saves the last two as flags."""
    dtype = piece.dtype
    words = np.array(target, order="C").reshape(-1).view(f"<u{dtype.word}").reshape(-1, dtype.floats)
    if piece.record.big_endian:
        words.byteswap(inplace=True)
    sign = words.dtype.type(1 << (8 * dtype.word - 1))
    if piece.negated and dtype.can_be_nonfinite:
        words ^= sign
    elif piece.negated:
        np.negative(words, out=words)
    if piece.conjugated and dtype.floats == 2:
        words[:, 1] ^= sign
    target[...] = words.reshape(-1).view(target.dtype).reshape(target.shape)
