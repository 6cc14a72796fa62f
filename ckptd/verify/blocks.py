"""Reads one block of one file, and returns its hash, its CRCs and its counts of NaN and Inf.

`read_block` takes and returns plain values, so a thread, a process or another machine can run it.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import xxhash
from isal import isal_zlib
from msgspec import Struct

from ckptd.formats import dtypes
from ckptd.formats.window import opened, page_aligned, read_into
from ckptd.verify.digest import BLOCK_BYTES
from ckptd.verify.nonfinite import scan_floats

# Small enough to stay in the CPU's cache while it is checked, and large enough that Python adds little.
CHUNK_BYTES = 2 << 20
_LONGEST_ITEM = 8

_buffers = threading.local()


class Span(NamedTuple):
    """A byte range to compute a CRC of or, if `dtype` is set, to scan for NaN and Inf.

    `owner` is the index of the record or tensor that it belongs to. The last item of a scan may reach into
    the next block.
    """

    start: int
    end: int
    owner: int
    dtype: str = ""
    big_endian: bool = False


class Block(Struct, frozen=True):
    """A part of a file that is read as one job, with the spans that overlap it."""

    path: str
    file_size: int
    start: int
    spans: tuple[Span, ...]  # by start

    @property
    def end(self) -> int:
        return min(self.start + BLOCK_BYTES, self.file_size)


class BlockResult(Struct, frozen=True):
    """The hash of one block, with the CRCs and the non-finite counts of its spans."""

    digest: bytes
    crcs: dict[int, tuple[int, int]]  # owner -> (CRC, bytes)
    nonfinite: dict[int, tuple[int, int]]  # owner -> (NaN, Inf)
    peaks: dict[int, int]  # owner -> the bits of its largest magnitude


# Takes a file, an offset in it, and the chunk that was read there.
Sink = Callable[[str, int, memoryview], None]


def read_block(block: Block, sink: Sink | None = None) -> BlockResult:
    """Read a block once, and compute its hash and the results of all its spans."""
    with opened(block.path) as fd:
        return _read(fd, block, sink)


def _read(fd: int, block: Block, sink: Sink | None) -> BlockResult:
    if not hasattr(_buffers, "chunk"):
        _buffers.chunk = page_aligned(CHUNK_BYTES + _LONGEST_ITEM)
    hasher = xxhash.xxh3_128()
    crcs: dict[int, tuple[int, int]] = {}
    nonfinite: dict[int, tuple[int, int]] = {}
    peaks: dict[int, int] = {}
    waiting, active = list(reversed(block.spans)), []
    for start in range(block.start, block.end, CHUNK_BYTES):
        end = min(start + CHUNK_BYTES, block.end)
        chunk = _buffers.chunk[: min(end + _LONGEST_ITEM, block.file_size) - start]
        read_into(fd, chunk, start)
        hasher.update(chunk[: end - start])
        if sink:
            sink(block.path, start, chunk[: end - start])
        while waiting and waiting[-1].start < end:
            active.append(waiting.pop())
        for span in active:
            low, high = max(span.start, start) - start, min(span.end, end) - start
            if span.dtype:
                if (peak := _scan(span, chunk, start, low, high, nonfinite)) > peaks.get(span.owner, 0):
                    peaks[span.owner] = peak
            else:
                crc, size = crcs.get(span.owner, (0, 0))
                crcs[span.owner] = isal_zlib.crc32(chunk[low:high], crc), size + high - low
        active = [span for span in active if span.end > end]
    return BlockResult(hasher.digest(), crcs, nonfinite, peaks)


def _scan(
    span: Span, chunk: memoryview, offset: int, low: int, high: int, counts: dict[int, tuple[int, int]]
) -> int:
    """Add the NaN and Inf of one chunk to `counts`, and return its peak.

    An item belongs to the chunk with its first byte.
    """
    dtype = dtypes.BY_NAME[span.dtype]
    low += (span.start - offset - low) % dtype.word
    high += (span.start - offset - high) % dtype.word
    nan, inf, peak = scan_floats(chunk[low:high], dtype, span.big_endian)
    if nan or inf:
        before = counts.get(span.owner, (0, 0))
        counts[span.owner] = before[0] + nan, before[1] + inf
    return peak
