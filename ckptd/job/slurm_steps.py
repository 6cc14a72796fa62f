"""Asks the tasks of an `srun` to stop. srun itself answers SIGTERM or SIGHUP by sending them SIGKILL."""

import os
import re
import signal
import socket
import subprocess
from contextlib import suppress

import psutil

_FATAL_TO_TASKS = (signal.SIGTERM, signal.SIGHUP)
_PATIENCE_S = 30.0


def send_signal(process: psutil.Process, number: int) -> None:
    """Send a signal to a process or, for an srun that would kill its tasks, to those. Raises psutil.Error."""
    if not (number in _FATAL_TO_TASKS and is_srun(process) and _signal_steps(process, number)):
        process.send_signal(number)


def is_srun(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.name() == "srun"
    return False


def is_task_of_another_step(process: psutil.Process) -> bool:
    """Whether Slurm has started it for an srun, which is therefore not its parent."""
    with suppress(psutil.Error, OSError):
        return process.environ().get("SLURM_STEP_ID") not in (None, os.environ.get("SLURM_STEP_ID"))
    return False


def _signal_steps(srun: psutil.Process, number: int) -> bool:
    """Return False if it has no step yet, or Slurm does not answer."""
    with suppress(OSError, subprocess.SubprocessError):
        if steps := _steps_of(srun):
            _ask_slurm("scancel", f"--signal={number:d}", *steps)
            return True
    return False


def _steps_of(srun: psutil.Process) -> list[str]:
    """Return the ids of its steps alone, since the job may have others, and this process may be in one."""
    # Outside an allocation, srun has made a job of its own.
    job = [os.environ["SLURM_JOB_ID"]] if "SLURM_JOB_ID" in os.environ else []
    own = socket.gethostname().partition(".")[0], str(srun.pid)
    steps = []
    for line in _ask_slurm("scontrol", "--oneliner", "show", "step", *job).splitlines():
        found = re.match(r"StepId=(\S+) .* SrunHost:Pid=([^.:\s]+)\S*:(\d+)", line)
        if found and found.group(2, 3) == own:
            steps.append(found[1])
    return steps


def _ask_slurm(*command: str) -> str:
    # A user's defaults for scancel could make it ask for confirmation, or signal the batch script too.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SCANCEL_")}
    return subprocess.run(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_PATIENCE_S,
        check=True,
        start_new_session=True,
    ).stdout
