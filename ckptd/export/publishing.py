"""How an export appears in its folder, so that it is never seen half done."""

import os
import re
from contextlib import suppress
from pathlib import Path

STAGING_PREFIX = ".ckptd-export-"
_WEIGHTS_FILE = re.compile(r"(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def publish(staging: Path, folder: Path, files: list[str]) -> None:
    """The last of `files` is the one that a loader opens first."""
    stem = _WEIGHTS_FILE.sub("", files[-1])
    earlier = [
        name
        for name in os.listdir(folder)
        if name.startswith(stem) and _WEIGHTS_FILE.fullmatch(name[len(stem) :])
    ]
    # An earlier export's index or single file goes first, so that no loader pairs it with new shards.
    for name in sorted(earlier, key=lambda name: "-of-" in name):
        if name != files[-1] or len(earlier) > 1:
            (folder / name).unlink()
    for name in files:
        (staging / name).replace(folder / name)
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def finished_export(folder: Path) -> Path | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        for name in sorted(os.listdir(folder)):
            is_part = "-of-" in name or name.startswith(".")
            if name.endswith((".safetensors", ".safetensors.index.json")) and not is_part:
                return folder / name
    return None
