"""Reads the zip format of torch.save and TorchScript."""

import io
import struct
import zipfile
import zlib
from pathlib import Path

from ckptd.formats import limits
from ckptd.formats.defects import Malformed, OverLimit, Truncated, UnknownFormat, Unsupported
from ckptd.formats.tensors import Contents, Record
from ckptd.formats.torch_pickle import TorchPickle
from ckptd.formats.window import Window, read_at, window_on

MAGIC = b"PK\x03\x04"
END_MAGIC = b"PK\x05\x06"
END_BYTES = 22
_LOCAL_HEADER = struct.Struct("<4s22xHH")


def read_torch_zip(path: Path, window: Window) -> Contents:
    """Parse the torch zip in `window`, which is all or part of the file at `path`."""
    records = _records(path, window)
    if "data.pkl" not in records:
        # An exception inside torch.save leaves a well-formed zip.
        if records.keys() <= {"version", ".data/version", ".data/serialization_id", "byteorder"}:
            raise Truncated("has no data.pkl: the save failed before it wrote anything")
        raise UnknownFormat("is a zip file, but not one that torch.save wrote")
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


def _records(path: Path, window: Window) -> dict[str, Record]:
    try:
        entries = [entry for entry in zipfile.ZipFile(window).infolist() if not entry.filename.endswith("/")]
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
        # zipfile reports some I/O errors as a bad file; reading the tail again lets them out.
        window.seek(-END_BYTES, io.SEEK_END)
        if window.read().startswith(END_MAGIC):
            raise Malformed(f"its zip directory is damaged ({error})") from None
        raise Truncated(f"is cut short: {window.size} bytes and no zip directory") from None
    if not entries:
        raise Truncated("is an empty zip file")
    folder = entries[0].filename.partition("/")[0] + "/"
    records = {}
    for entry in entries:
        name = entry.filename.removeprefix(folder)
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or entry.flag_bits & 1:
            raise Unsupported(f"record {name} is encrypted, or compressed in a way that torch does not read")
        deflated = entry.compress_size if entry.compress_type == zipfile.ZIP_DEFLATED else None
        offset = _data_offset(window, entry.header_offset, name)
        if offset + (entry.file_size if deflated is None else deflated) > window.size:
            raise Malformed(f"record {name} reaches past the end of the file")
        records[name] = Record(name, entry.file_size, path, window.start + offset, entry.CRC, deflated)
    if sum(record.deflated_size or record.size for record in records.values()) > window.size:
        raise Malformed("its zip records overlap")
    return records


def _data_offset(window: Window, header: int, name: str) -> int:
    """Return where a record's data starts. Torch pads only the local header, so that must be read."""
    if 0 <= header <= window.size - _LOCAL_HEADER.size:
        data = read_at(window.fd, window.start + header, _LOCAL_HEADER.size)
        magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(data)
        if magic == MAGIC:
            return int(header + _LOCAL_HEADER.size + name_bytes + extra_bytes)
    raise Malformed(f"the zip header of record {name} is damaged")
