"""verl, on real FSDP2 shards under its documented names."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from runs.dcp_ranks import build
from support.driving import cli, codes, index_of, listed, states, tend
from support.processes import on_ranks
from support.saves import state_at, steps_in


def save(run):
    model, optimizer = build()
    for step in (10, 20, 30):
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
        (actor := run / f"global_step_{step}/actor").mkdir(parents=True, exist_ok=True)
        parts = {
            "model": model.state_dict(),
            "optim": optimizer.state_dict(),
            "extra_state": {"rng": torch.get_rng_state()},
        }
        for kind, state in parts.items():
            torch.save(state, actor / f"{kind}_world_size_2_rank_{dist.get_rank()}.pt")
        if dist.get_rank() == 0:
            torch.save({"position": step}, actor.parent / "data.pt")


def test_a_tracker_that_was_never_written(run, tmp_path):
    on_ranks(2, save, run)
    shutil.rmtree(run / "global_step_10/actor")
    (run / "global_step_30/actor/optim_world_size_2_rank_1.pt").unlink()
    assert states(run) == {30: "incomplete", 20: "good"}, "what its rotation leaves behind is no damage"
    assert codes(tend(run, latest=1)) == {"incomplete", "tracker-stale"}
    assert index_of(run)["resume"] == "global_step_20" and (run / "global_step_10/data.pt").exists()
    result = cli("export", run, "-o", tmp_path / "out")
    assert result.code == 2 and "cannot be merged without knowing the model" in result.err


@pytest.mark.parametrize("lost", ["model_world_size_2_rank_1.pt", "data_0.pt"])
def test_a_first_sft_save_needs_every_rank_and_its_loader(run, lost):
    (folder := run / "global_step_10").mkdir(parents=True)
    for rank in range(2):
        torch.save(state_at(10)["model"], folder / f"model_world_size_2_rank_{rank}.pt")
        torch.save(state_at(10)["optimizer"], folder / f"optim_world_size_2_rank_{rank}.pt")
        torch.save({"position": 10}, folder / f"data_{rank}.pt")
    assert [(save["layout"], save["state"]) for save in listed(run)["checkpoints"]] == [("verl", "good")]
    (folder / lost).unlink()
    assert f"{lost} is missing" in cli("verify", folder).out


@pytest.mark.parametrize(
    ("shards", "last_files"),
    [
        ("actor/dist_ckpt", ["actor/dist_ckpt/metadata.json", "data.pt"]),
        (
            "actor/model/dist_ckpt",
            ["actor/model/dist_ckpt/metadata.json", "actor/ckpt_contents.json", "data.pt"],
        ),
        ("model/dist_ckpt", ["model/dist_ckpt/metadata.json", "ckpt_contents.json", "data_0.pt"]),
    ],
)
def test_the_megatron_back_end_needs_its_last_files_and_leave(run, shards, last_files):
    for step in (10, 20):
        folder = run / f"global_step_{step}"
        dcp.save(state_at(step), checkpoint_id=folder / shards, no_dist=True)
        torch.save({}, folder / shards / "common.pt")
        for name in last_files[:-1]:
            (folder / name).write_text('{"sharded_backend": "torch_dist"}')
        torch.save({"position": step}, folder / last_files[-1])
    tend(run, latest=1)
    assert states(run) == {20: "good", 10: "good"}
    tend(run, latest=1, prune_untested="verl")
    assert steps_in(run) == [20]
    for name in last_files:
        (folder / name).unlink()
        assert (
            f"{name} is missing"
            in cli("verify", shutil.copytree(folder, run.parent / name / folder.name)).out
        )
