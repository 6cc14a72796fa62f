"""The daemon: how soon it answers, how it scales, and what it costs a trainer."""

import itertools
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from benchmarks.measure import (
    CKPTD,
    cost_of,
    family,
    family_cost_of,
    family_memory,
    side_by_side,
    warm,
    with_torch,
)

_TRAINING_ROUNDS = 10
_ZIP_TEST = """
import glob, sys, zipfile
assert not any(zipfile.ZipFile(path).testzip() for path in glob.glob(f"{sys.argv[1]}/*/*/*.pt"))
"""
_ONE_PASS = """
import sys, time
from pathlib import Path
from ckptd.config.loading import load_settings
from ckptd.daemon.workers import Throttle, WorkerPool
from ckptd.engine.reconciler import Reconciler
settings = load_settings(None, {"keep.latest": 100000, "settle": 0}, [Path(sys.argv[1])])
workers = WorkerPool(lambda: None, Throttle(None), Throttle(None), None)
reconciler, times = Reconciler(settings.watch, settings, workers), []
for _ in range(6):
    began = time.perf_counter()
    reconciler.hint(None)
    reconciler.reconcile()
    times.append(time.perf_counter() - began)
    assert not reconciler.has_work, "a restart must read nothing again"
print(sorted(times[1:])[2])
"""


def read_json(path):
    with suppress(FileNotFoundError):
        return json.loads(path.read_bytes())
    return {}


@contextmanager
def daemon(scratch, *arguments, waits=True):
    status = scratch / "status.json"
    status.unlink(missing_ok=True)
    command = [*CKPTD, "run", "--status-file", status, *arguments]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            while waits and not read_json(status).get("ready"):
                time.sleep(0.1)
            yield process
        finally:
            process.terminate()


def latency(scratch):
    yield "Question", "Median", "Worst"
    cost_of(with_torch("write_small_saves", scratch / "source", 1, 20))
    (run := scratch / "run").mkdir()
    delays = []
    with daemon(scratch, run):
        for step in range(1, 21):
            shutil.copytree(
                scratch / f"source/run0/step_{step}", run / f"step_{step}", copy_function=shutil.copy
            )
            written = time.perf_counter()
            while read_json(run / ".ckptd/index.json").get("resume") != f"step_{step}":
                time.sleep(0.005)
            delays.append(time.perf_counter() - written)
            time.sleep(0.5)
        yield (
            "From a small save's last byte to the index",
            f"{statistics.median(delays):.2f} s",
            f"{max(delays):.2f} s",
        )
        for label, command in {
            "`ckptd resume`, 20 small saves": ["resume", run],
            "`ckptd status --ready`": ["status", "--status-file", scratch / "status.json", "--ready"],
        }.items():
            times = [cost_of([*CKPTD, *command]).seconds for _ in range(10)]
            yield label, f"{statistics.median(times):.2f} s", f"{max(times):.2f} s"


def start_up(scratch):
    yield "Work", "Time", '`python -c "import numpy"`', "Ratio"
    cost_of(with_torch("write_small_saves", scratch, 1, 1))
    commands = {
        "ckptd": [*CKPTD, "resume", scratch / "run0"],
        "numpy": [sys.executable, "-c", "import numpy"],
    }
    afresh = partial(shutil.rmtree, scratch / "run0/.ckptd", ignore_errors=True)
    ours, peer = side_by_side(commands, afresh, repeats=21).values()
    yield "`resume` of one tiny save", *_beside(ours, peer)


def first_pass(scratch):
    yield "First `run --once`", "Time", "`testzip` of each file, in one process", "Ratio"
    for runs, saves in ((250, 20), (1, 5000)):
        cost_of(with_torch("write_small_saves", root := scratch / f"{runs}x{saves}", runs, saves))
        once = [*CKPTD, "run", root, "--once", "--status-file", scratch / "status.json", "--settle", "0"]
        commands = {"ckptd": once, "zipfile": [sys.executable, "-c", _ZIP_TEST, root]}
        ours, peer = side_by_side(commands, partial(_as_never_seen, root)).values()
        yield f"{runs * saves:,} small saves in {runs} run{'s' * (runs > 1)}", *_beside(ours, peer)


def _as_never_seen(root):
    for state in root.glob("*/.ckptd"):
        shutil.rmtree(state)
    os.sync()
    for run in root.iterdir():
        warm(run)


def _beside(ours, peer):
    return f"{ours.seconds:.2f} s", f"{peer.seconds:.2f} s", f"{ours.seconds / peer.seconds:.1f}"


def _changed_since(root, when):
    return sum(path.lstat().st_ctime > when for path in root.rglob("*"))


def idle_cost(scratch, root):
    with daemon(scratch, root, "--settle", "0", "--keep-latest", "100000") as process:
        time.sleep(10)
        return _while_idle(process)


def _while_idle(process):
    before = family_cpu(process.pid)
    time.sleep(120)
    share = (family_cpu(process.pid) - before) / 120
    return [f"{share:.2%}", f"{family_memory(process.pid):.0f} MB"]


def many_runs(scratch):
    """The first pass of `run --once`, and of a daemon that then idles with no restart."""
    yield "100,000 saves in 5,000 runs", "First pass", "Idle CPU afterwards", "Idle memory"
    cost_of(with_torch("write_small_saves", root := scratch / "runs", 5000, 20))
    flags = ["--settle", "0", "--keep-latest", "100000"]
    once = family_cost_of([*CKPTD, "run", root, "--once", "--status-file", scratch / "status.json", *flags])
    yield "`run --once`", f"{once.seconds:.0f} s, {once.memory:.0f} MB", "-", "-"
    for state in list(root.glob("*/.ckptd")):
        shutil.rmtree(state)
    began, peak = time.perf_counter(), 0.0
    with daemon(scratch, root, *flags, waits=False) as process:
        while len(list(root.glob("*/.ckptd/exports"))) < 5000:
            for _ in range(20):
                peak = max(peak, family_memory(process.pid))
                time.sleep(0.25)
        first = f"{time.perf_counter() - began:.0f} s, {peak:.0f} MB"
        time.sleep(60)
        yield "A daemon", first, *_while_idle(process)


def scale(scratch):
    yield (
        "Checkpoints",
        "First pass",
        "Unchanged pass",
        "Idle CPU",
        "Idle memory",
        "Files written",
        "Pruning to 3",
    )
    for runs, saves in ((50, 20), (500, 20), (1, 1000), (1, 10_000)):
        root, flags = scratch / f"{runs}x{saves}", ["--settle", "0", "--keep-latest"]
        cost_of(with_torch("write_small_saves", root, runs, saves))
        once = [*CKPTD, "run", root, "--once", "--status-file", scratch / "status.json", *flags]
        first = family_cost_of([*once, 100_000])
        quiet_since = time.time()
        unchanged = float(subprocess.check_output([sys.executable, "-c", _ONE_PASS, root]))
        idle = idle_cost(scratch, root) if runs * saves >= 10_000 else ["-", "-"]
        written = _changed_since(root, quiet_since)
        pruning = family_cost_of([*once, 3, "--set", "trash=0s"])
        assert len(list(root.glob("*/step_*"))) == 3 * runs
        label = f"{runs * saves:,} in {runs} run{'s' * (runs > 1)}"
        yield (
            label,
            f"{first.seconds:.1f} s, {first.memory:.0f} MB",
            f"{unchanged:.2f} s",
            *idle,
            written,
            f"{pruning.seconds:.1f} s",
        )


def family_cpu(pid):
    return sum(sum(process.cpu_times()[:4]) for process in family(pid))


def _signal_family(pid, number):
    psutil.Process(pid).send_signal(number)  # first, so that it starts no child meanwhile
    for process in family(pid):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _two_saves(trainer, pid):
    """Seconds beside a frozen and a working daemon. Each gets 100 steps and one save."""
    seconds = {signal.SIGSTOP: 0.0, signal.SIGCONT: 0.0}
    for action, number in zip(["save", *["step"] * 100] * 2, itertools.cycle(seconds)):
        _signal_family(pid, number)
        print(action, file=trainer.stdin, flush=True)
        seconds[number] += float(trainer.stdout.readline())
    return seconds.values()


def training(scratch):
    """The daemon is frozen for every other step, since a machine's speed drifts by more than it costs.

    All its work then falls on the other steps, and what these take longer is its whole cost.
    """
    yield "Trainer's threads", "100 steps and a save", "Slower beside the daemon", "Daemon's CPU a save"
    for threads in (1, 2):
        (run := scratch / f"run{threads}").mkdir()
        command = with_torch("train", run, str(threads))
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as trainer,
            daemon(scratch, run, "--keep-latest", "2", "--settle", "2s") as process,
        ):
            _two_saves(trainer, process.pid)
            cpu_before = family_cpu(process.pid)
            rounds = [_two_saves(trainer, process.pid) for _ in range(_TRAINING_ROUNDS)]
            cpu = (family_cpu(process.pid) - cpu_before) / (2 * _TRAINING_ROUNDS)
            assert len(list(run.glob("step_*"))) <= 3, "the daemon must have kept up"
            assert list(run.rglob("*.safetensors"))
        losses = [(beside - alone) / (2 * alone) for alone, beside in rounds]
        margin = 2 * statistics.stdev(losses) / len(losses) ** 0.5
        slower = f"{statistics.mean(losses):.1%} ± {margin:.1%}"
        yield threads, f"{statistics.mean(alone for alone, _ in rounds):.1f} s", slower, f"{cpu:.2f} s"
