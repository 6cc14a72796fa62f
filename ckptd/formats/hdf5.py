"""Checks an HDF5 file against the length in its superblock. Its datasets are not read."""

from ckptd.formats.defects import Truncated, Unsupported
from ckptd.formats.tensors import Contents
from ckptd.formats.window import Window

MAGIC = b"\x89HDF\r\n\x1a\n"
# The names in the root group lie near the start.
_HEAD_BYTES = 64 << 10
# For each version of the superblock: where it has the size of an address, and where the addresses start.
_FIELDS = {0: (13, 24), 1: (13, 28), 2: (9, 12), 3: (9, 12)}
_SHORTEST = 48


def read_hdf5(window: Window) -> Contents:
    head = window.read(_HEAD_BYTES)
    if len(head) < _SHORTEST:
        raise Truncated(f"is cut short: {window.size} bytes")
    if (version := head[8]) not in _FIELDS:
        raise Unsupported(f"is an HDF5 file with a superblock of the unknown version {version}")
    width, first = head[_FIELDS[version][0]], _FIELDS[version][1]
    end = int.from_bytes(head[first + 2 * width : first + 3 * width], "little")
    if end > window.size:
        raise Truncated(f"is cut short: it has {window.size} bytes and needs {end}")
    # The library records the length, and clears the flag for writing, only as it flushes or closes.
    if end < window.size or (version == 3 and head[11] & 1):
        raise Truncated("was never closed by its writer")
    is_keras_3 = b"vars\0" in head and b"layers\0" in head
    is_model = is_keras_3 or b"layer_names\0" in head or b"model_weights\0" in head
    return Contents(
        "hdf5", None, has_opaque_weights=is_model, has_opaque_optimizer=is_model and b"optimizer" in head
    )
