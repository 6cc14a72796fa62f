"""What the NFS tests run on a client: python on_a_client.py FUNCTION ARGUMENT..."""

import os
import random
import sys
import time
from pathlib import Path

from guest import SAVES, steps_in

import ckptd
from ckptd.cli.main import main
from ckptd.engine.reader import Reader


def read_while_pruning(run):
    """Hold the oldest saves, which are the next to go, until the file `stop` appears beside the run."""
    counts = {"held": 0, "too late": 0}
    while not Path(f"{run}.stop").exists():
        time.sleep(random.uniform(0, 2))
        if not (steps := steps_in(run)[:-1][:2]):
            continue
        try:
            point = ckptd.resume_point(f"{run}/step_{random.choice(steps)}", quick=True)
        except (ckptd.TryAgain, ckptd.UsageError):
            point = None
        except ckptd.Damaged as error:
            assert "\n" not in str(error), f"a verdict on a whole save: {error}"
            point = None
        counts["held" if point else "too late"] += 1
        if point:
            with point:
                time.sleep(random.uniform(0, 3))
                for file in (SAVES / "folders" / point.path.name).iterdir():
                    assert (point.path / file.name).read_bytes() == file.read_bytes()
    print(counts)
    assert counts["held"]


def _pause():
    print("paused", flush=True)
    sys.stdin.readline()


def pausing_in_a_read(*arguments):
    def perform(self, task, beat=None, perform=Reader.perform):
        pauses = iter([_pause] if task.kind == "verify" else [])
        return perform(self, task, lambda: next(pauses, lambda: None)())

    Reader.perform = perform
    main(list(arguments))


def pausing_in_a_deletion(count, *arguments):
    renames = []

    def rename(source, target, rename=os.rename, **folders):
        rename(source, target, **folders)
        renames.append(target)
        if len(renames) == int(count):
            _pause()

    os.rename = rename
    main(list(arguments))


def resume_when_told(run):
    """Look at the run, so that its attributes are cached, and resume from it on each line of input."""
    while True:
        try:
            point = ckptd.resume_point(run, hold=0)
            print(point and point.step, flush=True)
        except ckptd.CkptdError as error:
            print(repr(error), flush=True)
        if not sys.stdin.readline():
            return


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
