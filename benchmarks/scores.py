"""What it costs to read logged scores, and what that costs a trainer which is logging."""

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.measure import CKPTD, side_by_side

_SCRIPT = Path(__file__).with_name("with_trackers.py")
_PYTHON = Path(sys.prefix, "trainers/bin/python")
_PATH = {"PYTHONPATH": str(_SCRIPT.parents[1] / "tests")}
_KINDS = ("TensorBoard", "W&B", "MLflow files", "MLflow SQLite")
_KEEP = ["--keep-latest", "1", "--metric", "val_loss:min"]


def _call(function, *arguments):
    done = subprocess.run(
        [_PYTHON, _SCRIPT, function, *map(str, arguments)],
        stdout=subprocess.PIPE,
        check=True,
        env=os.environ | _PATH,
    )
    return json.loads(done.stdout or "null")


def scores(scratch):
    yield "Log of 1,000,000 rows", "MB", "`ls`", "Of TensorBoard's", "Peak MB", "Rescan, 1,000 rows", "Rescan"
    rescans = {}
    for kind in _KINDS:
        for count in (1000, 1_000_000):
            _call("write_log", kind, scratch / f"{kind}-{count}", count)
            rescans[kind, count] = _call("time_rescans", kind, scratch / f"{kind}-{count}", count)
    commands = {
        (kind, count): [*CKPTD, "ls", scratch / f"{kind}-{count}/out", *_KEEP] for kind, count in rescans
    }
    costs = side_by_side(commands, lambda: None)
    extra = {kind: costs[kind, 1_000_000].seconds - costs[kind, 1000].seconds for kind in _KINDS}
    for kind in _KINDS:
        files = (scratch / f"{kind}-1000000").rglob("*")
        yield (
            kind,
            f"{sum(file.stat().st_size for file in files) / 1e6:.0f}",
            f"+{extra[kind]:.1f} s",
            f"{extra[kind] / extra[_KINDS[0]]:.1f}x",
            f"{costs[kind, 1_000_000].memory:.0f}",
            *(f"{rescans[kind, count] * 1000:.1f} ms" for count in (1000, 1_000_000)),
        )


def logging(scratch):
    yield (
        "100 rows a second to MLflow's SQLite, for 30 s",
        "Rows",
        "Median call",
        "Slowest call",
        "Saves left",
    )
    for name in ("alone", "beside the daemon"):
        _call("write_log", "MLflow SQLite", project := scratch / name, 1_000_000)
        command = [*CKPTD, "run", project, *_KEEP, "--settle", "0", "--status-file", scratch / "status.json"]
        environment = os.environ | {"CKPTD_RESCAN": "1s"}
        with subprocess.Popen(
            ["true"] if name == "alone" else command, env=environment, stderr=subprocess.DEVNULL
        ) as daemon:
            try:
                rows, median, slowest = _call("log_steadily", project)
            finally:
                daemon.terminate()
        left = len(list((project / "live").glob("*.pt")))
        yield name, rows, f"{median * 1000:.1f} ms", f"{slowest * 1000:.0f} ms", left
