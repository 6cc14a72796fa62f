"""verl, on real FSDP2 shards under its documented names."""

import shutil

import torch
import torch.distributed as dist
from runs.dcp_ranks import build
from support.driving import cli, codes, index_of, states, tend
from support.processes import on_ranks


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
    assert codes(tend(run, latest=1, prune_untested="verl")) == {"incomplete", "tracker-stale"}
    assert index_of(run)["resume"] == "global_step_20" and (run / "global_step_10/data.pt").exists()
    result = cli("export", run, "-o", tmp_path / "out")
    assert result.code == 2 and "cannot be merged without knowing the model" in result.err
