"""Versioned JSON files that are replaced whole or not at all."""

import json
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

SCHEMA = 1
TEMPORARY_PREFIX = ".writing-"

Record = TypeVar("Record")


class NewerSchema(Exception):
    """Written by a later ckptd, so this one must neither trust it nor replace it."""


def encode(record: object, indent: int | None = None) -> bytes:
    # The standard encoder, because it escapes file names that are not UTF-8.
    document = {"schema": SCHEMA} | msgspec.to_builtins(record)
    return json.dumps(document, allow_nan=False, indent=indent).encode() + b"\n"


def decode(content: bytes, kind: type[Record]) -> Record:
    """Raises ValueError for anything that is not a whole `kind`."""
    try:
        document = json.loads(content)
        if document["schema"] > SCHEMA:
            raise NewerSchema
        return msgspec.convert(document, kind)
    except (KeyError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise ValueError(str(error)) from None


def read(path: Path, kind: type[Record]) -> Record:
    return decode(path.read_bytes(), kind)


def replace_file(
    path: Path, content: bytes, sync: bool = True, staging: Path | None = None, mode: int | None = None
) -> None:
    temporary = (staging or path.parent) / f"{TEMPORARY_PREFIX}{secrets.token_hex(8)}"
    try:
        with temporary.open("xb") as file:
            file.write(content)
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    if sync:
        sync_path(path.parent)


def replace_if_different(path: Path, content: bytes) -> None:
    with suppress(OSError):
        if path.read_bytes() == content:
            return
    replace_file(path, content)


def sync_path(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
