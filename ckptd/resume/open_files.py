"""Whether some process on this host has a checkpoint's files open for writing."""

import os
from contextlib import suppress
from pathlib import Path

from ckptd.model.files import Candidate
from ckptd.rights import own_rights


def writer_of(*candidates: Candidate) -> int | None:
    """Return the id of a writer. psutil would stat every open file, and so hang on any dead mount."""
    paths = {f"{candidate.run}/{member.name}" for candidate in candidates for member in candidate.members}
    if not paths:
        return None
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError), own_rights():
            for descriptor in os.listdir(process / "fd"):
                with suppress(OSError):
                    link = f"{process}/fd/{descriptor}"
                    # The link's own permission bits show how the file was opened.
                    if os.readlink(link) in paths and os.lstat(link).st_mode & 0o200:
                        return int(process.name)
    return None
