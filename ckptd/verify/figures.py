"""Takes a small, fixed sample of a checkpoint's weights, and sums up the peaks that a sweep has found."""

import math
import os
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from ckptd.formats.dtypes import DType
from ckptd.formats.tensors import AnyTensor, OpaqueTensor, Tensor, parts_of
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

# A tensor's name, the tensor, and whether it is an optimizer moment.
Named = tuple[str, AnyTensor, bool]


def take_sample(tensors: Iterable[Named]) -> Sample | None:
    """Return None if there are no matrices of floats. Raises a `Defect` or OSError."""
    matrices = [
        (name, tensor) for name, tensor, is_moment in tensors if not is_moment and _is_a_matrix(name, tensor)
    ]
    count = min(len(matrices), _MOST_TENSORS)
    chosen = [matrices[index * len(matrices) // count] for index in range(count)]
    chosen = [(name, tensor) for name, tensor in chosen if all(map(_can_be_sampled, parts_of(tensor)))]
    if not chosen:
        return None
    values: list[float] = []
    with ExitStack() as stack:
        files: dict[Path, int] = {}
        for _, tensor in chosen:
            runs = list(_runs_of(parts_of(tensor)))
            items: list[float] = []
            for part, first, length in runs:
                if (path := part.record.path) not in files:
                    if len(files) == _MOST_TENSORS:
                        files.clear()
                        stack.close()
                    files[path] = stack.enter_context(opened(path))
                    os.posix_fadvise(files[path], 0, 0, os.POSIX_FADV_RANDOM)
                size = part.dtype.size
                items += _floats(
                    read_at(files[path], part.record.offset + part.start + first * size, length * size),
                    part.dtype,
                )
            values += (items * math.ceil(SAMPLE_ITEMS / len(items)))[:SAMPLE_ITEMS]
    shapes = [
        (name, [(part.shape, part.stride, part.dtype.name) for part in parts_of(t)]) for name, t in chosen
    ]
    limited = (
        max(-_LARGEST_FLOAT32, min(each, _LARGEST_FLOAT32)) if math.isfinite(each) else 0.0 for each in values
    )
    return Sample(
        layout=f"{zlib.crc32(ascii(shapes).encode()):08x}",
        names=tuple(name for name, _ in chosen),
        values=struct.pack(f"<{len(values)}f", *limited),
    )


def _is_a_matrix(name: str, tensor: AnyTensor) -> bool:
    parts = parts_of(tensor)
    if not parts or parts[0].dtype.name not in _CODES:
        return False
    shape = parts[0].shape if isinstance(tensor, OpaqueTensor) else tensor.shape
    return len(shape) > 1 and 0 not in shape and not _NOT_TRAINED.search(name)


def _can_be_sampled(part: Tensor) -> bool:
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


def peaks_of(tensors: Iterable[Named], magnitudes: Mapping[Tensor, int]) -> dict[str, Peak]:
    """Return the peak of the weight matrices, and of each kind of moment. `magnitudes` has floats' bits."""
    largest: dict[tuple[str, str], tuple[int, str, Tensor]] = {}
    for name, tensor, is_moment in tensors:
        kind = name.rpartition(".")[2].rpartition("/")[2] if is_moment else "weights"
        for part in parts_of(tensor):
            bits, key = magnitudes.get(part, 0), (kind, part.dtype.name)
            if bits <= largest.get(key, (0,))[0] or part.has_gaps:
                continue
            if (len(part.shape) > 0 and key[1] in _CODES) if is_moment else _is_a_matrix(name, tensor):
                largest[key] = bits, name, part
    peaks: dict[str, Peak] = {}
    for (kind, _), (bits, name, part) in largest.items():
        (value,) = _floats(bits.to_bytes(part.dtype.size, "little"), part.dtype)
        # Moments that are named after their parameters would make as many kinds as there are of those.
        kind = kind if kind == "weights" or len(largest) <= _MOST_KINDS else "moments"
        if math.isfinite(value) and (kind not in peaks or value > peaks[kind].value):
            peaks[kind] = Peak(value, name)
    return peaks
