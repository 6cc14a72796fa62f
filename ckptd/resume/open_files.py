"""The files that processes on this host have open."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ckptd.model.files import Candidate
from ckptd.rights import own_rights


def open_files(pid: int) -> Iterator[tuple[str, str]]:
    """Yield each descriptor's link and its target. psutil would stat each file, and hang on a dead mount."""
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{descriptor}"
            with suppress(OSError):
                yield link, os.readlink(link)


def writer_of(*candidates: Candidate) -> int | None:
    """Return the id of a process that has one of their files open for writing."""
    paths = {f"{candidate.run}/{member.name}" for candidate in candidates for member in candidate.members}
    if not paths:
        return None
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError), own_rights():
            for link, target in open_files(int(process.name)):
                with suppress(OSError):
                    # The link's own permission bits show how the file was opened.
                    if target in paths and os.lstat(link).st_mode & 0o200:
                        return int(process.name)
    return None
