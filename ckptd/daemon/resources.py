"""Measures the host's memory, its GPUs' memory, and the daemon's own use."""

import functools
import os
import socket
from contextlib import suppress
from typing import Any

import psutil

from ckptd import __version__
from ckptd.model.status import Gpu, Host, Process


def host() -> Host:
    memory = psutil.virtual_memory()
    return Host(socket.gethostname(), memory.total, memory.available, _gpus())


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


def _gpus() -> tuple[Gpu, ...]:
    if not (nvml := _nvml()):
        return ()
    gpus = []
    with suppress(nvml.NVMLError):
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):
                device = nvml.nvmlDeviceGetHandleByIndex(index)
                memory = nvml.nvmlDeviceGetMemoryInfo(device)
                gpus.append(Gpu(nvml.nvmlDeviceGetName(device), memory.total, memory.used))
    return tuple(gpus)


@functools.cache
def _nvml() -> Any:
    """Return the initialised NVML module, or None if there is no NVIDIA driver.

    Unlike CUDA, NVML opens no context, so it takes no GPU memory.
    """
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml
