"""Reads a zip file's directory, and finds where the bytes of each file in it lie."""

import io
import os
import struct
import zipfile
from pathlib import Path

from ckptd.formats.defects import Malformed, Truncated, Unsupported
from ckptd.formats.tensors import Record
from ckptd.formats.window import Window

MAGIC = b"PK\x03\x04"
END_MAGIC = b"PK\x05\x06"
END_BYTES = 22
_LOCAL_HEADER = struct.Struct("<4s22xHH")


def zip_records(path: Path, window: Window) -> dict[str, Record]:
    """Return the files in the zip by name."""
    try:
        entries = zipfile.ZipFile(window).infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
        # zipfile reports some I/O errors as a bad file; reading the tail again lets them out.
        window.seek(-END_BYTES, io.SEEK_END)
        if window.read().startswith(END_MAGIC):
            raise Malformed(f"its zip directory is damaged ({error})") from None
        raise Truncated(f"is cut short: {window.size} bytes and no zip directory") from None
    if all(entry.filename.endswith("/") for entry in entries):
        raise Truncated("is an empty zip file")
    # Where the end is missing, zipfile finds the directory of a zip that is stored inside this one.
    if min(entry.header_offset for entry in entries) > 0:
        raise Truncated(f"is cut short: {window.size} bytes and no zip directory of its own")
    records = {}
    entries.reverse()
    while entries:  # each is dropped once it is read, since there may be very many
        entry = entries.pop()
        if (name := entry.filename).endswith("/"):
            continue
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or entry.flag_bits & 1:
            raise Unsupported(f"record {name} is encrypted, or compressed in a way that ckptd does not read")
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
        data = os.pread(window.fd, _LOCAL_HEADER.size, window.start + header)
        magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(data.ljust(_LOCAL_HEADER.size))
        if magic == MAGIC:
            return int(header + _LOCAL_HEADER.size + name_bytes + extra_bytes)
    raise Malformed(f"the zip header of record {name} is damaged")
