"""Reads a tensor's bytes in row-major, little-endian order, in blocks of bounded size."""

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
_STRIDED_BLOCK_BYTES = 24 << 20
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
        for start, stop in ranges_of(tensor):
            yield self.read(tensor, start, stop)

    def read(self, tensor: Tensor | ShardedTensor, start: int, stop: int) -> Array:
        """Return the bytes of a range of the flattened tensor's items. The next read overwrites them."""
        item, (grid, pieces) = tensor.dtype.size, grid_and_pieces(tensor)
        if (size := (stop - start) * item) > len(self._block):
            self._block = np.frombuffer(page_aligned(max(size, _BLOCK_BYTES)), np.uint8)
        free = self._block[:size].view(_raw_dtype(item))
        for corner, shape in _boxes(grid, start, stop):
            box, free = free[: math.prod(shape)].reshape(shape), free[math.prod(shape) :]
            for origin, piece in pieces:
                self._copy_overlap(piece, origin, box, corner)
        return self._block[:size]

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
        if target.flags.c_contiguous and is_row_major(shape, stride, item):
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
            window.read_spans(self._scratch[: shape[axis] * slice_span].data, start, slice_span, stride[axis])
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


def is_row_major(shape: Shape, stride: Shape, item: int = 1) -> bool:
    steps = zip(shape, stride, row_major(shape), strict=True)
    return all(size == 1 or step == expected * item for size, step, expected in steps)


def ranges_of(tensor: Tensor | ShardedTensor, smaller_by: int = 1) -> Iterator[tuple[int, int]]:
    """Split the flattened tensor into the ranges of items to read at a time: whole rows, if they fit."""
    grid, pieces = grid_and_pieces(tensor)
    is_plain = all(is_row_major(piece.shape, piece.stride) for _, piece in pieces)
    most = (_BLOCK_BYTES if is_plain else _STRIDED_BLOCK_BYTES) // tensor.dtype.size // smaller_by
    if count := math.prod(grid):
        row = next((step for step in row_major(grid) if step <= most), 1)
        step = most // row * row
        yield from ((start, min(start + step, count)) for start in range(0, count, step))


def grid_and_pieces(tensor: Tensor | ShardedTensor) -> tuple[Shape, tuple[tuple[Shape, Tensor], ...]]:
    if isinstance(tensor, Tensor):
        return tensor.shape, (((0,) * len(tensor.shape), tensor),)
    return tensor.grid, tensor.pieces


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Split a range of a flattened shape into the fewest boxes. Yield each corner and shape, in order."""
    if start == 0 and stop == math.prod(shape):
        yield (0,) * len(shape), shape
        return
    steps = row_major(shape)
    while start < stop:
        corner = tuple(start // step % size for size, step in zip(shape, steps, strict=True))
        axis = next(axis for axis, step in enumerate(steps) if start % step == 0 and step <= stop - start)
        rows = min((stop - start) // steps[axis], shape[axis] - corner[axis])
        yield corner, (*(1,) * axis, rows, *shape[axis + 1 :])
        start += rows * steps[axis]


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
