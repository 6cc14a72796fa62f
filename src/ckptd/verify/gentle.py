"""Reading beside a trainer: what was not in the page cache before is not left in it."""

import os
from collections.abc import Iterable, Iterator

from ckptd.formats.window import opened
from ckptd.verify.blocks import Block, BlockResult, read_block
from ckptd.verify.executor import in_threads


def gently(blocks: Iterable[Block]) -> Iterator[BlockResult]:
    return in_threads(blocks, _read_without_trace if hasattr(os, "RWF_NOWAIT") else read_block)


def _read_without_trace(block: Block) -> BlockResult:
    with opened(block.path) as fd:
        was_cached = _is_cached(fd, block.end - 1)
        try:
            return read_block(block)
        finally:
            if not was_cached:
                os.posix_fadvise(fd, block.start, block.end - block.start, os.POSIX_FADV_DONTNEED)


def _is_cached(fd: int, offset: int) -> bool:
    """Asks about a block's last byte, which the read-ahead of the block before it does not reach."""
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
    try:
        return os.preadv(fd, [bytearray(1)], offset, os.RWF_NOWAIT) == 1
    except OSError:  # it would have to wait, or this filesystem cannot say
        return False
