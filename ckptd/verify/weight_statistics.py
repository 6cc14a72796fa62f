"""Takes a small, fixed sample of a checkpoint's weights, and sums up the peaks that a sweep has found."""

import math
import os
import re
import struct
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import cycle, groupby, islice
from typing import NamedTuple

from ckptd.formats.dtypes import DType
from ckptd.formats.tensors import AnyTensor, OpaqueTensor, Shape, Tensor, parts_of
from ckptd.formats.window import opened, read_at
from ckptd.model.health import SAMPLE_ITEMS, Peak, Sample

_MOST_TENSORS = 64
_MOST_KINDS = 8
# Items are read in runs, since each read of a cold file costs the same whatever its length.
_RUN_ITEMS = 8
_CODES = {"float64": "d", "float32": "f", "float16": "e", "bfloat16": "f"}
_LARGEST_FLOAT32 = 3.4e38
_NOT_TRAINED = re.compile(
    r"mask|rotary|freqs|(cos|sin)_cached|queue|_scale(_inv)?$|attn\.bias$", re.IGNORECASE
)


class NamedTensor(NamedTuple):
    """A weight or an optimizer moment, with the file that holds it."""

    name: str
    file: str
    tensor: AnyTensor
    is_moment: bool


def take_sample(tensors: Iterable[NamedTensor]) -> Sample | None:
    """Return None if there are no matrices of floats. Raises a `Defect` or OSError."""
    # There may be very many, so the closer look comes after the choice.
    weights = [named for named in tensors if not named.is_moment and len(shape_of(named.tensor)) > 1]
    count = min(len(weights), _MOST_TENSORS)
    spread = (weights[index * len(weights) // count] for index in range(count))
    chosen: dict[str, Sequence[Tensor]] = {}
    seen: Counter[str] = Counter()
    for name, _, tensor, _ in spread:
        if _is_a_matrix(name, tensor) and all(map(can_be_sampled, parts_of(tensor))):
            # Two models in one save may name their tensors alike, and their files' names hold the step.
            seen[name] += 1
            chosen[name if seen[name] == 1 else f"{name} of model {seen[name]}"] = parts_of(tensor)
    if not chosen:
        return None
    shapes = {name: [(p.shape, p.stride, p.dtype.name) for p in parts] for name, parts in chosen.items()}
    return Sample(
        layout=f"{zlib.crc32(ascii(shapes).encode()):08x}",
        names=tuple(chosen),
        values=b"".join(map(_sample_of, chosen.values())),
    )


def _sample_of(parts: Sequence[Tensor]) -> bytes:
    items: list[float] = []
    for path, runs in groupby(_runs_of(parts), key=lambda run: run[0].record.path):
        with opened(path) as fd:
            if hasattr(os, "posix_fadvise"):  # reading ahead would fetch far more than the sample
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
            for part, first, length in runs:
                start = part.record.offset + part.start + first * part.dtype.size
                items += _floats(read_at(fd, start, length * part.dtype.size), part.dtype)
    # NaN has a verdict of its own, and a tensor with few items repeats them.
    finite = [item if abs(item) < _LARGEST_FLOAT32 else 0.0 for item in items]
    return struct.pack(f"<{SAMPLE_ITEMS}f", *islice(cycle(finite), SAMPLE_ITEMS))


def shape_of(tensor: AnyTensor) -> Shape:
    if isinstance(tensor, OpaqueTensor):
        return tensor.parts[0].shape if tensor.parts else ()
    return tensor.shape


def _is_a_matrix(name: str, tensor: AnyTensor) -> bool:
    shape = shape_of(tensor)
    is_filled = len(shape) > 1 and 0 not in shape and any(part.span for part in parts_of(tensor))
    return is_filled and not _NOT_TRAINED.search(name)


def can_be_sampled(part: Tensor) -> bool:
    record = part.record
    return (
        part.dtype.name in _CODES
        and record.deflated_size is None
        and not (record.big_endian or part.has_gaps)
    )


def _runs_of(parts: Sequence[Tensor]) -> Iterator[tuple[Tensor, int, int]]:
    """Yield the piece, first item and length of each run. They are spread evenly over all the pieces."""
    lengths = [part.span // part.dtype.size for part in parts]
    total, runs = sum(lengths), SAMPLE_ITEMS // _RUN_ITEMS
    index = passed = 0
    for run in range(runs):
        # An uneven shift keeps the runs from all falling in the same columns.
        item = (run * total + total * (run * 7 % runs) // (2 * runs)) // runs
        while item >= passed + lengths[index]:
            index, passed = index + 1, passed + lengths[index]
        yield parts[index], item - passed, min(_RUN_ITEMS, passed + lengths[index] - item)


def _floats(data: bytes, dtype: DType) -> tuple[float, ...]:
    if dtype.name == "bfloat16":  # the upper half of a float32
        widened = bytearray(2 * len(data))
        widened[2::4], widened[3::4] = data[::2], data[1::2]
        data = bytes(widened)
    code = _CODES[dtype.name]
    return struct.unpack(f"<{len(data) // struct.calcsize(code)}{code}", data)


def peaks_of(tensors: Iterable[NamedTensor], magnitudes: Mapping[Tensor, int]) -> dict[str, Peak]:
    """Return the peak of the weight matrices, and of each kind of moment. `magnitudes` has floats' bits."""
    largest: dict[tuple[str, str], tuple[int, str, Tensor]] = {}
    for name, _, tensor, is_moment in tensors:
        kind = name.rpartition(".")[2] if is_moment else "weights"
        for part in parts_of(tensor):
            bits, key = magnitudes.get(part, 0), (kind, part.dtype.name)
            if bits <= largest.get(key, (0,))[0] or part.has_gaps:
                continue
            if key[1] in _CODES and (part.shape if is_moment else _is_a_matrix(name, tensor)):
                largest[key] = bits, name, part
    peaks: dict[str, Peak] = {}
    for (kind, _), (bits, name, part) in largest.items():
        (value,) = _floats(bits.to_bytes(part.dtype.size, "little"), part.dtype)
        # Moments that are named after their parameters would make as many kinds as there are of those.
        kind = kind if kind == "weights" or len(largest) <= _MOST_KINDS else "moments"
        if math.isfinite(value) and (kind not in peaks or value > peaks[kind].value):
            peaks[kind] = Peak(value, name)
    return peaks
