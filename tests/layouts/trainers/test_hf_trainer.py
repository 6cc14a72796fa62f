"""Saves of the Hugging Face Trainer that lack some of its usual files, rightly or not."""

import argparse
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.driving import cli, listed, resumed, states, tend
from support.saves import set_mtime, state_at, steps_in


def spread_over(run, ranks, present):
    """Make each save one of `ranks` ranks, of which only those `present` have saved here."""
    for save in run.glob("checkpoint-*"):
        arguments = torch.load(save / "training_args.bin", weights_only=False)
        arguments.distributed_state = argparse.Namespace(num_processes=ranks)
        torch.save(arguments, save / "training_args.bin")
        random_state = torch.load(save / "rng_state.pth", weights_only=False)
        (save / "rng_state.pth").unlink()
        for rank in present:
            torch.save(random_state, save / f"rng_state_{rank}.pth")


def test_the_first_nodes_share_is_reported_as_that_and_kept(real_run):
    run = real_run("hf_trainer plain")
    spread_over(run, 4, [0, 1])
    problems = [problem for problem in tend(run, latest=1).problems if problem.code == "unreadable"]
    assert len(problems) == len(steps_in(run)) == 6
    assert "one node's share of a save, ranks 0 to 1" in problems[0].message
    assert "`ckptd exec --nodes`" in problems[0].fix
    assert cli("resume", run).code == 4
    assert cli("accept", run / "checkpoint-12").code == 0
    assert resumed(run) == "checkpoint-12"


def test_another_nodes_share_is_only_random_state(run):
    (save := run / "checkpoint-2").mkdir(parents=True)
    for rank in (2, 3):
        torch.save({"cuda": [torch.zeros(16).byte()] * 2}, save / f"rng_state_{rank}.pth")
    assert states(run) == {2: "unreadable"}
    assert "one node's share of a save, ranks 2 to 3" in cli("verify", save).out


@pytest.mark.parametrize("present", [[0, 2], [1, 2], [0, 1, 2]])
def test_a_set_of_ranks_that_no_node_would_have_is_damage(real_run, present):
    run = real_run("hf_trainer plain")
    spread_over(run, 4, present)
    assert states(run)[12] == "incomplete"


def test_a_save_that_looks_like_a_share_pushes_out_no_whole_one(real_run):
    run = real_run("hf_trainer plain")
    spread_over(run, 4, range(4))
    for rank in (2, 3):
        (run / f"checkpoint-12/rng_state_{rank}.pth").unlink()
    tend(run, latest=1)
    assert (resumed(run), steps_in(run)) == ("checkpoint-10", [6, 10, 12])


def test_a_sharded_save_needs_the_files_of_each_rank_that_has_a_shard(real_run, run):
    save = shutil.copytree(
        real_run("dcp_ranks sync") / "step-10", run / "checkpoint-2/pytorch_model_fsdp_0"
    ).parent
    dcp.save({"optimizer": state_at(2)["optimizer"]}, checkpoint_id=save / "optimizer_0", no_dist=True)
    (save / "trainer_state.json").write_text('{"global_step": 2, "log_history": []}')
    for name in ("scheduler.pt", "rng_state_0.pth"):
        torch.save({}, save / name)
    assert "rng_state_1.pth is missing" in cli("verify", save).out
    torch.save({}, save / "rng_state_1.pth")
    assert states(run) == {2: "good"}
    torch.save(state_at(2)["model"], save / "pytorch_model_fsdp_rank0.bin")
    assert (
        "pytorch_model_fsdp_rank1.bin is missing"
        in cli("verify", shutil.copytree(save, run / "checkpoint-3")).out
    )


def test_fsdps_local_state_dict_needs_leave(real_run):
    run = real_run("hf_trainer plain")
    for save in run.glob("checkpoint-*"):
        torch.save(state_at(1)["model"], save / "pytorch_model_fsdp_rank0.bin")
        set_mtime(save, (save / "trainer_state.json").stat().st_mtime)
    tend(run, latest=1)
    assert len(steps_in(run)) == 6
    tend(run, latest=1, prune_untested="hf-trainer-fsdp")
    assert steps_in(run) == [6, 12]


def test_sagemakers_empty_flag_file_is_no_damage(real_run):
    run = real_run("hf_trainer plain")
    (run / "checkpoint-10/user_content.pt").touch()
    (run / "checkpoint-12/user_content.pt").write_bytes(b"PK\x03\x04")
    assert [
        save["state"] for save in listed(run)["checkpoints"] if save["path"].endswith(("-10", "-12"))
    ] == ["incomplete", "good"]
