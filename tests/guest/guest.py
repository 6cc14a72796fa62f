"""What the tests in the guest share. The guest's processor is emulated, so every wait is long."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

HERE, SAVES = Path(__file__).parent, Path("/srv/saves")
AS_ALICE = ["setpriv", "--reuid=alice", "--regid=alice", "--clear-groups", "env", "HOME=/home/alice"]


def sh(script, prefix=(), codes=(0,), seconds=600):
    done = subprocess.run([*prefix, "bash", "-ec", script], capture_output=True, text=True, timeout=seconds)
    assert done.returncode in codes, f"{script} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def soon(condition, seconds=300, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"it never happened\n{explain()}"
        time.sleep(0.5)
    return result


def steps_in(run):
    return sorted(int(match[1]) for name in os.listdir(run) if (match := re.match(r"step_(\d+)", name)))


def give(run, *steps, kind="files"):
    """Put saves into a run, as alice."""
    names = " ".join(f"step_{step}{'' if kind == 'folders' else '.pt'}" for step in steps)
    sh(f"mkdir -p {run}; cd {SAVES / kind}; cp -r {names} {run}", AS_ALICE)


def noted(run, field):
    """Return what the stand-in trainer has logged under this name."""
    log = Path(f"{run}.log")
    lines = map(json.loads, log.read_text().splitlines() if log.exists() else ())
    return [line[field] for line in lines if field in line]
