"""Versioned JSON files that are replaced whole or not at all."""

import errno
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import asdict

from ckptd.formats import limits
from ckptd.formats.small import read_json_text, read_small
from ckptd.model.records import MANIFEST_SCHEMA, Manifest
from ckptd.rights import rights_of

SCHEMA = 1
TEMPORARY_PREFIX = ".writing-"

Document = TypeVar("Document")


class NewerSchema(Exception):
    """A later ckptd wrote the document, so this one must neither trust it nor replace it."""


class _Versioned(msgspec.Struct):
    schema: int


def encode(record: object, indent: int | None = None) -> bytes:
    # The standard encoder, because it escapes file names that are not UTF-8.
    document = {"schema": SCHEMA} | msgspec.to_builtins(record)
    return json.dumps(document, allow_nan=False, indent=indent).encode() + b"\n"


class QuickEncoder:
    """Encodes a large record that is written often. Unlike in `encode`, NaN becomes null.

    A field that is equal to the last record's is not encoded again, so none may be changed in place.
    """

    def __init__(self) -> None:
        self._last: dict[str, tuple[object, bytes]] = {}

    def encode(self, record: msgspec.Struct) -> bytes:
        try:
            fields = [self._field(name, value) for name, value in asdict(record).items()]
        except UnicodeEncodeError:
            return encode(record)
        return b'{"schema": %d, %s}\n' % (SCHEMA, b", ".join(fields))

    def _field(self, name: str, value: object) -> bytes:
        if name not in self._last or self._last[name][0] != value:
            content = msgspec.json.format(msgspec.json.encode(value), indent=0)
            self._last[name] = value, b'"%s": %s' % (name.encode(), content)
        return self._last[name][1]


def decode(content: bytes, kind: type[Document]) -> Document:
    """Parse a document. Raises ValueError for anything that is not a whole `kind`."""
    try:
        if _parse(content, _Versioned).schema > (MANIFEST_SCHEMA if kind is Manifest else SCHEMA):
            raise NewerSchema
        return _parse(content, kind)
    except (RecursionError, msgspec.ValidationError) as error:
        raise ValueError(str(error)) from None


def _parse(content: bytes, kind: type[Document]) -> Document:
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        # msgspec refuses the escapes of a file name that is not UTF-8.
        return msgspec.convert(json.loads(content), kind, str_keys=True)


def read(path: Path, kind: type[Document]) -> Document:
    return decode(read_json_text(path), kind)


def replace_file(
    path: Path, content: bytes, sync: bool = True, staging: Path | None = None, mode: int | None = None
) -> os.stat_result:
    """Write a file under a temporary name and rename it. Return what `stat` said of the new file."""
    with rights_of(path.parent):
        return _replace_file(path, content, sync, staging, mode)


def _replace_file(
    path: Path, content: bytes, sync: bool, staging: Path | None, mode: int | None
) -> os.stat_result:
    temporary = (staging or path.parent) / f"{TEMPORARY_PREFIX}{os.urandom(8).hex()}"
    try:
        with temporary.open("xb") as file:
            file.write(content)
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            file.flush()
            if sync:
                os.fsync(file.fileno())
            info = os.fstat(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    if sync:
        sync_path(path.parent)
    return info


def replace_if_different(path: Path, content: bytes) -> None:
    with suppress(OSError):
        if read_small(path, len(content)) == content:
            return
    replace_file(path, content)


def unshare(path: Path) -> None:
    """Give a file an inode of its own, if `cp -al` has linked it into another run."""
    with suppress(FileNotFoundError):
        if os.lstat(path).st_nlink > 1:
            replace_file(path, read_small(path, limits.JOURNAL_BYTES), sync=False)


def sync_path(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        os.fsync(fd)
    except OSError as error:
        # Some FUSE and SMB mounts cannot sync a folder, and have no need to.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not os.path.isdir(path):
            raise
    finally:
        os.close(fd)
