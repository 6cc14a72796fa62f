"""A library writes six saves, ckptd prunes them with the newest torn, and the library loads what is left."""

import os
import shutil
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file
from support.driving import cli, listed, tend
from support.libraries import call_script
from support.saves import assert_same_bits, truncate

LOSSES = [0.9, 0.6, 0.3, 0.4, 0.5, 0.7]
TRACKER = "latest_checkpointed_iteration.txt"


class Library(NamedTuple):
    layout: str
    names: list  # of its six saves
    step: int  # at which it goes on from the fifth
    last_files: tuple  # what is not there yet if it is killed at the end of a save; {} stands for the save
    large_file: str
    folder: str = "."
    kept: tuple = (4,)  # the saves that stay, beside the torn one
    metric: str | None = None
    is_exported: bool = True  # or else it lies in parts that ckptd refuses to merge


def numbered(pattern, numbers=range(1, 7)):
    return [pattern.format(number) for number in numbers]


HF = Library(
    "hf-trainer-fsdp",
    numbered("checkpoint-{}", range(2, 13, 2)),
    10,
    ("{}/trainer_state.json",),
    "{}/optimizer_0/__1_0.distcp",
    kept=(2, 4),
    metric="eval_loss:min",
)
HF_FULL = HF._replace(large_file="{}/optimizer.bin")
LIGHTNING = Library(
    "lightning-folder",
    [f"epoch={epoch}-step={2 * epoch + 2}-val_loss={loss:.2f}.ckpt" for epoch, loss in enumerate(LOSSES)],
    10,
    ("{}/meta.pt",),
    "{}/__1_0.distcp",
    kept=(2, 4),
    metric="val_loss:min",
)
LIGHTNING_ZERO = LIGHTNING._replace(
    last_files=("{}/latest",), large_file="{}/checkpoint/zero_pp_rank_1_mp_rank_00_optim_states.pt"
)
MEGATRON = Library(
    "megatron",
    numbered("iter_{:07d}"),
    5,
    ("{}/metadata.json", "{}/train_state.pt", "{}/run_config.yaml"),
    "{}/__1_0.distcp",
)
MEGATRON_BY_RANK = MEGATRON._replace(
    last_files=("{}/mp_rank_00_001/model_optim_rng.pt", *MEGATRON.last_files[1:]),
    large_file="{}/mp_rank_00_001/distrib_optim.pt",
    is_exported=False,
)


def fairseq(suffix):
    stems = ["1", "_2_6", "2", "_3_10", "3", "_4_14"]
    return Library("fairseq", [f"checkpoint{stem}{suffix}.pt" for stem in stems], 12, (), "{}")


NEMO = Library(
    "nemo",
    [f"asr--val_loss={loss:.4f}-epoch={epoch}.ckpt" for epoch, loss in enumerate(LOSSES)],
    20,
    (),
    "{}",
    "asr/checkpoints",
    (2, 4),
    "val_loss:min",
)
TITAN = Library("torchtitan", numbered("step-{}"), 5, ("{}/.metadata",), "{}/__1_0.distcp", "checkpoint")
VERL = Library(
    "verl",
    numbered("global_step_{}"),
    5,
    ("{}/data.pt",),
    "{}/critic/optim_world_size_2_rank_1.pt",
    is_exported=False,
)
IN_CI = {
    "hf_fsdp 2 sharded": HF,
    "lightning_sharded fsdp": LIGHTNING,
    "lightning_sharded deepspeed2": LIGHTNING_ZERO,
}
OTHERS = {
    "hf_fsdp 2 full": HF_FULL,
    "hf_fsdp 1 sharded": HF,
    "hf_fsdp 1 full": HF_FULL,
    "lightning_sharded fsdp2": LIGHTNING,
    "lightning_sharded deepspeed3": LIGHTNING_ZERO,
    "megatron_gpt torch_dist --bf16": MEGATRON,
    "megatron_gpt torch_dist --tensor-model-parallel-size=2": MEGATRON,
    "megatron_gpt torch --pipeline-model-parallel-size=2": MEGATRON_BY_RANK,
    "megatron_gpt torch --num-experts=2 --expert-model-parallel-size=2": MEGATRON_BY_RANK,
    "fairseq_train": fairseq(""),
    "fairseq_train -small": fairseq("-small"),
    "nemo_manager plain": NEMO,
    "nemo_manager ema": NEMO,
    "titan_manager disabled": TITAN,
    "titan_manager async": TITAN,
    "verl_fsdp ppo 1": VERL,
    "verl_fsdp ppo 2": VERL,
    "verl_fsdp sft 2": VERL._replace(
        last_files=("{}/data_0.pt", "{}/data_1.pt"), large_file="{}/optim_world_size_2_rank_1.pt"
    ),
    "yolo_detect": Library("ultralytics", numbered("epoch{}.pt", range(6)), 4, (), "{}", "train/weights"),
}
CASES = [
    pytest.param(which, library, id=which, marks=mark)
    for mark, table in ((pytest.mark.integration, IN_CI), (pytest.mark.trainers, OTHERS))
    for which, library in table.items()
]


def left_of(library, run):
    return [number for number, name in enumerate(library.names) if (run / name).exists()]


def prune(library, run):
    tend(run, latest=1, export="none", **({"metric": library.metric} if library.metric else {}))


def check_a_whole_run(library, run):
    assert {(save["layout"], save["state"]) for save in listed(run)["checkpoints"]} == {
        (library.layout, "good")
    }
    prune(library, run)
    assert left_of(library, run) == [*library.kept[:-1], 5]


def check_a_first_save_that_is_torn(library, save, alone):
    """With no earlier save to compare it with, the layout alone must know what it lacks."""
    shutil.copytree(save, alone / save.name)
    for file in library.last_files:
        (alone / file.format(save.name)).unlink()
    assert [save["state"] for save in listed(alone)["checkpoints"]] == ["incomplete"]


def tear_the_newest(library, run):
    for file in library.last_files:
        (run / file.format(library.names[5])).unlink()
    truncate(run / library.large_file.format(library.names[5]))
    if (run / TRACKER).exists():
        (run / TRACKER).write_text(str(library.step))
    if (run / "latest_train_state.pt").exists():
        shutil.copy(run / library.names[4] / "train_state.pt", run / "latest_train_state.pt")
    # Those that keep copies of the newest save under fixed names are stopped in these too.
    for name in os.listdir(run):
        if (run / name).is_file() and ("last" in name or "best" in name) and name != TRACKER:
            truncate(run / name)


@pytest.mark.parametrize(("which", "library"), CASES)
def test_it_loads_what_is_left_after_pruning(which, library, tmp_path):
    (out_dir := tmp_path / "run").mkdir()
    call_script(which, "main", out_dir)
    run = out_dir / library.folder
    check_a_whole_run(library, shutil.copytree(run, tmp_path / "whole/run", symlinks=True))
    if library.last_files:
        check_a_first_save_that_is_torn(library, run / library.names[5], tmp_path / "alone")

    tear_the_newest(library, run)
    prune(library, run)
    assert left_of(library, run) == [*library.kept, 5]
    save = cli("resume", run, "--hold", "0").path
    assert save == run / library.names[4]
    export = cli("export", save, "-o", tmp_path / "export")

    call_script(which, "restore", out_dir, save, tmp_path / "report.pt")
    restored = torch.load(tmp_path / "report.pt")
    assert restored["step"] == library.step
    if library.is_exported:
        exported = load_file(export.path)
        assert restored["weights"]
        assert_same_bits({name: exported[name] for name in restored["weights"]}, restored["weights"])
    else:
        assert "cannot be merged without knowing the model" in export.err
