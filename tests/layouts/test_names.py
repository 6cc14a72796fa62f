"""What is a save, by its name and by its contents."""

import pytest
import torch
from support.driving import cli, tend
from support.saves import save_file_at, snapshot, state_at, write_run

from ckptd.discover.spelling import save_name


@pytest.mark.parametrize(
    ("entry", "series", "step", "epoch", "number"),
    [
        ("checkpoint-2000/", "checkpoint", None, None, 2000),
        ("dynamics_step_15/", "dynamics", 15, None, None),
        ("global_step10/", "checkpoint", 10, None, None),
        ("iter_0001000/", "checkpoint", 1000, None, None),
        ("checkpoint_step_00000060.pt", "checkpoint", 60, None, None),
        ("Model_Step_7.PT", "checkpoint", 7, None, None),
        ("lam_checkpoint_10.pth", "lam", None, None, 10),
        ("resnet50_epoch_3.pth.tar", "resnet50", None, 3, None),
        ("epoch=2-step=12-val_loss=0.30.ckpt", "checkpoint", 12, 2, None),
        ("sample-epoch=2-step=12-v1.ckpt", "sample", 12, 2, None),
        ("checkpoint_3_1000.pt", "checkpoint", 1000, 3, None),
        ("step-00000100-v2/", "checkpoint", 100, None, None),
    ],
)
def test_names_of_saves(entry, series, step, epoch, number):
    name = save_name(entry.rstrip("/"), entry.endswith("/"))
    assert (name.series, name.step, name.epoch, name.number) == (series, step, epoch, number)


@pytest.mark.parametrize(
    "pattern",
    [
        "shard_000{}.pt",
        "fold_{}.pt",
        "seed{}.pt",
        "model_{}.pt",
        "model-0000{}-of-00004.safetensors",
        "best_model_step_{}.pt",
        "final_step_{}.pt",
        "activations_step_{}.pt",
        ".step_{}.pt",
        "step_{}.pt.bak",
        "tmp_step_{}.pt",
        "samples_step_{}/video.pt",
        "run_step_{}/logs/events.out.tfevents.1",
    ],
)
def test_a_number_in_a_name_is_not_enough_to_be_pruned(run, pattern):
    from safetensors.torch import save_file

    for number in range(1, 5):
        path = run / pattern.format(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        content = {"video": torch.ones(2)} if "samples" in pattern else state_at(number)["model"]
        (save_file if path.suffix == ".safetensors" else torch.save)(content, path)
    before = snapshot(run)
    tend(run, latest=1)
    assert snapshot(run) == before


def test_a_bare_number_counts_once_the_contents_call_it_a_step(run):
    for step in (100, 200, 300):
        save_file_at(run, step, name="model_{}.pt")
    tend(run, latest=1)
    assert list(snapshot(run)) == ["model_300.pt"]


def test_a_run_that_is_named_like_a_save_is_still_a_run(tmp_path):
    for length in (1000, 2000):
        write_run(tmp_path / f"llama_step_{length}", "1 2")
    tend(tmp_path, latest=1)
    assert sorted(snapshot(tmp_path)) == ["llama_step_1000/step_2.pt", "llama_step_2000/step_2.pt"]


def test_each_series_has_counts_of_its_own(run):
    for step in (1, 2, 3):
        for model in ("tokenizer", "dynamics"):
            save_file_at(run, step, name=model + "_step_{}.pt")
    tend(run, latest=1)
    assert sorted(snapshot(run)) == ["dynamics_step_3.pt", "tokenizer_step_3.pt"]
    result = cli("resume", run)
    assert result.code == 2 and "--series dynamics" in result.err
