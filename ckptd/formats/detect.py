"""Detects a file's format from its bytes. Suffixes are unreliable: most `.pth.tar` files are zips."""

import os
from pathlib import Path

from ckptd.formats import hdf5, msgpack_file, tf_bundle, torch_legacy, zip_records
from ckptd.formats.defects import Malformed, Truncated, UnknownFormat, Unsupported
from ckptd.formats.plain_pickle import read_pickled
from ckptd.formats.safetensors_file import read_safetensors
from ckptd.formats.tensors import Contents
from ckptd.formats.window import Window, opened, read_at
from ckptd.formats.zip_archive import read_zip

_HEAD_BYTES = 512
# A file of at most this size has no room for a header.
SHORTEST_FILE = 8
# How the legacy torch format starts, and a pickle that has frames.
_CLEAR_PICKLES = (b"\x80\x02\x8a\x0a", b"\x80\x04\x95", b"\x80\x05\x95")


def has_clear_format(path: Path) -> bool:
    """Whether a file starts like one of tensors, as raw data would not by chance. Raises OSError."""
    with opened(path) as fd:
        head = os.pread(fd, _HEAD_BYTES, 0)
    return head.startswith((zip_records.MAGIC, hdf5.MAGIC, *_CLEAR_PICKLES)) or _starts_like_safetensors(head)


def _starts_like_safetensors(head: bytes) -> bool:
    return head[8:].lstrip().startswith(b"{") and head[4:8] == bytes(4)


def read_contents(path: Path) -> Contents:
    """Parse a file's structure. Raises a `Defect` or `OSError`."""
    with opened(path) as fd:
        size = os.fstat(fd).st_size
        window = Window(fd, 0, size)
        head = read_at(fd, 0, min(size, _HEAD_BYTES))
        if head.startswith(zip_records.MAGIC):
            return read_zip(path, window)
        if head.startswith(hdf5.MAGIC):
            return hdf5.read_hdf5(window)
        if _starts_like_safetensors(head):
            return read_safetensors(path, window)
        if head.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", torch_legacy.TEXT_MAGIC)):
            return read_pickled(path, window)
        if size <= SHORTEST_FILE:
            raise Truncated(f"is cut short: {size} bytes" if size else "is empty")
        tail = read_at(fd, max(0, size - zip_records.END_BYTES), min(size, zip_records.END_BYTES))
        if tail.endswith(tf_bundle.MAGIC) or (path.suffix == ".index" and tf_bundle.starts_like_one(head)):
            return tf_bundle.read_bundle(path, window)
        if msgpack_file.starts_like_one(head):
            return msgpack_file.read_msgpack(path, window)
    if tail.startswith(zip_records.END_MAGIC):
        raise Malformed("ends like a zip file, but its start is damaged")
    if path.suffix.lower() == ".safetensors" and not any(head):
        raise Malformed("starts with zeros where its header belongs")
    if head[257:262] == b"ustar":
        raise Unsupported("is a tar archive, which ckptd does not look into")
    if head.startswith(b"version https://git-lfs"):
        raise Unsupported("is a Git LFS pointer; fetch the file with `git lfs pull`")
    raise UnknownFormat(f"is in no format that ckptd knows (it starts with {head[:8]!r})")
