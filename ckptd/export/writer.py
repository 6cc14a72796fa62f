"""Writes safetensors files as a stream. The library's own writer needs every tensor in memory at once."""

import itertools
import json
import math
import queue
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from ckptd.errors import CkptdError
from ckptd.export.average import Mean, Stored
from ckptd.export.copier import Copier
from ckptd.export.floats import cast, values_of
from ckptd.formats.arrays import Array, TensorReader, ranges_of
from ckptd.formats.dtypes import DType
from ckptd.formats.tensors import Tensor
from ckptd.layouts.access import create_file
from ckptd.model.access import Access
from ckptd.model.structs import replace
from ckptd.verify.executor import map_in_threads, thread_count
from ckptd.verify.page_cache import WriteBehind
from ckptd.verify.sweep import Progress

TensorEntry = tuple[Stored | Mean, DType]  # a tensor, and the dtype to write it in

# Few enough for the numbers to stay in the CPU's cache.
_COMPUTED_ITEMS = 1 << 17
_JOB_BYTES = 8 << 20
_MOST_THREADS = 4
_TILE_HEIGHT_BYTES, _TILE_COLUMNS = 6000, 4000


class _Part(NamedTuple):
    """A range of one tensor's items, and where in the file it goes."""

    name: str
    entry: TensorEntry
    start: int
    stop: int
    offset: int
    row_step: int = 0  # for a tile of a larger matrix, the bytes from one of its rows to the next


def entry_bytes(entry: TensorEntry) -> int:
    return math.prod(entry[0].shape) * entry[1].size


class SafetensorsFile(ExitStack):
    """A new file, whose tensors are copied in by a `Copier` or written by `finish`."""

    def __init__(
        self, path: Path, entries: dict[str, TensorEntry], metadata: Mapping[str, str], access: Access
    ) -> None:
        super().__init__()
        self._path, self._entries = path, entries
        header, self._offsets = _layout(entries, metadata)
        self._file = WriteBehind(self.enter_context(create_file(path, access)))
        self._header, self._left_to_copier = header, set[str]()

    def offer_to(self, copier: Copier) -> None:
        for name, (tensor, dtype) in self._entries.items():
            if isinstance(tensor, Mean) or dtype is not tensor.dtype:
                continue
            if copier.add(tensor, self._file, self._offsets[name]):
                self._left_to_copier.add(name)

    def finish(self, has_copier_finished: bool, progress: Progress) -> None:
        """Write the rest, check that the safetensors library opens the file, and sync it."""
        done = self._left_to_copier if has_copier_finished else set()
        jobs = _jobs(self._entries, {name: at for name, at in self._offsets.items() if name not in done})
        threads = min(thread_count(), _MOST_THREADS)
        readers: queue.SimpleQueue[TensorReader] = queue.SimpleQueue()

        def write(parts: list[_Part]) -> int:
            reader = readers.get()
            try:
                return sum(self._write(part, reader) for part in parts)
            finally:
                readers.put(reader)

        with ExitStack() as stack:
            for _ in range(threads):
                readers.put(stack.enter_context(TensorReader()))
            for size in stack.enter_context(closing(map_in_threads(write, jobs, threads))):
                progress(size)
        self._file.write_at(self._header, 0)
        # Opening it reads ahead, by megabytes on some disks, and the sync drops that from the cache too.
        _reopen(self._path, list(self._entries))
        self._file.sync()

    def _write(self, part: _Part, reader: TensorReader) -> int:
        if not part.row_step:
            return sum(self._file.write_at(data.data, at) for at, data in _bytes_of(part, reader))
        tile = part.entry[0]
        assert isinstance(tile, Tensor)
        rows = reader.read(tile, part.start, part.stop).reshape(tile.shape[0], -1)
        for index, row in enumerate(rows):
            self._file.write_at(row.data, part.offset + index * part.row_step, leaves_gaps=True)
        # Other threads may still be filling the band of tiles above this one.
        self._file.write_back_before(part.offset - 2 * len(rows) * part.row_step)
        return rows.size


def _layout(entries: dict[str, TensorEntry], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """Return the start of the file, and the offset of each tensor in the order in which they lie."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    offset, offsets = 0, {}
    # Wider dtypes first, after a header padded to 8 bytes, keeps every tensor aligned.
    for name in sorted(entries, key=lambda name: -entries[name][1].size):
        tensor, dtype = entries[name]
        shape = [*tensor.shape[:-1], 2 * tensor.shape[-1]] if dtype.safetensors == "F4" else tensor.shape
        offsets[name], end = offset, offset + entry_bytes(entries[name])
        header[name] = {"dtype": dtype.safetensors, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, {name: 8 + len(text) + at for name, at in offsets.items()}


def _jobs(entries: dict[str, TensorEntry], offsets: dict[str, int]) -> Iterator[list[_Part]]:
    job, size = [], 0
    for part in (part for name, offset in offsets.items() for part in _parts(name, entries[name], offset)):
        job.append(part)
        if (size := size + (part.stop - part.start) * part.entry[1].size) >= _JOB_BYTES:
            yield job
            job, size = [], 0
    yield job


def _parts(name: str, entry: TensorEntry, offset: int) -> Iterator[_Part]:
    tensor, dtype = entry
    if isinstance(tensor, Tensor) and dtype is tensor.dtype and _is_wide_and_transposed(tensor):
        yield from _tiles(name, tensor, offset)
        return
    # A sum in float64 takes up to four times the memory.
    for start, stop in ranges_of(tensor.members[0], 4) if isinstance(tensor, Mean) else ranges_of(tensor):
        yield _Part(name, entry, start, stop, offset + start * dtype.size)


def _is_wide_and_transposed(tensor: Tensor) -> bool:
    is_plain = len(tensor.shape) == 2 and tensor.record.deflated_size is None
    return is_plain and tensor.stride[0] == 1 < tensor.stride[1] and tensor.shape[1] > _TILE_COLUMNS


def _tiles(name: str, matrix: Tensor, offset: int) -> Iterator[_Part]:
    """Split a transposed matrix so that both its reads and its writes are long. Whole rows would not be."""
    (rows, columns), size = matrix.shape, matrix.dtype.size
    height = _TILE_HEIGHT_BYTES // size
    for row, column in itertools.product(range(0, rows, height), range(0, columns, _TILE_COLUMNS)):
        shape = min(height, rows - row), min(_TILE_COLUMNS, columns - column)
        tile = replace(matrix, shape=shape, start=matrix.start + (row + column * matrix.stride[1]) * size)
        at = offset + (row * columns + column) * size
        yield _Part(name, (tile, tile.dtype), 0, math.prod(shape), at, columns * size)


def _bytes_of(part: _Part, reader: TensorReader) -> Iterator[tuple[int, Array]]:
    """Yield the part's bytes in pieces, each with its offset in the file."""
    tensor, dtype = part.entry
    if isinstance(tensor, Mean):
        values = tensor.values(reader, part.start, part.stop)
    elif dtype is tensor.dtype:
        yield part.offset, reader.read(tensor, part.start, part.stop)
        return
    else:
        values = values_of(reader.read(tensor, part.start, part.stop), tensor.dtype)
    for start in range(0, len(values), _COMPUTED_ITEMS):
        yield (
            part.offset + start * dtype.size,
            cast(part.name, values[start : start + _COMPUTED_ITEMS], dtype),
        )


def _reopen(path: Path, names: list[str]) -> None:
    try:
        with safe_open(path, "numpy", backend="pread") as file:
            found = file.keys()
    except SafetensorError as error:
        raise CkptdError(f"the safetensors library refuses the export: {error}") from None
    if sorted(found) != sorted(names):
        raise CkptdError("the export does not list the tensors that were written to it")
