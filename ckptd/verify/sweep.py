"""Reads a checkpoint's files in one pass: splits them into blocks and combines the blocks' results."""

import heapq
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from pathlib import Path

import xxhash
from isal import isal_zlib
from msgspec import Struct

from ckptd.formats.arrays import TensorReader
from ckptd.formats.defects import Defect
from ckptd.formats.tensors import Record, Tensor
from ckptd.formats.window import opened, window_on
from ckptd.verify.blocks import Block, BlockResult, Span, read_block
from ckptd.verify.digest import BLOCK_BYTES
from ckptd.verify.executor import Executor
from ckptd.verify.nonfinite import scan_floats

Progress = Callable[[int], None]

# Below this size, starting threads takes longer than reading.
_PARALLEL_ABOVE_BYTES = 1 << 20


class Sweep(Struct):
    """The result of a pass: each file's digest, the records with a bad CRC, and counts of NaN and Inf."""

    digests: dict[Path, str] = {}
    bad_records: list[Record] = []
    nonfinite: dict[Tensor, tuple[int, int]] = {}
    peaks: dict[Tensor, int] = {}  # the bits of each one's largest magnitude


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
    with_crc = sorted(
        (record for record in records if record.crc is not None and record.size), key=attrgetter("offset")
    )
    # By their place, so that tied tensors are neighbours. They cover the same bytes, which are scanned once.
    floats = sorted(
        (tensor for tensor in tensors if tensor.dtype.can_be_nonfinite and tensor.span), key=_first_byte
    )
    owners = array("l", _owners(floats))

    hashers = {str(path): xxhash.xxh3_128() for path in sizes}
    crcs = array("L", [0]) * len(with_crc)
    counts: dict[int, tuple[int, int]] = {}
    peaks = array("Q", [0]) * len(floats)
    if sum(sizes.values()) <= _PARALLEL_ABOVE_BYTES:
        executor = partial(map, read_block)
    for block, result in _with_results(_blocks(sizes, with_crc, floats, owners, whole), executor):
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
    outcome.peaks = {tensor: peak for tensor, peak in zip(floats, peaks, strict=True) if peak}
    for record, crc in zip(with_crc, crcs, strict=True):
        actual = crc if record.deflated_size is None else _inflated_crc(record)
        if actual != record.crc:
            outcome.bad_records.append(record)
    for owner, tensor in zip(owners, floats, strict=True):
        is_deflated = tensor.record.deflated_size is not None
        if is_deflated or owner in counts:
            found = _count_exactly(tensor) if is_deflated or tensor.has_gaps else counts[owner]
            if any(found):
                outcome.nonfinite[tensor] = found
    return outcome


def _with_results(blocks: Iterable[Block], executor: Executor) -> Iterator[tuple[Block, BlockResult]]:
    """Yield each block with its result. `itertools.tee` would keep dozens of finished blocks in memory."""
    sent: deque[Block] = deque()

    def send(block: Block) -> Block:
        sent.append(block)
        return block

    try:
        for result in executor(map(send, blocks)):
            yield sent.popleft(), result
    except (OSError, Defect) as error:
        raise SweepFailed(Path(sent[0].path), error) from None
    assert not sent


def _first_byte(tensor: Tensor) -> int:
    return tensor.record.offset + tensor.start


def _owners(floats: list[Tensor]) -> Iterator[int]:
    """Yield, for each tensor, the index of the first that covers the same bytes."""
    at, seen = -1, dict[object, int]()
    for index, tensor in enumerate(floats):
        if _first_byte(tensor) != at:
            at, seen = _first_byte(tensor), {}
        yield seen.setdefault((tensor.record, tensor.span, tensor.dtype.name), index)


def _blocks(
    sizes: dict[Path, int],
    with_crc: list[Record],
    floats: list[Tensor],
    owners: Sequence[int],
    whole: Collection[Path],
) -> Iterator[Block]:
    """Yield the blocks to read. Their spans are made only then, since there may be very many."""
    records: dict[Path, array[int]] = defaultdict(lambda: array("l"))
    tensors: dict[Path, array[int]] = defaultdict(lambda: array("l"))
    for index, record in enumerate(with_crc):
        if record.deflated_size is None:
            records[record.path].append(index)
    for index, tensor in enumerate(floats):
        if tensor.record.deflated_size is None and owners[index] == index:
            tensors[tensor.record.path].append(index)

    def to_check(owner: int) -> Span:
        return Span((record := with_crc[owner]).offset, record.offset + record.size, owner)

    def to_scan(owner: int) -> Span:
        start = _first_byte(tensor := floats[owner])
        return Span(start, start + tensor.span, owner, tensor.dtype.name, tensor.record.big_endian)

    for path, size in sizes.items():
        waiting = heapq.merge(map(to_check, records[path]), map(to_scan, tensors[path]), key=itemgetter(0))
        active, following = [], next(waiting, None)
        for start in range(0, size, BLOCK_BYTES):
            while following and following.start < start + BLOCK_BYTES:
                active.append(following)
                following = next(waiting, None)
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
