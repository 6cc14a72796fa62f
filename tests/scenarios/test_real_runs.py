"""Runs that real trainers wrote: the right steps, resume point and best, before and after pruning."""

import os
import shutil
from typing import NamedTuple

import pytest
import torch
from support.driving import cli, codes, index_of, tend
from support.saves import assert_same_bits, snapshot


class Expected(NamedTuple):
    folder: str
    layout: str
    steps: list
    metric: str | None
    resumable: bool = True


TENS, HF, EPOCHS = [10, 20, 30, 40, 50, 60], [2, 4, 6, 8, 10, 12], [4, 8, 12, 16, 20, 24]
VERSION = "lightning_logs/version_0/checkpoints"
RUNS = {
    "hf_trainer plain": Expected(".", "hf-trainer", HF, "eval_loss"),
    "hf_trainer sharded": Expected(".", "hf-trainer", HF, "eval_loss"),
    "hf_trainer assets": Expected(".", "hf-trainer", HF, "eval_loss"),
    "hf_trainer only-model": Expected(".", "hf-trainer", HF, "eval_loss", False),
    "hf_peft": Expected(".", "hf-trainer", HF, "eval_loss"),
    "lightning_run metric": Expected(VERSION, "lightning", EPOCHS, "val_loss"),
    "lightning_run link": Expected(VERSION, "lightning", EPOCHS, "val_loss"),
    "lightning_run default": Expected(VERSION, "lightning", EPOCHS, "val_loss"),
    "lightning_run weights-only": Expected(VERSION, "lightning", EPOCHS, "val_loss", False),
    "lightning_samples": Expected("checkpoints", "lightning", EPOCHS, "val_loss", False),
    "flat_files": Expected(".", "file", TENS, "val_loss"),
    "controlnet_dirs": Expected(".", "indexed-folder", TENS, "loss"),
    "step_dirs": Expected(
        "results/2025_01_15_09_30_00/dynamics/checkpoints", "step-folder", [0, 5, 10, 15, 20, 25], None
    ),
    "accelerate_state": Expected("checkpoints", "accelerate", TENS, "val_loss"),
    "dcp_ranks sync": Expected(".", "dcp", TENS, "val_loss"),
    "dcp_ranks async": Expected(".", "dcp", TENS, "val_loss"),
    "dcp_ranks hf": Expected(".", "dcp", TENS, None, False),
}


def saves_in(index):
    return [entry for entry in index["checkpoints"] if entry["series"] != "final"]


@pytest.mark.parametrize("which", RUNS)
def test_steps_resume_point_best_and_pruning(real_run, which):
    root, expected = real_run(which), RUNS[which]
    run, steps = root / expected.folder, expected.steps
    metric = expected.metric and f"{expected.metric}:min"
    before = snapshot(root)

    assert codes(tend(root, metric=metric)) == set()
    index = index_of(run)
    entries = {entry["path"]: entry for entry in saves_in(index)}
    stepped = [entry for entry in entries.values() if entry["path"] not in ("last.ckpt", "best_model.pt")]
    finals = [entry["state"] for entry in index["checkpoints"] if entry["series"] == "final"]
    assert finals == (["good"] if expected.layout == "hf-trainer" else [])
    assert [entry["step"] for entry in stepped] == steps[::-1]
    assert {(save["state"], save["layout"], save["resumable"]) for save in stepped} == {
        ("good", expected.layout, expected.resumable)
    }
    assert index["resume"] == (stepped[0]["path"] if expected.resumable else None)
    assert index["best"] == (stepped[3]["path"] if metric else None)
    assert (run / index["weights"]).is_file()
    assert snapshot(root) == before

    tend(root, latest=2, metric=metric)
    kept = {entry["step"] for entry in saves_in(index_of(run))}
    indexed_as_best = [40] if (run / "checkpoint_index.json").exists() else []
    assert kept == {*steps[-2:], *([steps[2]] if metric else []), *indexed_as_best}
    after = snapshot(root)
    assert after.items() <= before.items()
    for gone in before.keys() - after.keys():
        is_of = [entry for entry in stepped if entry["step"] not in kept and _is_member(gone, entry)]
        assert is_of, f"{gone} is no part of a surplus save"
    result = cli("resume", root, *(["--series", "dynamics"] if which == "step_dirs" else []))
    assert (result.code, result.out) == (
        (0, f"{run.resolve() / index['resume']}\n") if expected.resumable else (4, "")
    )
    assert cli("verify", root).code == 0


def _is_member(path, entry):
    name = entry["path"].removeprefix("checkpoint_step").removeprefix("dynamics").removesuffix(".pt")
    return f"{name}/" in f"{path}/" or f"{name}." in path


def test_the_trainers_own_best_is_kept_whatever_ckptd_ranks_by(real_run):
    run = real_run("hf_trainer plain")
    tend(run, latest=1, metric="eval_loss:max")
    assert {entry["step"]: entry["keep"] for entry in saves_in(index_of(run))} == {
        12: ["resume point", "latest 1 of 1"],
        6: ["the trainer's best", "may be the best: it is if eval_loss:min is meant"],
        2: ["best 1 of 1"],
    }


def test_the_index_carries_epoch_tokens_and_phase(real_run):
    entries = {}
    for which in ("flat_files", "controlnet_dirs", "hf_trainer plain"):
        tend(run := real_run(which))
        entries[which] = next(
            entry for entry in index_of(run)["checkpoints"] if entry["path"] == index_of(run)["resume"]
        )
    assert entries["flat_files"]["tokens"] == 960
    assert entries["controlnet_dirs"]["phase"] == "A"
    assert entries["hf_trainer plain"]["epoch"] == 3


@pytest.mark.integration
@pytest.mark.parametrize("which", ["hf_trainer plain", "hf_trainer sharded", "hf_peft"])
def test_trainer_resumes_and_rotates_after_pruning(real_run, which):
    from runs import hf_peft, hf_trainer

    run = real_run(which)
    tend(run, latest=2)
    model = hf_peft.build_lora_model() if which == "hf_peft" else hf_trainer.build_model()
    trainer = hf_trainer.build_trainer(run, model, max_steps=16, save_total_limit=3)
    trainer.train(resume_from_checkpoint=True)
    assert [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry] == [*HF, 14, 16]
    assert sorted(name for name in os.listdir(run) if "checkpoint-" in name) == [
        "checkpoint-14",
        "checkpoint-16",
        "checkpoint-6",
    ]
    assert (run / ".ckptd/index.json").exists()


@pytest.mark.parametrize("variant", ["metric", "link"])
def test_lightning_resumes_and_rotates_after_pruning(real_run, variant):
    from lightning.pytorch.callbacks import ModelCheckpoint
    from runs.lightning_run import VARIANTS, fit

    root = real_run(f"lightning_run {variant}")
    tend(root, latest=1)
    saver = ModelCheckpoint(root / VERSION, save_top_k=1, **VARIANTS[variant] | {"monitor": None})
    trainer = fit(root, [saver], ckpt_path="last", max_epochs=8)
    assert trainer.fit_loop.epoch_progress.total.completed == 8
    assert len((root / "lightning_logs/version_1/metrics.csv").read_text().splitlines()) <= 4, (
        "it began again at 0"
    )
    assert not list((root / VERSION).glob("epoch=6*"))
    assert cli("resume", root).path.name.startswith("epoch=7-step=32")


def test_accelerate_resumes_and_rotates_and_its_restarted_counter_misleads_nobody(real_run):
    from runs.accelerate_state import build

    root = real_run("accelerate_state")
    run = root / "checkpoints"
    tend(root, latest=2)
    assert sorted(os.listdir(run)) == ["checkpoint_4", "checkpoint_5"]
    accelerator, progress, model, optimizer, _ = build(root, total_limit=2)
    accelerator.load_state()
    assert progress.values["step"] == 60
    accelerator.backward(model(torch.randn(4, 8)).sum())
    optimizer.step()
    progress.values = {"step": 70}
    accelerator.project_configuration.iteration = 0
    accelerator.save_state()
    assert sorted(os.listdir(run)) == ["checkpoint_0", "checkpoint_5"]
    assert cli("resume", root).path.name == "checkpoint_0"


def test_dcp_loads_after_pruning(real_run):
    import torch.distributed.checkpoint as dcp
    from runs.dcp_ranks import build
    from support.processes import on_ranks
    from torch.distributed.checkpoint.state_dict import get_state_dict

    def load(path):
        weights, moments = get_state_dict(*build())
        state = {"model": weights, "optimizer": moments, "train_state": {"step": 0}}
        dcp.load(state, checkpoint_id=path)
        assert state["train_state"]["step"] == 60

    run = real_run("dcp_ranks sync")
    tend(run, latest=1)
    on_ranks(2, load, cli("resume", run).path)


def test_kin_of_the_home_made_layouts_under_other_names(real_run, tmp_path):
    flat, indexed = real_run("flat_files"), real_run("controlnet_dirs")
    for path in flat.glob("*_step_*"):
        path.rename(
            flat / path.name.replace("_step_", "-iter").replace("checkpoint", "ckpt").replace(".pt", ".pth")
        )
    for path in indexed.glob("checkpoint-*"):
        (path / "controlnet_ema").rename(path / "unet_ema")
        (path / "training_state.pt").rename(path / "train.pt")
        path.rename(indexed / path.name.replace("checkpoint-", "snapshot_"))
    assert cli("resume", flat).path.name == "ckpt-iter00000060.pth"
    (indexed / "snapshot_60/metadata.json").unlink()
    assert cli("resume", indexed).path.name == "snapshot_50"
    shutil.rmtree(indexed / ".ckptd")
    assert_same_bits(
        cli("export", flat, "-o", tmp_path / "out").path, flat / "model-iter00000060.safetensors"
    )
