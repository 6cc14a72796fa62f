"""Reads tensors in ranges, to describe the values of one or the difference between two."""

import math
from typing import NamedTuple

import numpy as np

from ckptd.export.average import Stored
from ckptd.export.floats import has_numbers, values_of
from ckptd.formats.arrays import Array, TensorReader, ranges_of
from ckptd.verify.nonfinite import scan_floats
from ckptd.verify.sweep import Progress

# float64 takes several times the memory of the stored values.
_SMALLER_BY = 4


class Statistics(NamedTuple):
    """Figures of a tensor's finite values, and the count of the others."""

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    nonfinite: int = 0


class Difference(NamedTuple):
    """How two tensors differ. The sizes are None where they are not finite, or the dtype has no numbers."""

    differing: int
    max_abs: float | None
    relative: float | None


def statistics_of(tensor: Stored, reader: TensorReader, progress: Progress) -> Statistics:
    count, nonfinite, low, high, mean, squares = 0, 0, math.inf, -math.inf, 0.0, 0.0
    for start, stop in ranges_of(tensor, _SMALLER_BY):
        raw = reader.read(tensor, start, stop)
        progress(len(raw))
        bad = sum(scan_floats(raw.data, tensor.dtype)[:2]) if tensor.dtype.can_be_nonfinite else 0
        nonfinite += bad
        if not has_numbers(tensor.dtype) or bad == stop - start:
            continue
        with np.errstate(over="ignore", invalid="ignore"):
            values = values_of(raw, tensor.dtype).astype(np.float64)
            values = values[np.isfinite(values)] if bad else values
            low, high = min(low, float(values.min())), max(high, float(values.max()))
            # Chan's update, since a sum of squares loses a small spread around a large mean.
            shift, share = float(values.mean()) - mean, len(values) / (count + len(values))
            squares += float(values.var()) * len(values) + shift * shift * count * share
            mean, count = mean + shift * share, count + len(values)
    if not count:
        return Statistics(nonfinite=nonfinite)
    return Statistics(low, high, _if_finite(mean), _if_finite(math.sqrt(squares / count)), nonfinite)


def difference_of(
    before: Stored, after: Stored, readers: tuple[TensorReader, TensorReader], progress: Progress
) -> Difference:
    """Compare two tensors of one shape by value, so a wider dtype alone is no difference."""
    is_numeric = has_numbers(before.dtype) and has_numbers(after.dtype)
    if not is_numeric and before.dtype is not after.dtype:
        return Difference(math.prod(after.shape), None, None)
    differing, largest, moved, norm = 0, 0.0, 0.0, 0.0
    for start, stop in ranges_of(after, _SMALLER_BY):
        old, new = readers[0].read(before, start, stop), readers[1].read(after, start, stop)
        progress(len(new))
        if not is_numeric:
            differing += int((old != new).reshape(stop - start, -1).any(axis=1).sum())
            continue
        old, new = values_of(old, before.dtype), values_of(new, after.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            norm += _sum_of_squares(old[np.isfinite(old)])
            if (differs := (old != new) & ((old == old) | (new == new))).any():
                steps = np.abs(np.subtract(new, old, dtype=np.float64, where=differs, out=np.zeros(len(new))))
                differing += int(differs.sum())
                largest, moved = float(np.maximum(largest, steps.max())), moved + _sum_of_squares(steps)
    if not is_numeric:
        return Difference(differing, None, None)
    relative = math.sqrt(moved / norm) if norm else math.inf if differing else 0.0
    return Difference(differing, _if_finite(largest), _if_finite(relative))


def _sum_of_squares(values: Array) -> float:
    return float(np.einsum("i,i", values, values, dtype=np.float64))


def _if_finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
