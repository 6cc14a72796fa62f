"""Reads a checkpoint's files in one pass: splits them into blocks and combines the blocks' results."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import xxhash
from isal import isal_zlib

from ckptd.formats.arrays import TensorReader
from ckptd.formats.defects import Defect
from ckptd.formats.tensors import Record, Tensor
from ckptd.formats.window import opened, window_on
from ckptd.verify.blocks import Block, Span, read_block
from ckptd.verify.digest import BLOCK_BYTES
from ckptd.verify.executor import Executor
from ckptd.verify.nonfinite import scan_floats

Progress = Callable[[int], None]

# Below this size, starting threads takes longer than reading.
_PARALLEL_ABOVE_BYTES = 1 << 20


@dataclass
class Sweep:
    """The result of a pass: each file's digest, the records with a bad CRC, and counts of NaN and Inf."""

    digests: dict[Path, str] = field(default_factory=dict)
    bad_records: list[Record] = field(default_factory=list)
    nonfinite: dict[Tensor, tuple[int, int]] = field(default_factory=dict)
    peaks: dict[Tensor, int] = field(default_factory=dict)  # the bits of each one's largest magnitude


class SweepFailed(Exception):
    """The file at `path` could not be read to its end."""

    def __init__(self, path: Path, cause: OSError | Defect) -> None:
        self.path, self.cause = path, cause


def sweep(
    sizes: dict[Path, int],
    records: list[Record],
    tensors: list[Tensor],
    executor: Executor,
    progress: Progress,
    whole: Collection[Path] | None = None,
) -> Sweep:
    """Digest the files in `sizes`, check the CRCs of `records`, and scan `tensors` for NaN and Inf.

    If `whole` is given, other files get no digest, and are read only where records and tensors lie.
    """
    whole = sizes if whole is None else whole
    with_crc = [record for record in records if record.crc is not None and record.size]
    # Tied tensors cover the same bytes, which are scanned once.
    alike: dict[tuple[object, ...], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if tensor.dtype.can_be_nonfinite and (span := tensor.span):
            alike[id(tensor.record), tensor.start, span, tensor.dtype.name].append(tensor)
    scanned = list(alike.values())

    jobs, sent = itertools.tee(_blocks(sizes, _spans(with_crc, scanned), whole))
    hashers = {str(path): xxhash.xxh3_128() for path in sizes}
    crcs = [0] * len(with_crc)
    counts: dict[int, tuple[int, int]] = {}
    peaks = [0] * len(scanned)
    results = executor(sent) if sum(sizes.values()) > _PARALLEL_ABOVE_BYTES else map(read_block, sent)
    for block in jobs:
        try:
            result = next(results)
        except (OSError, Defect) as error:
            raise SweepFailed(Path(block.path), error) from None
        hashers[block.path].update(result.digest)
        for owner, (crc, size) in result.crcs.items():
            crcs[owner] = isal_zlib.crc32_combine(crcs[owner], crc, size) if crcs[owner] else crc
        for owner, (nan, inf) in result.nonfinite.items():
            before = counts.get(owner, (0, 0))
            counts[owner] = before[0] + nan, before[1] + inf
        for owner, peak in result.peaks.items():
            peaks[owner] = max(peaks[owner], peak)
        progress(block.end - block.start)

    outcome = Sweep({path: hashers[str(path)].hexdigest() for path in whole})
    outcome.peaks = {group[0]: peak for group, peak in zip(scanned, peaks, strict=True)}
    for record, crc in zip(with_crc, crcs, strict=True):
        actual = crc if record.deflated_size is None else _inflated_crc(record)
        if actual != record.crc:
            outcome.bad_records.append(record)
    for owner, group in enumerate(scanned):
        is_deflated = group[0].record.deflated_size is not None
        if not is_deflated and owner not in counts:
            continue
        for tensor in group:
            found = _count_exactly(tensor) if is_deflated or tensor.has_gaps else counts[owner]
            if any(found):
                outcome.nonfinite[tensor] = found
    return outcome


def _spans(with_crc: list[Record], scanned: list[list[Tensor]]) -> dict[Path, list[Span]]:
    spans: dict[Path, list[Span]] = defaultdict(list)
    for owner, record in enumerate(with_crc):
        if record.deflated_size is None:
            spans[record.path].append(Span(record.offset, record.offset + record.size, owner))
    for owner, (tensor, *_) in enumerate(scanned):
        record, start = tensor.record, tensor.record.offset + tensor.start
        if record.deflated_size is None:
            spans[record.path].append(
                Span(start, start + tensor.span, owner, tensor.dtype.name, record.big_endian)
            )
    return spans


def _blocks(
    sizes: dict[Path, int], spans: dict[Path, list[Span]], whole: Collection[Path]
) -> Iterator[Block]:
    for path, size in sizes.items():
        waiting, active = sorted(spans[path], reverse=True), []
        for start in range(0, size, BLOCK_BYTES):
            while waiting and waiting[-1].start < start + BLOCK_BYTES:
                active.append(waiting.pop())
            if active or path in whole:
                yield Block(str(path), size, start, tuple(active))
            active = [span for span in active if span.end > start + BLOCK_BYTES]


def _inflated_crc(record: Record) -> int:
    try:
        with opened(record.path) as fd:
            window, crc = window_on(fd, record), 0
            while chunk := window.read(1 << 20):
                crc = isal_zlib.crc32(chunk, crc)
            return crc
    except (OSError, Defect) as error:
        raise SweepFailed(record.path, error) from None


def _count_exactly(tensor: Tensor) -> tuple[int, int]:
    """Count NaN and Inf in the tensor's own items, and not in those of its storage that it skips."""
    # An expanded axis repeats the same items, and may be far longer than the file.
    shape = tuple(size if step else 1 for size, step in zip(tensor.shape, tensor.stride, strict=True))
    stored = Tensor(tensor.dtype, shape, tensor.stride, tensor.record, tensor.start)
    try:
        with TensorReader() as reader:
            found = [scan_floats(block.data, tensor.dtype)[:2] for block in reader.blocks(stored)]
    except (OSError, Defect) as error:
        raise SweepFailed(tensor.record.path, error) from None
    return sum(nan for nan, _ in found), sum(inf for _, inf in found)
