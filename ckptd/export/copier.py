"""Copies tensors into an export from the very bytes that verification reads, so that they are read once."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ckptd.export.average import Stored
from ckptd.formats.arrays import grid_and_pieces, is_row_major
from ckptd.verify.blocks import CHUNK_BYTES, Block, BlockResult
from ckptd.verify.executor import in_threads
from ckptd.verify.page_cache import WriteBehind


class _Copy(NamedTuple):
    """A range of a source file, and where it goes."""

    start: int
    end: int
    file: WriteBehind
    offset: int


class Copier:
    """Takes the tensors whose bytes need no change. `execute` is the executor to verify their source with."""

    def __init__(self) -> None:
        self._copies: dict[tuple[str, int], list[_Copy]] = defaultdict(list)  # by file and number of chunk
        self._done: set[tuple[str, int]] = set()
        self._error: OSError | None = None

    def add(self, tensor: Stored, file: WriteBehind, offset: int) -> bool:
        """Plan to copy a tensor to `offset`. Return False if it cannot simply be copied."""
        grid, pieces = grid_and_pieces(tensor)
        for _, piece in pieces:
            is_altered = piece.negated or piece.conjugated or piece.record.big_endian
            is_whole_rows = piece.shape[1:] == grid[1:] and is_row_major(piece.shape, piece.stride)
            if is_altered or piece.record.deflated_size is not None or not is_whole_rows:
                return False
        for origin, piece in pieces:
            size, start = tensor.dtype.size, piece.record.offset + piece.start
            before = origin[0] * math.prod(grid[1:]) * size if grid else 0
            copy = _Copy(start, start + math.prod(piece.shape) * size, file, offset + before)
            if copy.end > start:
                for chunk in range(start // CHUNK_BYTES, (copy.end - 1) // CHUNK_BYTES + 1):
                    self._copies[str(piece.record.path), chunk].append(copy)
        return True

    def execute(self, blocks: Iterable[Block]) -> Iterator[BlockResult]:
        return in_threads(blocks, self._write)

    def has_copied_all(self) -> bool:
        """Whether all that was added is written. Raises the OSError of a write that failed."""
        if self._error:
            raise self._error
        return self._copies.keys() <= self._done

    def _write(self, path: str, start: int, chunk: memoryview) -> None:
        key = path, start // CHUNK_BYTES
        try:
            for copy in self._copies.get(key, ()):
                low, high = max(copy.start, start), min(copy.end, start + len(chunk))
                copy.file.write_at(chunk[low - start : high - start], copy.offset + low - copy.start)
        except OSError as error:
            self._error = error  # raised here, a full disk would look like damage in the source
        self._done.add(key)
