"""Detects a file's format from its bytes. Suffixes are unreliable: most `.pth.tar` files are zips."""

import os
from pathlib import Path

from ckptd.formats import torch_legacy, torch_zip
from ckptd.formats.defects import Malformed, Truncated, UnknownFormat, Unsupported
from ckptd.formats.safetensors_file import read_safetensors
from ckptd.formats.tensors import Contents
from ckptd.formats.window import Window, opened, read_at

_HEAD_BYTES = 512


def read_contents(path: Path) -> Contents:
    """Parse a file's structure. Raises a `Defect` or `OSError`."""
    with opened(path) as fd:
        size = os.fstat(fd).st_size
        window = Window(fd, 0, size)
        head = read_at(fd, 0, min(size, _HEAD_BYTES))
        if head.startswith(torch_zip.MAGIC):
            return torch_zip.read_torch_zip(path, window)
        if head[8:].lstrip().startswith(b"{") and head[4:8] == bytes(4):
            return read_safetensors(path, window)
        if head.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", torch_legacy.TEXT_MAGIC)):
            return torch_legacy.read_pickled(path, window)
        if size <= 8:
            raise Truncated(f"is cut short: {size} bytes" if size else "is empty")
        tail = read_at(fd, max(0, size - torch_zip.END_BYTES), 4)
    if tail == torch_zip.END_MAGIC:
        raise Malformed("ends like a zip file, but its start is damaged")
    if path.suffix.lower() == ".safetensors" and not any(head):
        raise Malformed("starts with zeros where its header belongs")
    if head[257:262] == b"ustar":
        raise Unsupported("is a tar archive, which ckptd does not look into")
    if head.startswith(b"version https://git-lfs"):
        raise Unsupported("is a Git LFS pointer; fetch the file with `git lfs pull`")
    raise UnknownFormat(f"is neither a torch nor a safetensors file (it starts with {head[:8]!r})")
