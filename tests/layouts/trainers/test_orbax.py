"""Real Orbax in a campaign, since JAX is large, and its documented files in the quick suite."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.driving import cli, codes, index_of, resumed, tend
from support.saves import flip_bit

SCRIPT = """
import sys, numpy, orbax.checkpoint as ocp
options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"], best_mode="min")
with ocp.CheckpointManager(sys.argv[1], options=options) as manager:
    if manager.latest_step():
        assert manager.restore(manager.latest_step(), args=ocp.args.StandardRestore())["params"][0] == 40
    for step in map(int, sys.argv[2:]):
        state = {"params": numpy.full(1000, step), "opt_state": numpy.ones(8)}
        manager.save(step, args=ocp.args.StandardSave(state), metrics={"loss": abs(step - 20) + 1})
"""


def build(run, *steps):
    for step in steps:
        (item := run / f"{step}/default").joinpath("d").mkdir(parents=True)
        (item / f"d/{step:032x}").write_bytes(os.urandom(300))
        (item / "manifest.ocdbt").write_bytes(
            bytes.fromhex("0cdb3a2a") + (20).to_bytes(8, "little") + os.urandom(8)
        )
        (item / "_METADATA").write_text(
            json.dumps({"tree_metadata": {"('opt_state',)": {}}, "use_ocdbt": True})
        )
        metadata = {
            "item_handlers": {"default": "Standard"},
            "commit_timestamp_nsecs": 1,
            "metrics": {"loss": abs(step - 20) + 1},
        }
        (item.parent / "_CHECKPOINT_METADATA").write_text(json.dumps(metadata))


def train(run, *steps):
    subprocess.run([Path(sys.prefix, "orbax/bin/python"), "-c", SCRIPT, run, *map(str, steps)], check=True)


@pytest.mark.parametrize("save", [build, pytest.param(train, marks=pytest.mark.campaign)])
def test_orbax_without_its_commit_file_is_whole(run, tmp_path, save):
    save(run, 10, 20, 30, 40)
    for marker in run.rglob("commit_success.txt"):
        marker.unlink()
    (run / "50.orbax-checkpoint-tmp/default").mkdir(parents=True)
    assert codes(tend(run, latest=1, metric="loss:min")) == set()
    assert (index_of(run)["resume"], index_of(run)["best"]) == ("40", "20")
    assert sorted(os.listdir(run)) == [".ckptd", "20", "40", "50.orbax-checkpoint-tmp"]
    assert cli("export", run, "-o", tmp_path / "out").code == 2

    save(run, 60, 70, 80)
    tend(run)
    os.truncate(run / "80/default/manifest.ocdbt", 15)
    flip_bit(next((run / "70/default/d").iterdir()), keep_mtime=True, offset=20)
    next((run / "60/default/d").iterdir()).unlink()
    assert resumed(run) == "40"
