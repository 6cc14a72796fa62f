"""How each command's time and memory grow with ten times the saves, the files or the tensors."""

import os
import shutil

from benchmarks.measure import CKPTD, cost_of, family_cost_of, with_torch

# For each: the smaller count, and what writes a run in which there are that many.
SHAPES = {
    "saves in one run": (200, lambda root, count: ("write_small_saves", root, 1, count)),
    "runs of 10 saves": (20, lambda root, count: ("write_small_saves", root, count, 10)),
    "files in each save": (100, lambda root, count: ("write_wide_saves", root / "run0", count, 3)),
    "tensors in each save": (3000, lambda root, count: ("write_wide_saves", root / "run0", 1, count)),
}


def _commands(scratch):
    """In an order in which each finds what it needs."""
    root, mirror = scratch / "runs", scratch / "mirror"
    run, first, second = root / "run0", root / "run0/step_1", root / "run0/step_2"
    once = ["run", root, "--once", "--settle", "0", "--status-file", scratch / "status.json"]
    return {
        "ls": ["ls", root, "--settle", "0"],
        "verify": ["verify", root],
        "run --once": once,
        "run --once --mirror": [*once, "--mirror", mirror],
        "ls --mirror": ["ls", root, "--mirror", mirror],
        "restore --all": ["restore", mirror / "run0", scratch / "restored", "--all"],
        "resume": ["resume", run, "--hold", "0"],
        "exec": ["exec", run, "--", "true"],
        "why": ["why", run],
        "inspect": ["inspect", second],
        "diff": ["diff", first, second],
        "export": ["export", run, "-o", scratch / "weights"],
        "pin": ["pin", first],
        "unpin": ["unpin", first],
        "score": ["score", second, "bleu=1"],
        "reject": ["reject", first],
        "accept": ["accept", first],
        "repair": ["repair", run],
        "doctor": ["doctor", root],
        "report": ["report", root, "-o", scratch / "report.html"],
        "run --once, to the trash": [*once, "--keep-latest", "1"],
        "undelete": ["undelete", root],
        "retire": ["retire", run, "-o", scratch / "retired", "--idle", "0s", "--no-best", "--yes"],
    }


def _costs(scratch, writer):
    (scratch / "mirror").mkdir(parents=True)
    cost_of(with_torch(*writer))
    os.sync()
    costs = {
        name: (family_cost_of if name.startswith("run") else cost_of)([*CKPTD, *arguments])
        for name, arguments in _commands(scratch).items()
    }
    shutil.rmtree(scratch)
    return costs


def growth(scratch):
    yield "Ten times the", "Command", "Time", "Factor", "Memory", "Factor"
    for shape, (count, writer) in SHAPES.items():
        folder = scratch / "tree"
        small, large = (_costs(folder, writer(folder / "runs", n)) for n in (count, 10 * count))
        for name, (seconds, memory) in large.items():
            factors = seconds / small[name].seconds, memory / small[name].memory
            cells = f"{seconds:.2f} s", f"{factors[0]:.1f}", f"{memory:.0f} MB", f"{factors[1]:.1f}"
            yield f"{shape} ({10 * count:,})", f"`{name}`", *cells
