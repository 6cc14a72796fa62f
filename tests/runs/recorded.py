"""Runs another script, and copies its folder from inside the training, around two of its saves.

    first-save/N/   each time a file appeared, grew or moved, from the first optimizer step to that save's end
    in-progress/N/  once, at the optimizer step after the fourth save
    fifth-save/N/   each time a file appeared, grew or moved, from then to that save's end
    finished/       where it trained, to its end

The trainer stands still during a copy and flushes nothing for it, so a copy is what SIGKILL would leave.
"""

import importlib
import itertools
import os
import subprocess
import sys
import tempfile
import threading

import torch.distributed as dist
from support.processes import forked
from support.trainers import TRAINERS
from torch.optim.optimizer import register_optimizer_step_pre_hook

_CALLS = ("open", "write", "mkdir", "rename", "replace", "link", "serialize", "__exit__", "close", "sendfile")


def files_under(root):
    """The size and inode of each. What a daemon keeps there is left out."""
    found = {}
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if name != ".ckptd"]
        for name in (*folders, *files):
            status = os.lstat(f"{folder}/{name}")
            found[folder, name] = status.st_size, status.st_ino
    return found


def train_and_interrupt(which, root, interrupt):
    """Train in a fork, whose first rank calls `interrupt` with the name of each moment while it waits."""
    name, *arguments = which.split()
    script = importlib.import_module(f"runs.{name}")  # here, so that later forks find it imported
    saves = [root / TRAINERS[which].folder / save for save in TRAINERS[which].names]
    seen, watched = None, None

    def on_call(frame, event, called):
        nonlocal seen
        is_io = watched and event == "c_return" and any(word in called.__name__ for word in _CALLS)
        if is_io and files_under(root) != seen:
            interrupt(watched)
            seen = files_under(root)

    def on_first_rank():
        nonlocal seen, watched
        made = max((number for number, save in enumerate(saves, 1) if save.exists()), default=0)
        coming = {0: "first-save", 4: "fifth-save"}.get(made)
        if coming == watched:
            return
        sys.setprofile(None)
        if made == 4:
            interrupt("in-progress")
        seen, watched = files_under(root), coming
        sys.setprofile(on_call if watched else None)

    def on_step(*_):
        if not dist.is_initialized():
            on_first_rank()
            return
        if dist.get_rank() == 0:
            on_first_rank()
        dist.barrier()

    def train(scratch):
        # Lightning writes to a temporary file. From another filesystem it copies that in place, and can tear.
        tempfile.tempdir = scratch
        threading.setprofile(on_call)  # an asynchronous save is written by a thread
        register_optimizer_step_pre_hook(on_step)
        script.main(root, *arguments)

    root.mkdir(parents=True)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        forked(train, scratch)


def copy_run(source, target):
    """With its times, symlinks and hard links."""
    target.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cp", "-a", source, target], check=True)
    return target


def main(out_dir, *which):
    root, numbers = out_dir / "finished", itertools.count()
    train_and_interrupt(
        " ".join(which), root, lambda moment: copy_run(root, out_dir / moment / f"{next(numbers):03d}")
    )
