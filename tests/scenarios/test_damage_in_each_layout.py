"""Ten faults, each applied to the newest save of each layout."""

import json
import math
import shutil
import time
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.driving import cli, index_of, tend
from support.saves import flip_bit, set_mtime, truncate, zero_block


class Layout(NamedTuple):
    run: str
    pattern: str  # of the path that resume gives
    steps: list
    weights: str
    optimizer: str
    metric: str | None


LAYOUTS = {
    "step_dirs": Layout(
        "results/2025_01_15_09_30_00/dynamics/checkpoints",
        "dynamics_step_{}",
        [0, 5, 10, 15, 20, 25],
        "model_state_dict.pt",
        "optim_state_dict.pt",
        None,
    ),
    "flat_files": Layout(".", "checkpoint_step_{:08}.pt", [10, 20, 30, 40, 50, 60], "", "", "val_loss"),
    "controlnet_dirs": Layout(
        ".", "checkpoint-{}", [10, 20, 30, 40, 50, 60], "training_state.pt", "training_state.pt", "loss"
    ),
    "lightning_run default": Layout(
        "lightning_logs/version_0/checkpoints",
        "epoch=*-step={}.ckpt",
        [4, 8, 12, 16, 20, 24],
        "",
        "",
        "val_loss",
    ),
    "hf_trainer plain": Layout(
        ".", "checkpoint-{}", [2, 4, 6, 8, 10, 12], "model.safetensors", "optimizer.pt", "eval_loss"
    ),
}


def resave(path, change):
    if path.suffix == ".safetensors":
        change(state := {name: weight.clone() for name, weight in load_file(path).items()})
        save_file(state, path, {"format": "pt"})
    else:
        change(state := torch.load(path, weights_only=False))
        torch.save(state, path)


def first_tensor(value, word):
    for key, item in (
        value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ())
    ):
        found = item if isinstance(item, torch.Tensor) and word in str(key) else first_tensor(item, word)
        if found is not None:
            return found
    return None


def empty(save):
    if save.is_dir():
        shutil.rmtree(save)
        save.mkdir()
    else:
        save.unlink()
        save.mkdir()


def nan_metric(run, save, layout):
    for file in [*save.glob("trainer_state.json"), *save.glob("metadata.json")] if save.is_dir() else ():
        file.write_text(file.read_text().replace(": 0.7", ": NaN", -1))
        assert "NaN" in json.dumps(json.loads(file.read_text()))
    if save.suffix == ".pt":
        resave(save, lambda state: state["metrics"].update(val_loss=math.nan))
    for log in run.parent.glob("metrics.csv"):
        log.write_text(log.read_text().replace("0.699999988079071", "nan"))


FAULTS = {
    "truncated": lambda save, layout: truncate(save / layout.weights),
    "zero length": lambda save, layout: (save / layout.weights).write_bytes(b""),
    "file missing": lambda save, layout: (save / layout.optimizer).unlink(),
    "bit flipped": lambda save, layout: flip_bit(save / layout.weights),
    "zeros": lambda save, layout: zero_block(save / layout.weights),
    "nan weight": lambda save, layout: resave(
        save / layout.weights, lambda s: first_tensor(s, "weight").view(-1)[0].fill_(math.nan)
    ),
    "inf moment": lambda save, layout: resave(
        save / layout.optimizer, lambda s: first_tensor(s, "exp_avg").view(-1)[0].fill_(math.inf)
    ),
    "empty folder": lambda save, layout: empty(save),
}


@pytest.mark.integration
@pytest.mark.parametrize("was_seen", [False, True], ids=["before first sight", "after"])
@pytest.mark.parametrize("fault", [*FAULTS, "mtimes reversed", "nan metric"])
@pytest.mark.parametrize("which", LAYOUTS)
def test_resume_lands_on_the_right_save_and_nothing_needed_goes(real_run, which, fault, was_seen):
    layout = LAYOUTS[which]
    if layout.weights.endswith(".safetensors") and fault in ("bit flipped", "zeros") and not was_seen:
        pytest.skip("safetensors has no checksum")
    run = (real_run(which) / layout.run).resolve()
    saves = [next(run.glob(layout.pattern.format(step))) for step in layout.steps]
    metric = layout.metric and f"{layout.metric}:min"
    if fault == "nan metric":  # it is NaN from the moment that it is saved
        nan_metric(run, saves[-1], layout)
    if was_seen:
        tend(run, guard=False)
    if fault == "mtimes reversed":
        for age, step in enumerate(layout.steps):
            for path in run.glob(
                layout.pattern.format(step).replace("checkpoint_step", "*").replace(".pt", ".*")
            ):
                set_mtime(path, time.time() - 100 * (age + 1))
    elif fault in FAULTS:
        FAULTS[fault](saves[-1], layout)
    good = saves[:-1] if fault in FAULTS else saves

    assert cli("resume", run, "--hold", "0").path == good[-1]
    tend(run, latest=2, metric=metric)
    assert cli("resume", run).path == good[-1]
    assert index_of(run)["resume"] == good[-1].name
    assert index_of(run)["best"] == (saves[2].name if metric else None)
    assert all(path.exists() for path in [*good[-2:], *([saves[2]] if metric else [])])
    if fault != "mtimes reversed":
        assert not saves[1].exists(), "pruning must go on"
