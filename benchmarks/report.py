"""`report` beside `ls --summary`, on a tree that the daemon has read."""

import os
import time

from benchmarks.measure import CKPTD, cost_of, family_cost_of, side_by_side, with_torch


def report(scratch):
    yield "Checkpoints", "`ls --summary`", "`report -o`", "Ratio", "The page"
    for runs, saves in ((50, 20), (500, 20), (1, 10_000)):
        root, page = scratch / f"{runs}x{saves}", scratch / "report.html"
        cost_of(with_torch("write_small_saves", root, runs, saves))
        _age(root)
        flags = ["--status-file", scratch / "status.json", "--settle", 0]
        family_cost_of([*CKPTD, "run", "--once", root, *flags])
        commands = {"ls": [*CKPTD, "ls", "--summary", root], "report": [*CKPTD, "report", root, "-o", page]}
        listing, own = side_by_side(commands, lambda: None).values()
        yield (
            f"{runs * saves:,} in {runs} run{'s' * (runs > 1)}",
            *(f"{cost.seconds:.1f} s, {cost.memory:.0f} MB" for cost in (listing, own)),
            f"{own.seconds / listing.seconds:.2f}",
            f"{page.stat().st_size / 1e6:.2f} MB",
        )


def _age(root):
    """Make the runs a week old, so that `retire` is planned for each of them too."""
    then = time.time() - 7 * 86400
    for save in root.glob("*/step_*"):
        written = then + int(save.name.partition("_")[2])
        for path in (*save.iterdir(), save):
            os.utime(path, (written, written))
