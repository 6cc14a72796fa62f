"""Moves an export into its folder, so that a loader never sees it half done or mixed with an earlier one."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import xxhash

STAGING_PREFIX = ".ckptd-export-"
# Lists what ckptd has put in the folder, so that the next export removes those files and no others.
_RECORD = ".ckptd-exported.json"
_WEIGHTS = re.compile(r"[^.].*\.safetensors(\.index\.json)?")
_LONGEST_DIGESTED = 64 << 20


def stale_files(folder: Path) -> set[str]:
    """Return the files that an earlier export put in `folder`, and that nobody has changed since."""
    try:
        recorded = json.loads((folder / _RECORD).read_bytes())["files"]
        present = set(os.listdir(folder))
        return {name for name, stamp in recorded if name in present and _stamp(folder / name) == stamp}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return set()


def publish(staging: Path, folder: Path, files: list[str]) -> None:
    """Move `files` from `staging` into `folder`. The last of them is the one that a loader opens first."""
    earlier = stale_files(folder)
    # Recorded first, so that the next export can clean up after a crash at any later point.
    stamps = [(name, _stamp(folder / name)) for name in sorted(earlier)]
    stamps += [(name, _stamp(staging / name)) for name in files]
    (staging / _RECORD).write_text(json.dumps({"schema": 1, "files": stamps}))
    (staging / _RECORD).replace(folder / _RECORD)
    # The earlier weights go first, and their index before its shards, so that no loader sees a mixture.
    outgoing = earlier | {name for name in files if _WEIGHTS.fullmatch(name)}
    for name in sorted(outgoing, key=lambda name: not is_entry_point(name)):
        (folder / name).unlink(missing_ok=True)
    for name in files:
        (staging / name).replace(folder / name)
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def is_weights_file(name: str) -> bool:
    return _WEIGHTS.fullmatch(name) is not None


def is_entry_point(name: str) -> bool:
    """Return True if a loader starts with this file: whole weights, or the index of their shards."""
    return is_weights_file(name) and "-of-" not in name


def finished_export(folder: Path) -> Path | None:
    """Return the file that a loader opens first, or None if the folder holds no finished export."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return next((folder / name for name in sorted(os.listdir(folder)) if is_entry_point(name)), None)
    return None


def _stamp(path: Path) -> str:
    """Return the size, with a digest of the start, which for all but the weights is the whole file."""
    with path.open("rb") as file:
        length = 1 << 20 if is_weights_file(path.name) else _LONGEST_DIGESTED
        return f"{os.fstat(file.fileno()).st_size}:{xxhash.xxh3_64_hexdigest(file.read(length))}"
