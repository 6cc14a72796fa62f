"""ultralytics, nanoGPT and fairseq, on files built from their documented formats."""

import json
import os
import shutil

import torch
from support.driving import cli, index_of, tend
from support.saves import assert_same_bits, state_at


def test_ultralytics(run, tmp_path):
    run.mkdir(parents=True)
    for epoch, fitness in enumerate([0.2, 0.8, 0.5, 0.6]):
        ema = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3)).half()
        state = {
            "epoch": epoch,
            "best_fitness": 0.8,
            "model": None,
            "ema": ema,
            "optimizer": state_at(epoch)["optimizer"],
        }
        torch.save(
            state | {"train_args": {}, "train_metrics": {"metrics/mAP50(B)": 0.1, "fitness": fitness}},
            run / "last.pt",
        )
        for name in [f"epoch{epoch}.pt"] * (epoch < 3) + ["best.pt"] * (epoch < 2):
            shutil.copy(run / "last.pt", run / name)
    ctimes = (run / "last.pt").stat().st_ctime_ns
    tend(run, latest=1, best=1, prune_untested="ultralytics", guard=True)
    assert (index_of(run)["resume"], index_of(run)["best"]) == ("last.pt", "epoch1.pt")
    assert sorted(os.listdir(run)) == [".ckptd", "best.pt", "epoch1.pt", "epoch2.pt", "last.pt"]
    # It resumes from the last*.pt with the newest ctime, at any depth.
    assert [path.stat().st_ctime_ns for path in run.rglob("last*.pt")] == [ctimes]
    assert_same_bits(cli("export", run, "-o", tmp_path / "out").path, ema.state_dict())


def test_nanogpt(run, tmp_path):
    run.mkdir(parents=True)
    state = state_at(1)
    compiled = {f"_orig_mod.{name}": each for name, each in state["model"].items()}
    progress = {
        "model_args": {"n_layer": 2},
        "iter_num": 2000,
        "best_val_loss": torch.tensor(1.5),
        "config": {},
    }
    torch.save({"model": compiled, "optimizer": state["optimizer"], **progress}, run / "ckpt.pt")
    point = cli("resume", run, "--json").json
    assert (point["path"], point["step"], point["metrics"]) == (str(run / "ckpt.pt"), 2000, {"val_loss": 1.5})
    assert_same_bits(cli("export", run, "-o", tmp_path / "out").path, state["model"])
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"n_layer": 2}


def test_fairseq(run):
    run.mkdir(parents=True)
    names = {
        100: "checkpoint_1_100.pt",
        150: "checkpoint1.pt",
        200: "checkpoint_2_200.pt",
        300: "checkpoint2.pt",
    }
    for updates, name in names.items():
        state = state_at(updates)
        rest = {
            "optimizer_history": [{"num_updates": updates}],
            "extra_state": {"val_loss": abs(updates - 150) + 1.0, "best": 1.0},
        }
        torch.save(
            {"cfg": {}, "model": state["model"], "last_optimizer_state": state["optimizer"], **rest},
            run / name,
        )
    for source, copy in (
        (150, "checkpoint_best.pt"),
        (150, "checkpoint.best_loss_1.003.pt"),
        (300, "checkpoint_last.pt"),
    ):
        shutil.copy(run / names[source], run / copy)
    tend(run, latest=1, best=1, prune_untested="fairseq")
    assert (index_of(run)["resume"], index_of(run)["best"]) == ("checkpoint2.pt", "checkpoint1.pt")
    assert sorted(entry["step"] for entry in index_of(run)["checkpoints"]) == [150, 150, 150, 300, 300]
