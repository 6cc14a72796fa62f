"""A trainer that starts at once, since it only copies saves that torch has written beforehand.

python stand_in.py SAVES RUN LAST [--fault crash@3]... [--resume_from_checkpoint PATH]

A fault happens at its step the first time only or, with `!` at its end, every time. Beside the run it
leaves a log with a line for each launch. On SIGTERM it saves once more, and exits 0.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path


def copy(source, target, seconds, halfway, share):
    files = sorted(source.iterdir()) if source.is_dir() else [source]
    for file in files[share]:
        path = target / file.name if source.is_dir() else target
        path.parent.mkdir(parents=True, exist_ok=True)
        content = file.read_bytes()
        with path.open("wb", buffering=0) as stream:
            stream.write(content[: len(content) // 2])
            os.fsync(stream.fileno())
            halfway()
            time.sleep(seconds / len(files))
            stream.write(content[len(content) // 2 :])


def note(run, **fields):
    with Path(f"{run}.log").open("a") as log:
        print(json.dumps({"time": time.time(), **fields}), file=log)


def happens(options, fault, step):
    done = Path(f"{options.run}.{fault}-{step}")
    if f"{fault}@{step}" in options.fault and not done.exists():
        done.touch()
        return True
    return f"{fault}@{step}!" in options.fault


def train(options):
    start = (
        int(re.findall(r"\d+", options.resume_from_checkpoint)[-1]) if options.resume_from_checkpoint else 0
    )
    options.run.parent.mkdir(parents=True, exist_ok=True)
    stopping = []
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    share = slice(None)
    if options.share:
        share = slice(int(os.environ["PET_NODE_RANK"]), None, int(os.environ["PET_NNODES"]))
        assert not start or os.listdir(options.resume_from_checkpoint)[1:], "it must have the other's files"
    note(options.run, start=start)
    for step in range(start + 1, options.last + 1):
        time.sleep(options.pause)
        if happens(options, "worker", step):  # one that has neither its parent nor its environment
            note(options.run, worker=subprocess.Popen(["/bin/sleep", "600"], env={}).pid)
            time.sleep(3)
        while happens(options, "hang", step):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            note(options.run, hanging=step)
            time.sleep(600)
        if happens(options, "wait", step):
            while not stopping:
                time.sleep(0.05)
        if happens(options, "exit", step):
            sys.exit(7)

        def halfway(step=step):
            if happens(options, "crash", step):
                note(options.run, killed=step)
                os.kill(os.getpid(), signal.SIGKILL)

        folder = options.saves / ("nan" if happens(options, "nan", step) else "")
        source = next(file for file in folder.iterdir() if file.stem == f"step_{step}")
        copy(source, options.run / source.name, options.saving, halfway, share)
        if stopping:
            return note(options.run, stopped=step, signals=len(stopping))
    return note(options.run, finished=options.last)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name, kind in (("saves", Path), ("run", Path), ("last", int)):
        parser.add_argument(name, type=kind)
    parser.add_argument("--fault", action="append", default=[])
    parser.add_argument("--pause", type=float, default=0.0, help="seconds between saves")
    parser.add_argument("--saving", type=float, default=0.0, help="seconds that a save takes")
    parser.add_argument("--share", action="store_true", help="write only this node's part of the files")
    parser.add_argument("--resume_from_checkpoint")
    train(parser.parse_args())
