"""Moves an export into its folder, so that a loader never sees it half done or mixed with an earlier one."""

import errno
import filecmp
import itertools
import json
import os
import re
from contextlib import suppress
from pathlib import Path

import xxhash

from ckptd.formats.small import read_json_text
from ckptd.model.own_files import EXPORT_RECORD

STAGING_PREFIX = ".ckptd-export-"
REPLACED = ".replaced"
_WEIGHTS = re.compile(r"[^.].*\.safetensors(\.index\.json)?")
_LONGEST_DIGESTED = 64 << 20


def stale_files(folder: Path) -> set[str]:
    """Return the files that an earlier export put in `folder`, and that nobody has changed since."""
    try:
        recorded = json.loads(read_json_text(folder / EXPORT_RECORD))["files"]
        return {name for name, stamp in recorded if _lies_in(folder, name) and _stamp(folder / name) == stamp}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return set()


def _lies_in(folder: Path, name: str) -> bool:
    path = folder.resolve() / name
    return path.is_file() and path.parent == path.parent.resolve() and not name.startswith("/")


def publish(staging: Path, folder: Path, files: list[str]) -> None:
    """Move `files` from `staging` into `folder`. The last of them is the one that a loader opens first."""
    earlier = stale_files(folder)
    # Recorded first, so that the next export can clean up after a crash at any later point.
    stamps = [(name, _stamp(folder / name)) for name in sorted(earlier)]
    stamps += [(name, _stamp(staging / name)) for name in files]
    (staging / EXPORT_RECORD).write_text(json.dumps({"schema": 1, "files": stamps}))
    (staging / EXPORT_RECORD).replace(folder / EXPORT_RECORD)
    # The earlier weights go first, and their index before its shards, so that no loader sees a mixture.
    for name in set(files) - earlier:
        _keep_aside(folder / name, staging / name)
    outgoing = earlier | {name for name in files if _WEIGHTS.fullmatch(name)}
    for name in sorted(outgoing, key=lambda name: not is_entry_point(name)):
        (folder / name).unlink(missing_ok=True)
    for below in {(folder / name).parent for name in earlier} - {folder}:
        with suppress(OSError):
            below.rmdir()
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)
    for changed in {(folder / name).parent for name in files}:
        _sync_folder(changed)


def _sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync a folder
            raise
    finally:
        os.close(fd)


def _keep_aside(file: Path, successor: Path) -> None:
    """Rename a file that no export is known to have written, unless its successor has the same bytes."""
    if os.path.lexists(file) and not (file.is_file() and filecmp.cmp(file, successor, shallow=False)):
        names = (f"{file}{REPLACED}{number or ''}" for number in itertools.count())
        file.rename(next(name for name in names if not os.path.lexists(name)))


def is_weights_file(name: str) -> bool:
    return _WEIGHTS.fullmatch(name) is not None


def is_entry_point(name: str) -> bool:
    """Return True if a loader starts with this file: whole weights, or the index of their shards."""
    return is_weights_file(name) and "-of-" not in name and "/" not in name


def finished_export(folder: Path) -> Path | None:
    """Return the file that a loader opens first, or None if the folder holds no finished export."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return next((folder / name for name in sorted(os.listdir(folder)) if is_entry_point(name)), None)
    return None


def _stamp(path: Path) -> str:
    """Return what shows a change: a small file's digest, or the mtime of weights or another large file."""
    info = path.stat()
    if is_weights_file(path.name) or info.st_size > _LONGEST_DIGESTED:
        return f"{info.st_size}:{info.st_mtime_ns}"
    return f"{info.st_size}:{xxhash.xxh3_64_hexdigest(path.read_bytes())}"
