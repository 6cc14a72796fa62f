"""Reads the zip format of torch.save and TorchScript."""

import io
import zlib
from contextlib import suppress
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


def torch_contents(path: Path, window: Window, records: dict[str, Record]) -> Contents | None:
    """Parse a zip whose directory has been read. Return None if torch.save did not write it."""
    top, slash, _ = next(iter(records)).partition("/")
    folder = top + slash if slash else ""
    if not (pickled := records.get(f"{folder}data.pkl")):
        # An exception inside torch.save leaves a well-formed zip.
        if all(name.removeprefix(folder) in _FIRST_RECORDS for name in records):
            raise Truncated("has no data.pkl: the save failed before it wrote anything")
        return None
    pickle = TorchPickle(path, lambda key: records.get(f"{folder}data/{key}"))
    tree = _read_tree(pickle, window.fd, pickled)
    order = records.get(f"{folder}byteorder")
    big_endian = order is not None and window_on(window.fd, order).read(8) == b"big"

    missing = [key for key in pickle.storages if f"{folder}data/{key}" not in records]
    if missing:
        raise Truncated(
            f"lacks {len(missing)} of its {len(pickle.storages)} storages: the save was interrupted"
        )
    if f"{folder}version" not in records and f"{folder}.data/version" not in records:
        raise Truncated("has no version record, so torch would refuse it")
    for key, (storage, _, _) in pickle.storages.items():
        if (stored := records[f"{folder}data/{key}"]) is not storage:
            raise Truncated(f"has {stored.size} bytes of storage {key}, which needs {storage.size}")
        storage.big_endian = big_endian
    has_checksums = pickled.crc != 0  # not after torch.serialization.set_crc32_options(False)
    for record in records.values():
        record.name = record.name.removeprefix(folder)
        record.crc = record.crc if has_checksums else None
    return Contents("torch-zip", tree, list(records.values()))


def _read_tree(pickle: TorchPickle, fd: int, record: Record) -> object:
    if record.deflated_size is not None and record.size > limits.INFLATED_PICKLE_BYTES:
        raise OverLimit(f"its pickle inflates to more than {limits.INFLATED_PICKLE_BYTES} bytes")
    stream, crc = window_on(fd, record), 0
    while record.crc and (chunk := stream.read(1 << 20)):
        crc = zlib.crc32(chunk, crc)
    if crc != record.crc:
        raise Malformed("data.pkl fails its CRC")
    with suppress(Malformed, Truncated):
        return pickle.read_quickly(io.BufferedReader(window_on(fd, record)), record.size)
    pickle.storages.clear()
    try:
        return pickle.read(io.BufferedReader(window_on(fd, record)), record.size)
    except (Malformed, Truncated) as defect:
        if not record.crc:
            raise
        # These are the bytes that torch wrote, so the fault may be this reader's.
        raise Unsupported(f"passes its CRC, but {defect}") from None
