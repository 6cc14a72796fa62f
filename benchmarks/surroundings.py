"""What a save or a `resume` costs because of the things around it. Each row has a case and its baseline."""

import itertools
import os
import shutil
import statistics
import time
from contextlib import ExitStack

from benchmarks.measure import CKPTD, cost_of, family_cost_of, side_by_side, with_torch
from benchmarks.watching import daemon, family_cpu, read_json

_SAVES = 20


def _first_resume(scratch):
    cost_of(with_torch("write_trainer_saves", scratch / "100", 100))
    for name in ("checkpoint-99000", "checkpoint-100000"):
        shutil.copytree(scratch / "100" / name, scratch / "2" / name)

    def forget():
        for folder in ("100", "2"):
            shutil.rmtree(scratch / folder / ".ckptd", ignore_errors=True)

    costs = side_by_side({folder: [*CKPTD, "resume", scratch / folder] for folder in ("100", "2")}, forget)
    return [cost.seconds for cost in costs.values()]


def _status_folder(root):
    (folder := root.with_suffix(".status")).mkdir(exist_ok=True)
    return folder


def _cpu_for_a_save(scratch, roots, *flags, first=20_001):
    """Each root's mean over some small saves, which are made in turns. No full scan falls among them."""
    seconds = {root: [] for root in roots}
    flags = ("--rescan", "1h", "--settle", "0", "--set", "export=none", *flags)
    with ExitStack() as stack:
        daemons = {root: stack.enter_context(daemon(_status_folder(root), root, *flags)) for root in roots}
        for step, root in itertools.product(range(first, first + _SAVES + 1), roots):
            before = family_cpu(daemons[root].pid)
            source = scratch / f"source/run0/step_{step - first + 1}"
            shutil.copytree(source, root / f"run0/step_{step}", copy_function=shutil.copy)
            while read_json(root / "run0/.ckptd/index.json").get("resume") != f"step_{step}":
                time.sleep(0.02)
            time.sleep(0.5)
            seconds[root].append(family_cpu(daemons[root].pid) - before)
    return [statistics.mean(timings[1:]) for timings in seconds.values()]  # the first also starts a worker


def _beside_other_files(scratch):
    for number in range(300):
        (folder := scratch / f"crowded/data/{number}").mkdir(parents=True)
        for name in range(1000):
            os.close(os.open(folder / f"{name}.jpg", os.O_CREAT))
    for flag in (("--budget", "1TB"), ("--min-free", "1MB")):
        shutil.rmtree(scratch / "crowded/run0", ignore_errors=True)
        yield from _cpu_for_a_save(scratch, [scratch / "crowded"], "--keep-latest", "3", *flag)


def _cached_items(scratch):
    for name, count in (("cache", 15_000), ("tiny", 2)):
        cost_of(with_torch("write_cached_items", scratch / name, count))
    costs = side_by_side(
        {folder: [*CKPTD, "ls", scratch / folder] for folder in ("cache", "tiny")}, lambda: None
    )
    return [cost.seconds for cost in costs.values()]


def _after_rotation(scratch):
    for name, count in (("rotated", 10_000), ("young", 3)):
        cost_of(with_torch("write_small_saves", root := scratch / name, 1, count))
        family_cost_of(
            [*CKPTD, "run", root, "--once", "--settle", "0", "--status-file", scratch / "status.json"]
        )
        for step in range(1, count - 2):
            shutil.rmtree(root / f"run0/step_{step}")
    return _cpu_for_a_save(scratch, [scratch / "rotated", scratch / "young"])


def surroundings(scratch):
    yield "Work", "Time", "Baseline", "Its time", "Ratio"
    cost_of(with_torch("write_small_saves", scratch / "source", 1, _SAVES + 1))
    for work, baseline, measure in (
        ("A first `resume` among 100 Trainer saves with long logs", "Among 2", _first_resume),
        ("CPU for a save under `--budget`, beside 300,000 files", "With `--min-free`", _beside_other_files),
        ("`ls` of a folder of 15,000 cached `000001.pt` files", "Of 2 such files", _cached_items),
        ("CPU for a save after 10,000 were rotated away", "In a new run", _after_rotation),
    ):
        own, other = measure(scratch)
        yield work, f"{own:.3f} s", baseline, f"{other:.3f} s", f"{own / other:.1f}"
