"""Reads the zip format of torch.save and TorchScript."""

import io
import zlib
from pathlib import Path

from ckptd.formats import limits
from ckptd.formats.defects import Malformed, OverLimit, Truncated, UnknownFormat, Unsupported
from ckptd.formats.tensors import Contents, Record
from ckptd.formats.torch_pickle import TorchPickle
from ckptd.formats.window import Window, window_on
from ckptd.formats.zip_records import zip_records

_FIRST_RECORDS = {"version", ".data/version", ".data/serialization_id", "byteorder"}


def read_torch_zip(path: Path, window: Window) -> Contents:
    """Parse the torch zip in `window`, which is all or part of the file at `path`."""
    if contents := torch_contents(path, window, zip_records(path, window)):
        return contents
    raise UnknownFormat("is a zip file, but not one that torch.save wrote")


def torch_contents(path: Path, window: Window, found: dict[str, Record]) -> Contents | None:
    """Parse a zip whose directory has been read. Return None if torch.save did not write it."""
    folder = next(iter(found)).partition("/")[0] + "/"
    records = {name.removeprefix(folder): record for name, record in found.items()}
    if "data.pkl" not in records:
        # An exception inside torch.save leaves a well-formed zip.
        if records.keys() <= _FIRST_RECORDS:
            raise Truncated("has no data.pkl: the save failed before it wrote anything")
        return None
    for name, record in records.items():
        record.name = name
    pickle = TorchPickle(path)
    tree = _read_tree(pickle, window.fd, records["data.pkl"])
    order = records.get("byteorder")
    big_endian = order is not None and window_on(window.fd, order).read(8) == b"big"

    missing = [key for key in pickle.storages if f"data/{key}" not in records]
    if missing:
        raise Truncated(
            f"lacks {len(missing)} of its {len(pickle.storages)} storages: the save was interrupted"
        )
    if "version" not in records and ".data/version" not in records:
        raise Truncated("has no version record, so torch would refuse it")
    has_checksums = records["data.pkl"].crc != 0
    for key, (storage, _, _) in pickle.storages.items():
        stored = records[f"data/{key}"]
        if stored.size != storage.size:
            raise Truncated(f"has {stored.size} bytes of storage {key}, which needs {storage.size}")
        storage.name, storage.offset, storage.crc = stored.name, stored.offset, stored.crc
        storage.deflated_size, storage.big_endian = stored.deflated_size, big_endian
        records[stored.name] = storage
    if not has_checksums:  # torch.serialization.set_crc32_options(False)
        for record in records.values():
            record.crc = None
    return Contents("torch-zip", tree, list(records.values()))


def _read_tree(pickle: TorchPickle, fd: int, record: Record) -> object:
    if record.deflated_size is not None and record.size > limits.INFLATED_PICKLE_BYTES:
        raise OverLimit(f"its pickle inflates to more than {limits.INFLATED_PICKLE_BYTES} bytes")
    stream, crc = window_on(fd, record), 0
    while record.crc and (chunk := stream.read(1 << 20)):
        crc = zlib.crc32(chunk, crc)
    if crc != record.crc:
        raise Malformed("data.pkl fails its CRC")
    try:
        return pickle.read(io.BufferedReader(window_on(fd, record)), record.size)
    except (Malformed, Truncated) as defect:
        if not record.crc:
            raise
        # These are the bytes that torch wrote, so the fault may be this reader's.
        raise Unsupported(f"passes its CRC, but {defect}") from None
