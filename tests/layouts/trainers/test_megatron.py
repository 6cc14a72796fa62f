"""Megatron-LM and NeMo, on files built from their documented formats."""

import argparse
import hashlib
import json
import os

import torch
import torch.distributed.checkpoint as dcp
from support.driving import cli, codes, index_of, resumed, states, tend
from support.saves import assert_same_bits, state_at, steps_in

TRACKER = "latest_checkpointed_iteration.txt"


def save_by_rank(run, step):
    arguments = argparse.Namespace(tensor_model_parallel_size=1, pipeline_model_parallel_size=2)
    for stage in range(2):
        (folder := run / f"iter_{step:07d}/mp_rank_00_{stage:03d}").mkdir(parents=True)
        state = state_at(step)
        torch.save(
            {"iteration": state.pop("step"), "args": arguments, **state}, folder / "model_optim_rng.pt"
        )
    (run / TRACKER).write_text(str(step))
    return folder.parent


def save_distributed(folder, step):
    moment = {"optimizer.state.exp_avg.layer.weight": torch.randn(8)}
    dcp.save(state_at(step)["model"] | moment, checkpoint_id=folder, no_dist=True)
    torch.save({"iteration": step}, folder / "common.pt")
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    files = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    (folder / "integrity.json").write_text(json.dumps({"algorithm": "sha256", "files": files}))
    return folder


def test_pruning_needs_leave_and_spares_what_the_tracker_names(run):
    for step in (10, 20, 30):
        save_by_rank(run, step)
    tend(run, latest=1)
    assert steps_in(run) == [10, 20, 30]
    (run / TRACKER).write_text("20")
    assert codes(tend(run, latest=1, prune_untested="megatron")) == {"tracker-stale"}
    assert steps_in(run) == [20, 30]


def test_model_parallel_parts_must_all_be_there_and_are_not_merged(run, tmp_path):
    save = save_by_rank(run, 10)
    assert "cannot be merged without knowing the model" in cli("export", run, "-o", tmp_path / "out").err
    (save / "mp_rank_00_001/model_optim_rng.pt").unlink()
    assert "mp_rank_00_001/model_optim_rng.pt is missing" in cli("verify", save).out
    assert cli("export", save, "-o", tmp_path / "out").code == 4


def test_the_distributed_format_and_its_integrity_file(run, tmp_path):
    saves = [save_distributed(run / f"iter_{step:07d}", step) for step in (10, 20, 30)]
    (saves[2] / "metadata.json").unlink()
    torch.save({"iteration": 21}, saves[1] / "common.pt")
    assert states(run) == {30: "incomplete", 20: "corrupt", 10: "good"}
    assert resumed(run) == "iter_0000010"
    assert_same_bits(cli("export", run, "-o", tmp_path / "out").path, state_at(10)["model"])


def test_nemo_gets_no_neighbours_and_its_markers_and_twins_count(real_run):
    run = real_run("lightning_run default") / "lightning_logs/version_0/checkpoints"
    stems = [
        f"asr--val_loss={loss:.4f}-epoch={epoch}" for epoch, loss in enumerate([0.9, 0.6, 0.3, 0.4, 0.5, 0.7])
    ]
    for stem, path in zip(stems, sorted(run.iterdir()), strict=True):
        (run / f"{stem}-EMA.ckpt").write_bytes(path.read_bytes())
        path.rename(run / f"{stem}.ckpt")
    (run / f"{stems[5]}-unfinished").touch()
    (run / "asr.nemo").touch()
    tend(run, latest=1, metric="val_loss:min", prune_untested="nemo")
    assert (index_of(run)["resume"], index_of(run)["best"]) == (f"{stems[4]}.ckpt", f"{stems[2]}.ckpt")
    kept = [f"{stems[n]}{ending}" for n in (2, 4, 5) for ending in (".ckpt", "-EMA.ckpt")]
    assert sorted(os.listdir(run)) == sorted([*kept, f"{stems[5]}-unfinished", "asr.nemo"])
    assert index_of(run)["weights"].startswith("../.ckptd-checkpoints/")
    (run / f"{stems[5]}-unfinished").unlink()
    assert resumed(run) == f"{stems[5]}.ckpt"


def test_nemos_distributed_folders(run):
    for epoch in (1, 2):
        save_distributed(run / f"gpt--val_loss=0.5000-epoch={epoch}", epoch)
    (run / "gpt--val_loss=0.5000-epoch=2-unfinished").touch()
    assert resumed(run) == "gpt--val_loss=0.5000-epoch=1"
