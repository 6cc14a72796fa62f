"""Reads plain pickles, and the format that torch wrote before version 1.6."""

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


def read_pickled(path: Path, window: Window) -> Contents:
    """Parse a file that starts like a pickle."""
    stream = io.BufferedReader(window)
    pickle = TorchPickle(path)
    try:
        first = pickle.read(stream, window.size)
    except Malformed:
        raise UnknownFormat("starts like a pickle, but is none") from None
    if type(first) is not int or first != _MAGIC:
        if pickle.storages:
            raise UnknownFormat("is a pickle whose tensors lie in some other file")
        return Contents("pickle", first)

    read_pickle(stream, window.size)  # the format's version
    read_pickle(stream, window.size)  # the writer's type sizes; the data is little-endian regardless
    tree = pickle.read(stream, window.size)
    keys = [key for key in sequence(read_pickle(stream, window.size)) if type(key) is str]
    if sorted(keys) != sorted(pickle.storages):
        raise Malformed("its list of storages does not match its tensors")
    position = stream.tell()
    for key in keys:
        record, dtype, _ = pickle.storages[key]
        record.offset = position + 8
        if record.offset + record.size > window.size:
            raise Truncated(f"is cut short: {window.size} bytes, and storage {key} ends later")
        if int.from_bytes(read_at(window.fd, position, 8), "little") * dtype.size != record.size:
            raise Malformed(f"the length of storage {key} does not match its tensors")
        position = record.offset + record.size
    if position != window.size:
        # Not damage: torch.load ignores what follows, and some programs save several objects in a row.
        raise Unsupported(f"has {window.size - position} bytes after its last storage")
    return Contents("torch-legacy", tree, [pickle.storages[key].record for key in keys])
