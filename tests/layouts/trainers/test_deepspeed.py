"""Real DeepSpeed on its CPU back end, and small files in its format for the quick suite."""

import math
import os
import shutil
import sys
from collections import OrderedDict

import pytest
import torch
from runs.deepspeed_ranks import engine_of, on_the_cpu, train_with_trainer
from safetensors.torch import load_file
from support.driving import cli, index_of, listed, resumed, states, tend
from support.processes import on_ranks
from support.saves import assert_same_bits, flip_bit, steps_in, truncate

from ckptd.formats import window

WEIGHTS = {"a.weight": torch.arange(15.0).view(5, 3), "b.weight": torch.arange(4.0) - 9}


def build_stage_2(folder, ranks=2, groups=1, step=1):
    folder.mkdir(parents=True)
    shapes = [OrderedDict((name, weight.shape) for name, weight in WEIGHTS.items())]
    flat = torch.cat([weight.flatten() for weight in WEIGHTS.values()])
    for group in range(groups):
        model = {
            "module": {name: weight.bfloat16() for name, weight in WEIGHTS.items()},
            "param_shapes": shapes,
        }
        sizes = {"dp_world_size": ranks, "mp_world_size": groups, "global_steps": step}
        torch.save(model | sizes, folder / f"mp_rank_{group:02d}_model_states.pt")
        for rank, part in enumerate(flat.chunk(ranks)):
            moments = {"state": {0: {"exp_avg": torch.ones(500_000)}}, "param_groups": []}
            state = {
                "single_partition_of_fp32_groups": [part.clone()],
                "partition_count": [ranks],
                "base_optimizer_state": moments,
            }
            torch.save(
                {"optimizer_state_dict": state},
                folder / f"zero_pp_rank_{rank}_mp_rank_{group:02d}_optim_states.pt",
            )
    return folder


def test_too_few_and_too_many_ranks(run):
    first, second = build_stage_2(run / "global_step1"), build_stage_2(run / "global_step2")
    (first / "zero_pp_rank_1_mp_rank_00_optim_states.pt").rename(
        second / "zero_pp_rank_2_mp_rank_00_optim_states.pt"
    )
    report = cli("verify", run).out
    assert "zero_pp_rank_1_mp_rank_00_optim_states.pt is missing" in report
    assert "zero_pp_rank_2_mp_rank_00_optim_states.pt is from another save: this one has 2 ranks" in report


def test_consolidation_reads_no_optimizer_moments(run, monkeypatch):
    tend(build_stage_2(run / "global_step1").parent, export="none")
    real, sizes = os.preadv, []
    monkeypatch.setattr(window.os, "preadv", lambda *given: sizes.append(real(*given)) or sizes[-1])
    assert_same_bits(cli("resume", run, "--weights", "--quick").path, WEIGHTS)
    assert 0 < sum(sizes) < 100_000


def test_tensor_parallel_parts_are_verified_but_not_merged(run, tmp_path):
    build_stage_2(run / "global_step1", groups=2)
    assert resumed(run) == "global_step1"
    result = cli("export", run, "-o", tmp_path / "out")
    assert result.code == 2 and "cannot be merged without knowing the model" in result.err


def build_stage_3(folder, offloaded=False):
    """Two ranks. The last of the 15 values of `a.weight` is followed by one item of padding."""
    folder.mkdir(parents=True)
    shapes = [OrderedDict((name, weight.shape) for name, weight in WEIGHTS.items())]
    padded = [torch.cat([weight.flatten(), torch.zeros(weight.numel() % 2)]) for weight in WEIGHTS.values()]
    config = {"zero_optimization": {"offload_optimizer": {"device": "nvme" if offloaded else "none"}}}
    for rank in range(2):
        start = f"zero_pp_rank_{rank}_mp_rank_00"
        model = {"module": {name: torch.empty(0) for name in WEIGHTS}, "param_shapes": shapes}
        torch.save(model | {"dp_world_size": 2, "global_steps": 1}, folder / f"{start}_model_states.pt")
        flat = torch.cat([tensor.chunk(2)[rank] for tensor in padded])
        if offloaded:
            (swapped := folder / f"offloaded_tensors/rank{rank:02d}").mkdir(parents=True)
            for name in ("0_1", "exp_avg-0_1"):
                (swapped / f"{name}.tensor.swp").write_bytes(flat.numpy().tobytes())
            flat = torch.empty(0)
        moments = {"state": {0: {"exp_avg": flat.clone()}}, "param_groups": []}
        state = {"fp32_flat_groups": [flat], "partition_count": 2, "optimizer_state_dict": moments}
        torch.save({"optimizer_state_dict": state, "ds_config": config}, folder / f"{start}_optim_states.pt")
    return folder


@pytest.mark.parametrize(
    ("rank", "item", "state"), [(1, 7, "good"), (1, 6, "nonfinite"), (1, 8, "nonfinite"), (0, 7, "nonfinite")]
)
def test_nan_in_the_padding_of_stage_3_is_no_damage(run, rank, item, state):
    file = build_stage_3(run / "global_step1") / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
    saved = torch.load(file)
    saved["optimizer_state_dict"]["fp32_flat_groups"][0][item] = math.nan
    saved["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]["exp_avg"][item] = math.nan
    torch.save(saved, file)
    assert states(run) == {1: state}


@pytest.mark.parametrize(
    ("damage", "name", "message"),
    [
        (shutil.rmtree, "", "rank01 has 0 of its 2 offloaded tensors"),
        (os.unlink, "exp_avg-0_1.tensor.swp", "rank01 has 1 of its 2 offloaded tensors"),
        (truncate, "exp_avg-0_1.tensor.swp", "rank01 has an offloaded tensor that is cut short"),
    ],
)
def test_the_files_of_nvme_offload_must_all_be_there(run, damage, name, message):
    save = build_stage_3(run / "global_step1", offloaded=True)
    assert states(run) == {1: "good"}
    damage(save / "offloaded_tensors/rank01" / name)
    assert message in cli("verify", save).out


def build_universal(source, folder):
    for name, weight in WEIGHTS.items():
        (folder / "zero" / name).mkdir(parents=True)
        for kind in ("fp32", "exp_avg", "exp_avg_sq"):
            torch.save({"param": weight}, folder / f"zero/{name}/{kind}.pt")
    torch.save({"param_groups": []}, folder / "zero/optimizer_state.pt")
    shutil.copy(source / "mp_rank_00_model_states.pt", folder)
    (folder.parent / "latest_universal").write_text(folder.name)
    return folder


def test_universal_checkpoints_are_good_and_kept_and_do_not_take_over_resume(run, tmp_path):
    for step in (1, 2):
        build_universal(
            build_stage_2(run / f"global_step{step}", step=step), run / f"global_step{step}_universal"
        )
    (run / "latest_universal").write_text("global_step1_universal")
    assert not tend(run, latest=1).problems
    assert resumed(run) == "global_step2" and not (run / "global_step1").exists()
    assert resumed(run, "--series", "universal") == "global_step2_universal"
    tend(run, latest=1, prune_untested="deepspeed-universal")
    assert (run / "global_step1_universal").exists(), "its pointer names it"
    alone = shutil.copytree(run / "global_step2_universal", tmp_path / "alone/global_step2_universal")
    assert resumed(alone.parent) == alone.name
    assert cli("export", alone, "-o", tmp_path / "out").code == 2


@pytest.mark.parametrize(
    "lost", ["mp_rank_00_model_states.pt", "zero/optimizer_state.pt", "zero/b.weight/fp32.pt"]
)
def test_a_universal_checkpoint_that_lacks_a_file(run, tmp_path, lost):
    save = build_universal(build_stage_2(tmp_path / "source"), run / "global_step1_universal")
    (save / lost).unlink()
    assert f"{lost.removeprefix('mp_rank_00')} is missing" in cli("verify", save).out


def test_a_universal_checkpoint_inside_a_save_condemns_no_other(run):
    saves = [build_stage_2(run / f"checkpoint-{step}/global_step{step}") for step in (1, 2)]
    build_universal(saves[0], run / "checkpoint-1/global_step1_universal")
    (run / "checkpoint-1/trainer_state.json").write_text('{"global_step": 1, "log_history": []}')
    (run / "checkpoint-2/trainer_state.json").write_text('{"global_step": 2, "log_history": []}')
    for save in saves:
        torch.save({}, save.parent / "rng_state.pth")
    assert states(run) == {2: "good", 1: "good"}


def train(run, stage, dtype, steps, settings=None):
    engine = engine_of(stage, dtype, **(settings or {}))
    if run.exists():
        assert engine.load_checkpoint(run)[0]
    while engine.global_steps < steps:
        engine.backward(engine(torch.randn(2, 7, dtype=dtype)).square().mean())
        engine.step()
        engine.save_checkpoint(run, client_state={"val_loss": abs(engine.global_steps - 2) + 0.5})


def convert(run, target):
    on_the_cpu()
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    torch.save(get_fp32_state_dict_from_zero_checkpoint(str(run)), target)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("stage", "ranks", "dtype"),
    [(1, 2, torch.float32), (2, 3, torch.bfloat16), (3, 2, torch.bfloat16), (3, 3, torch.float32)],
)
def test_real_deepspeed(run, tmp_path, stage, ranks, dtype):
    on_ranks(ranks, train, run, stage, dtype, 4)
    tend(run, latest=1, metric="val_loss:min")
    assert (steps_in(run), index_of(run)["resume"], index_of(run)["best"]) == (
        [2, 4],
        "global_step4",
        "global_step2",
    )
    on_ranks(1, convert, run, tmp_path / "theirs.pt")
    ours, theirs = load_file(run / index_of(run)["weights"]), torch.load(tmp_path / "theirs.pt")
    # Under stage 1 its own converter leaves frozen parameters out.
    assert ours.keys() - theirs.keys() == ({"2.weight", "2.bias"} if stage == 1 else set())
    assert_same_bits({name: ours[name] for name in theirs}, theirs)

    for damage in (flip_bit, truncate, os.unlink):
        copy = shutil.copytree(run / "global_step4", tmp_path / damage.__name__ / "global_step4")
        damage(shard := next(copy.glob("*zero_pp_rank_1_*optim_states.pt")))
        result = cli("verify", copy)
        assert result.code == 4 and shard.name in result.out
    truncate(next((run / "global_step4").glob("*zero_pp_rank_0_*optim_states.pt")))
    assert cli("repair", run, "--settle", "0").code == 0 and (run / "latest").read_text() == "global_step2"
    on_ranks(ranks, train, run, stage, dtype, 3)
    assert resumed(run) == "global_step3"


@pytest.mark.integration
def test_real_trainer_with_deepspeed(run):
    on_ranks(1, train_with_trainer, run, 4)
    assert list(run.glob("checkpoint-4/global_step4/*optim_states.pt"))
    assert resumed(run) == "checkpoint-4"
    next(run.glob("checkpoint-4/global_step4/*rank_0_*optim_states.pt")).unlink()
    assert resumed(run) == "checkpoint-2"


def make_universal(run, step):
    on_the_cpu()
    from deepspeed.checkpoint import ds_to_universal

    source = run / f"global_step{step}"
    sys.argv = ["convert", f"--input_folder={source}", f"--output_folder={source}_universal"]
    sys.argv += ["--inject_missing_state", "--num_extract_workers=1", "--num_merge_workers=1"]
    ds_to_universal.main(ds_to_universal.parse_arguments())


def load_universal(run, stage, step):
    engine = engine_of(stage, torch.float32, checkpoint={"load_universal": True})
    assert engine.load_checkpoint(run)[0] and engine.global_steps == step


@pytest.mark.trainers
@pytest.mark.parametrize("stage", [2, 3])
def test_a_real_universal_checkpoint(run, stage):
    on_ranks(2, train, run, stage, torch.float32, 3)
    on_ranks(1, make_universal, run, 2)
    assert not tend(run, latest=1).problems
    assert sorted(path.name for path in run.glob("global_step*")) == [
        "global_step2_universal",
        "global_step3",
    ]
    assert resumed(run) == "global_step3"
    assert resumed(run, "--series", "universal") == "global_step2_universal"
    on_ranks(1, load_universal, run, stage, 2)


def train_on_a_node_of_its_own(runs, stage):
    os.environ["LOCAL_RANK"] = "0"
    settings = {"checkpoint": {"use_node_local_storage": True}}
    train(runs / f"node{os.environ['RANK']}", stage, torch.float32, 2, settings)


@pytest.mark.trainers
@pytest.mark.parametrize("stage", [2, 3])
def test_real_saves_on_the_nodes_own_disks(tmp_path, stage):
    on_ranks(2, train_on_a_node_of_its_own, tmp_path, stage)
    for node in (tmp_path / "node0", tmp_path / "node1"):
        tend(node, latest=1)
        assert states(node) == {2: "unreadable", 1: "unreadable"}
        assert "one node's share of a save, rank" in cli("verify", node).out
        shutil.copytree(node / "global_step2", tmp_path / "joined/global_step2", dirs_exist_ok=True)
    assert states(tmp_path / "joined") == {2: "good"}


@pytest.mark.trainers
def test_a_real_trainer_that_saves_only_the_model_under_stage_3(run, tmp_path):
    on_ranks(1, train_with_trainer, run, 4, 3, {"save_only_model": True})
    assert not list(run.glob("*/rng_state*")) and not list(run.glob("*/model.safetensors"))
    assert [(save["state"], save["resumable"]) for save in listed(run)["checkpoints"]] == [
        ("good", False)
    ] * 2
    assert "transformer.wte.weight" in load_file(cli("export", run, "-o", tmp_path / "out").path)
    next(run.glob("checkpoint-4/global_step4/*optim_states.pt")).unlink()
    assert states(run) == {4: "incomplete", 2: "good"}
