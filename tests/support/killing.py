"""Kills a trainer from inside, at a chosen moment of a chosen save. The trainer's script is unchanged.

python killing.py NAME N SCRIPT ARGUMENT...
"""

import os
import runpy
import signal
import sys
from contextlib import suppress
from pathlib import Path


def files_under(run):
    found = set()
    for folder, folders, files in os.walk(run):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in (name for name in files if "." in name[1:]):
            with suppress(FileNotFoundError):  # a daemon may be pruning an earlier save
                found.add((folder, name, os.stat(f"{folder}/{name}").st_size > 0))
        found |= {(folder, name, True) for name in folders}
    return found


def kill_at_boundary(run, name, count):
    """From the first mention of `name`, a boundary is each file that appears or gets its first bytes."""
    seen, left = None, count

    def look(frame, event, called):
        nonlocal seen, left
        is_io = event == "c_return" and any(word in called.__name__ for word in _CALLS)
        if is_io and (now := files_under(run)) != seen:
            seen, left = now, left - 1
            if left < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, arguments):
        nonlocal seen
        if seen is None and event in ("open", "os.mkdir", "os.rename") and name in str(arguments):
            seen = ()
            seen = files_under(run)
            sys.setprofile(look)

    sys.addaudithook(audit)


_CALLS = ("open", "write", "mkdir", "rename", "serialize", "__exit__", "close", "sendfile")

if __name__ == "__main__":
    _, save, boundary, *sys.argv = sys.argv
    kill_at_boundary(Path(sys.argv[1]), save, int(boundary))
    runpy.run_path(sys.argv[0], run_name="__main__")
