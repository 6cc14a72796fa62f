"""Measures the host's memory, its GPUs' memory, and the daemon's own use, which it keeps low."""

import functools
import os
import socket
import time
from contextlib import ExitStack, suppress

import psutil

from ckptd import __version__
from ckptd.model.status import Gpu, Host, Process

# Without persistence mode, each start of NVML takes seconds.
_GPU_PERIOD_S = 60


def host() -> Host:
    memory = psutil.virtual_memory()
    return Host(
        socket.gethostname(), memory.total, memory.available, _gpus(int(time.monotonic() // _GPU_PERIOD_S))
    )


def own_use(started: float, workers: list[int]) -> Process:
    """Return the memory and CPU time of the daemon and its workers.

    Other child processes are left out, because under `exec` the trainer is one of them.
    """
    memory, cpu = 0, 0.0
    for pid in (os.getpid(), *workers):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            memory += process.memory_info().rss
            cpu += sum(process.cpu_times()[:2])
    return Process(os.getpid(), __version__, started, memory, round(cpu, 2))


def lower_priority(process: psutil.Process) -> None:
    """Have a process give way to training, and be the first that is killed for memory."""
    with suppress(OSError, psutil.Error):
        process.nice(min(19, process.nice() + 10))
    with suppress(AttributeError, OSError, psutil.Error):
        # Not the idle class: beside a data loader that never pauses, it would never read at all.
        process.ionice(psutil.IOPRIO_CLASS_BE, 7)
    with suppress(OSError), open(f"/proc/{process.pid}/oom_score_adj", "w") as score:
        score.write("1000")


@functools.lru_cache(maxsize=1)
def _gpus(period: int) -> tuple[Gpu, ...]:
    """Ask NVML, once for each `period`. Unlike CUDA, it opens no context and so takes no GPU memory."""
    gpus = []
    # A faulty driver makes the bindings raise more than NVMLError, and these figures are only for show.
    with suppress(Exception), ExitStack() as session:
        import pynvml as nvml

        nvml.nvmlInit()
        session.callback(nvml.nvmlShutdown)  # an open session blocks GPU resets and MIG changes
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(Exception):
                device = nvml.nvmlDeviceGetHandleByIndex(index)
                memory = nvml.nvmlDeviceGetMemoryInfo(device)
                name = f"GPU {index}"
                with suppress(UnicodeDecodeError):  # as with driver 555 on WSL
                    name = nvml.nvmlDeviceGetName(device)
                gpus.append(Gpu(name, memory.total, memory.used))
    return tuple(gpus)
