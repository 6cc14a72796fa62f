"""ultralytics, nanoGPT and fairseq, on built files. test_real_libraries.py runs two of them."""

import json
import os
import shutil

import pytest
import torch
from support.driving import cli, index_of, listed, resumed, tend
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
    tend(run, latest=1, best=1, guard=True)
    assert (index_of(run)["resume"], index_of(run)["best"]) == ("last.pt", "epoch1.pt")
    assert sorted(os.listdir(run)) == [".ckptd", "best.pt", "epoch1.pt", "epoch2.pt", "last.pt"]
    # It resumes from the last*.pt with the newest ctime, at any depth.
    assert [path.stat().st_ctime_ns for path in run.rglob("last*.pt")] == [ctimes]
    assert_same_bits(cli("export", run, "-o", tmp_path / "out").path, ema.state_dict())


def test_nanogpt(run, tmp_path):
    run.mkdir(parents=True)
    state = state_at(1)
    compiled = {f"_orig_mod.{name}": weight for name, weight in state["model"].items()}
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
    tend(run, latest=1, best=1)
    assert (index_of(run)["resume"], index_of(run)["best"]) == ("checkpoint2.pt", "checkpoint1.pt")
    assert sorted(entry["step"] for entry in index_of(run)["checkpoints"]) == [150, 150, 150, 300, 300]


def save_as_fairseq(run, updates, stems, suffixes, config):
    run.mkdir(parents=True, exist_ok=True)
    state = state_at(updates)
    rest = {"cfg": config, "optimizer_history": [{"num_updates": updates}], "extra_state": {}}
    for stem in stems:
        for suffix in suffixes:
            whole = {"model": state["model"], "last_optimizer_state": state["optimizer"], **rest}
            torch.save(whole, run / f"checkpoint{stem}{suffix}.pt")


def test_fairseqs_names_with_a_suffix_are_one_series(run):
    save_as_fairseq(run, 100, ["_1_100"], ["_small"], {})
    save_as_fairseq(run, 150, ["1", ".best_loss_1.003", "_best"], ["_small"], {})
    save_as_fairseq(run, 200, ["_2_200", "_last"], ["_small"], {})
    tend(run, latest=1)
    assert resumed(run) == "checkpoint_2_200_small.pt"
    stems = [".best_loss_1.003", "_2_200", "_best", "_last"]
    assert sorted(path.name for path in run.glob("*.pt")) == [f"checkpoint{stem}_small.pt" for stem in stems]


@pytest.mark.parametrize(
    ("part", "config"),
    [
        ("-shard", {"distributed_training": {"distributed_world_size": 2}}),
        ("-model_part-", {"common": {"model_parallel_size": 2}}),
        ("-rank-", {"distributed_training": {"distributed_world_size": 2}, "model": {"base_layers": 1}}),
    ],
)
def test_the_parts_of_a_fairseq_save_are_judged_and_deleted_together(run, tmp_path, part, config):
    parts = [f"{part}0", f"{part}1"]
    save_as_fairseq(run, 100, ["_1_100"], parts, config)
    save_as_fairseq(run, 150, ["1", "_last"], parts, config)
    save_as_fairseq(run, 200, ["_2_200"], parts[:1], config)
    found = sorted((save["step"], save["state"]) for save in listed(run)["checkpoints"])
    assert found == [(100, "good"), (150, "good"), (150, "good"), (200, "incomplete")]
    assert "cannot be merged without knowing the model" in cli("export", run, "-o", tmp_path / "out").err
    tend(run, latest=1)
    assert len(list(run.glob("*.pt"))) == 7
    tend(run, latest=1, prune_untested="fairseq")
    assert len(list(run.glob("*.pt"))) == 5 and not list(run.glob("checkpoint_1_100*"))
