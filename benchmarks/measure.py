"""Runs and times whole processes. It imports no torch: a child's peak memory starts at its parent's."""

import os
import platform
import select
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

CKPTD = [str(Path(sys.executable).with_name("ckptd"))]
REPEATS = 3


class Cost(NamedTuple):
    seconds: float
    memory: float  # MB


def machine():
    memory = psutil.virtual_memory().total / 2**30
    return (
        f"{os.cpu_count()} {platform.machine()} cores, {memory:.0f} GiB, Python {platform.python_version()}"
    )


def with_torch(function, *arguments):
    """The command line that calls a function of `with_torch.py`."""
    return [sys.executable, Path(__file__).with_name("with_torch.py"), function, *arguments]


def cost_of(command):
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as messages:
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=messages)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            messages.seek(0)
            raise RuntimeError(f"{command} exited with {process.returncode}:\n{messages.read()}")
    return Cost(time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6)


def side_by_side(commands, before_each, repeats=REPEATS):
    """Medians. The commands take turns, so that a slow minute of the machine's falls on all alike."""
    costs = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            before_each()
            costs[name].append(cost_of(command))
    return {
        name: Cost(statistics.median(c.seconds for c in runs), max(c.memory for c in runs))
        for name, runs in costs.items()
    }


def files_under(path):
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def evict(path):
    for file in files_under(path):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(path):
    subprocess.run(["cat", *files_under(path)], stdout=subprocess.DEVNULL, check=True)


def family(pid):
    return psutil.Process(pid), *psutil.Process(pid).children(recursive=True)


def family_memory(pid):
    """MB resident in a process and all its children. Shared libraries count once for each."""
    total = 0
    with suppress(psutil.Error):
        for process in family(pid):
            with suppress(psutil.Error):
                total += process.memory_info().rss
    return total / 1e6


def family_cost_of(command):
    began, peak = time.perf_counter(), 0.0
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        ended = os.pidfd_open(process.pid)
        while process.poll() is None:
            peak = max(peak, family_memory(process.pid))
            # Often at first, to catch a short command. Then seldom, since each look takes CPU time.
            select.select([ended], [], [], 0.25 if time.perf_counter() - began > 1 else 0.03)
        os.close(ended)
    if process.returncode:
        raise RuntimeError(f"{command} exited with {process.returncode}")
    return Cost(time.perf_counter() - began, peak)
