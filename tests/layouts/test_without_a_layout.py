"""Libraries that ckptd has no layout for write six saves, and go on from what ckptd leaves of them."""

import os
import subprocess
import sys

import pytest
from support.driving import cli, codes, listed, tend
from support.processes import ROOT
from support.saves import truncate

pytestmark = pytest.mark.trainers


def train(library, *paths):
    command = [sys.executable, ROOT / "tests/runs/without_a_layout.py", library, *paths]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"KERAS_BACKEND": "torch"}
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def saves_in(run):
    return sorted((path for path in run.iterdir() if path.name != ".ckptd"), key=os.path.getmtime)


@pytest.mark.parametrize(
    ("library", "metric", "count"),
    [("stable_baselines", None, 160), ("keras", "val_loss:min", 10), ("speechbrain", "WER:min", 5)],
)
def test_the_library_resumes_after_pruning_and_a_torn_save(run, library, metric, count):
    train(library, run)
    saves = saves_in(run)
    assert [row["state"] for row in listed(run)["checkpoints"]] == ["good"] * 6
    truncate(saves[5] / "optimizer.ckpt" if saves[5].is_dir() else saves[5])
    rules = {"latest": 1} | ({"metric": metric} if metric else {})
    assert codes(tend(run, **rules)) == {"incomplete"}
    assert saves_in(run) == ([saves[2]] if metric else []) + saves[4:]

    assert cli("repair", run, "--settle", 0).code == 0
    point = cli("resume", run, "--hold", 0).path
    assert point == saves[4] and train(library, run, point).split() == [str(count)]
    assert codes(tend(run, **rules)) == set() and len(saves_in(run)) == 1 + bool(metric)
    assert not point.exists() and cli("resume", run).path == saves_in(run)[-1]
