"""Averaging and inspecting, and two tools that convert or check a single file."""

import shutil
import sys
from pathlib import Path

from benchmarks.measure import CKPTD, cost_of, side_by_side, warm, with_torch
from benchmarks.reading import written

PEERS = Path(sys.prefix, "peers/bin")
_CONVERT = """
import sys
from pt_loader import PtCheckpoint
PtCheckpoint.load(sys.argv[1]).export(format="safetensors", dir=sys.argv[2])
"""


def _row(work, peer, commands, scratch, source):
    def afresh():
        for folder in (scratch / "out", scratch / "run/.ckptd"):
            shutil.rmtree(folder, ignore_errors=True)
        (scratch / "out").mkdir()
        warm(source)
        cost_of(["sync", "--file-system", scratch])

    own, other = side_by_side(dict(enumerate(commands)), afresh).values()
    cells = (f"{cost.seconds:.2f} s, {cost.memory:.0f} MB" for cost in (own, other))
    return work, next(cells), peer, next(cells), f"{other.seconds / own.seconds:.1f}"


def after_training(scratch):
    yield "Work", "ckptd", "Peer", "The peer", "Times its speed"
    run, out = scratch / "run", scratch / "out"
    first = written(scratch, "step_1.pt", "write_weights", 1e9)
    ours, theirs = [*CKPTD, "export", first, "-o", out], [PEERS / "python", "-c", _CONVERT, first, out]
    yield _row("Convert 1 GB of weights", "pt-safe-loader 0.1.4", [ours, theirs], scratch, first)
    cost_of([*CKPTD, "export", first, "-o", scratch / "exported"])
    file = scratch / "exported/model.safetensors"
    commands = [[*CKPTD, "verify", file], [PEERS / "sft", "check", file]]
    yield _row("Check a 1 GB safetensors file", "sft-cli 0.2.2", commands, scratch, file)
    for step in range(2, 6):
        cost_of(with_torch("write_weights", run / f"step_{step}.pt", 1e9))
    commands = [[*CKPTD, "export", run, "--average", 5, "-o", out], with_torch("average", run, out / "mean")]
    yield _row("Average five 1 GB models", "torch, with a synced `save_file`", commands, scratch, run)
    shutil.rmtree(scratch / "exported")
    large = written(scratch, "step_1.pt", "write_file", 10e9, 900, "float32")
    commands = {"ckptd": [*CKPTD, "inspect", large]}
    (cost,) = side_by_side(commands, lambda: None).values()
    yield "`inspect` a 10 GB save", f"{cost.seconds:.2f} s, {cost.memory:.0f} MB", "", "", ""
