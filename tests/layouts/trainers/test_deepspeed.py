"""Real DeepSpeed on its CPU back end, and small files in its format for the quick suite."""

import os
import shutil
from collections import OrderedDict

import pytest
import torch
from runs.deepspeed_ranks import engine_of, on_the_cpu, train_with_trainer
from safetensors.torch import load_file
from support.driving import cli, index_of, resumed, tend
from support.processes import on_ranks
from support.saves import assert_same_bits, flip_bit, steps_in, truncate

from ckptd.formats import window

WEIGHTS = {"a.weight": torch.arange(15.0).view(5, 3), "b.weight": torch.arange(4.0) - 9}


def build_stage_2(folder, ranks=2, groups=1):
    folder.mkdir(parents=True)
    shapes = [OrderedDict((name, each.shape) for name, each in WEIGHTS.items())]
    flat = torch.cat([each.flatten() for each in WEIGHTS.values()])
    for group in range(groups):
        model = {"module": {name: each.bfloat16() for name, each in WEIGHTS.items()}, "param_shapes": shapes}
        sizes = {"dp_world_size": ranks, "mp_world_size": groups, "global_steps": 1}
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


def train(run, stage, dtype, steps):
    engine = engine_of(stage, dtype)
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
