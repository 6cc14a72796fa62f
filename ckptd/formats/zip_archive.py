"""Reads any zip file: torch's own, an `.npz`, or an archive with torch, HDF5 and JSON files in it."""

import json
import posixpath
from contextlib import suppress
from pathlib import Path

from ckptd.formats import hdf5
from ckptd.formats.defects import UnknownFormat
from ckptd.formats.numpy_arrays import read_npy
from ckptd.formats.tensors import Contents, Record
from ckptd.formats.torch_zip import read_torch_zip, torch_contents
from ckptd.formats.values import mapping
from ckptd.formats.window import Window, window_on
from ckptd.formats.zip_records import MAGIC, zip_records

_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")
_MOST_OPENED = 1000
_MOST_JSON_BYTES = 1 << 20


def read_zip(path: Path, window: Window) -> Contents:
    """Parse a zip file. In the tree of an archive, each file stands under its name without the suffix."""
    records = zip_records(path, window)
    if contents := torch_contents(path, window, records):
        return contents
    if all(name.endswith(".npy") for name in records):
        arrays = {name.removesuffix(".npy"): read_npy(window.fd, record) for name, record in records.items()}
        return Contents("npz", arrays, list(records.values()))

    tree: dict[str, object] = {}
    notes: dict[str, object] = {}
    is_opaque = False
    for name, record in list(records.items())[:_MOST_OPENED]:
        head, (stem, suffix) = window_on(window.fd, record).read(8), posixpath.splitext(name)
        if head.startswith(MAGIC) and suffix in _TORCH_SUFFIXES and record.deflated_size is None:
            with suppress(UnknownFormat):
                tree[stem] = read_torch_zip(path, Window(window.fd, record.offset, record.size)).tree
        elif head.startswith(b"{"):
            notes |= _json_object(window.fd, record)
        elif head.startswith(hdf5.MAGIC) or suffix in (*_TORCH_SUFFIXES, ".safetensors"):
            is_opaque |= any(word in stem.lower() for word in ("model", "weights", "policy"))
    # The CRCs of the archive cover the files in it, so those of an inner zip would add nothing.
    # Its trainer loads an archive as a whole, so one that cannot be looked into counts as resumable.
    return Contents(
        "zip",
        tree | {"metadata": notes},
        list(records.values()),
        has_opaque_weights=is_opaque,
        has_opaque_optimizer=is_opaque,
    )


def _json_object(fd: int, record: Record) -> dict[str, object]:
    if record.size > _MOST_JSON_BYTES:
        return {}
    try:
        return mapping(json.loads(window_on(fd, record).read()))
    except (ValueError, RecursionError):
        return {}
