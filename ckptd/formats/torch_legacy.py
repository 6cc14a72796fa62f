"""Reads the format that torch wrote before version 1.6."""

import io
from pathlib import Path

from ckptd.formats.defects import Malformed, Truncated, UnknownFormat, Unsupported
from ckptd.formats.pickles import read_pickle
from ckptd.formats.tensors import Contents
from ckptd.formats.torch_pickle import TorchPickle
from ckptd.formats.values import sequence
from ckptd.formats.window import Window, read_at

_MAGIC = 0x1950A86A20F9469CFC6C
TEXT_MAGIC = b"L%d" % _MAGIC  # how protocols 0 and 1 spell it


def is_magic(value: object) -> bool:
    """Whether a file whose first pickle has this value is in the legacy format."""
    return type(value) is int and value == _MAGIC


def read_legacy(path: Path, window: Window) -> Contents:
    """Parse the legacy torch file in `window`, which is all or part of the file at `path`."""
    stream, pickle = io.BufferedReader(Window(window.fd, window.start, window.size)), TorchPickle(path)
    if not is_magic(read_pickle(stream, window.size)):
        raise UnknownFormat("is not a torch file")
    read_pickle(stream, window.size)  # the format's version
    read_pickle(stream, window.size)  # the writer's type sizes; the data is little-endian regardless
    tree = pickle.read(stream, window.size)
    keys = [key for key in sequence(read_pickle(stream, window.size)) if type(key) is str]
    if sorted(keys) != sorted(pickle.storages):
        raise Malformed("its list of storages does not match its tensors")
    position = stream.tell()
    for key in keys:
        record, dtype, _ = pickle.storages[key]
        start, position = position, position + 8 + record.size
        record.offset = window.start + start + 8
        if position > window.size:
            raise Truncated(f"is cut short: {window.size} bytes, and storage {key} ends later")
        if int.from_bytes(read_at(window.fd, window.start + start, 8), "little") * dtype.size != record.size:
            raise Malformed(f"the length of storage {key} does not match its tensors")
    if position != window.size:
        # Not damage: torch.load ignores what follows, and some programs save several objects in a row.
        raise Unsupported(f"has {window.size - position} bytes after its last storage")
    return Contents("torch-legacy", tree, [pickle.storages[key].record for key in keys])
