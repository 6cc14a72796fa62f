"""Megatron-LM and NeMo, on built files. test_real_libraries.py runs them."""

import argparse
import hashlib
import itertools
import json
import math
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.driving import cli, codes, index_of, listed, resumed, states, tend
from support.saves import assert_same_bits, state_at, steps_in
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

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


def test_pruning_spares_what_the_tracker_names(run):
    for step in (10, 20, 30):
        save_by_rank(run, step)
    (run / TRACKER).write_text("20")
    assert codes(tend(run, latest=1)) == {"tracker-stale"}
    assert steps_in(run) == [20, 30]


def test_the_tracker_that_is_a_torch_file_is_no_save(run):
    save_by_rank(run, 10)
    torch.save({"step": torch.tensor(10)}, run / "latest_train_state.pt")
    assert cli("resume", run)[1:] == (f"{run / 'iter_0000010'}\n", "")
    assert "latest_train_state.pt" not in cli("ls", run).out


def with_both_trackers(run, text):
    for step in (10, 20):
        save_by_rank(run, step)
        torch.save({"step": torch.tensor(step)}, run / f"iter_{step:07d}/train_state.pt")
    (run / TRACKER).write_text(text)
    cli("reject", run / "iter_0000020")
    return shutil.copy(run / "iter_0000020/train_state.pt", run / "latest_train_state.pt")


@pytest.mark.parametrize("text", ["20", "10"])
def test_a_repair_turns_both_trackers_and_can_be_undone(run, text):
    tracker = with_both_trackers(run, text)
    assert cli("repair", run, "--settle", 0).code == 0
    assert (torch.load(tracker)["step"], (run / TRACKER).read_text()) == (10, "10")
    cli("repair", run, "--undo")
    assert (torch.load(tracker)["step"], (run / TRACKER).read_text()) == (20, text)


def test_a_repair_refuses_to_leave_the_second_tracker_behind(run):
    with_both_trackers(run, "20")
    (run / "iter_0000010/train_state.pt").unlink()
    refused = cli("repair", run, "--settle", 0)
    assert refused.code == 4 and "latest_train_state.pt would go on naming" in refused.err
    assert steps_in(run) == [10, 20]


def test_the_formats_that_are_plain_dcp_have_no_metadata_json_and_need_leave(run):
    for step in (10, 20, 30):
        state = state_at(step) | {"iteration": step, "checkpoint_version": 3.0, "args": argparse.Namespace()}
        dcp.save(state, checkpoint_id=run / f"iter_{step:07d}", no_dist=True)
    (run / "iter_0000030/.metadata").unlink()
    assert states(run) == {30: "incomplete", 20: "good", 10: "good"}
    tend(run, latest=1)
    assert steps_in(run) == [10, 20, 30]
    tend(run, latest=1, prune_untested="megatron")
    assert steps_in(run) == [20, 30]


@pytest.mark.parametrize(
    ("sizes", "folders", "lost"),
    [
        ({"expert": 2}, ["00_000", "00_001"], "00_001"),
        (
            {"expert": 2, "pipeline": 2},
            ["00_000_000", "00_000_001", "00_001_000", "00_001_001"],
            "00_001_000",
        ),
        ({"expert": 2, "tensor": 2}, ["00_000", "00_001", "01_000", "01_001"], "01_001"),
        ({"expert": 4, "tensor": 2, "experts_split": 1}, ["00_000", "01_001", "00_002", "01_003"], "*_003"),
    ],
)
def test_a_first_save_needs_each_expert_rank_and_its_distributed_optimizer(run, sizes, folders, lost):
    arguments = argparse.Namespace(
        use_distributed_optimizer=True,
        expert_tensor_parallel_size=sizes.get("experts_split"),
        **{f"{kind}_model_parallel_size": sizes.get(kind, 1) for kind in ("tensor", "pipeline", "expert")},
    )
    save = run / "iter_0000010"
    for name in folders:
        (folder := save / f"mp_rank_{name}").mkdir(parents=True)
        torch.save({"args": arguments, **state_at(10)}, folder / "model_optim_rng.pt")
        torch.save({0: {"exp_avg": torch.ones(4)}}, folder / "distrib_optim.pt")
    assert states(run) == {10: "good"}
    (folder,) = save.glob(f"mp_rank_{lost}")
    (folder / "distrib_optim.pt").unlink()
    assert f"{folder.name}/distrib_optim.pt is missing" in cli("verify", save).out
    shutil.rmtree(folder)
    assert f"mp_rank_{lost}/model_optim_rng.pt is missing" in cli("verify", save).out


class InPieces(dcp.DefaultSavePlanner):
    """Writes the bucket as Megatron does: a piece for each parameter, and one for each gap between them."""

    BUCKET = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_(torch.float32).bucket_idx_0.exp_avg"
    EDGES = (0, 70, 128, 136)

    def create_local_plan(self):
        plan = super().create_local_plan()
        plan.items[:] = [item for item in plan.items if item.index.fqn != self.BUCKET]
        for start, end in itertools.pairwise(self.EDGES):
            chunk = ChunkStorageMetadata(torch.Size([start]), torch.Size([end - start]))
            data = TensorWriteData(chunk, TensorProperties(torch.float32), torch.Size([self.EDGES[-1]]))
            plan.items.append(
                WriteItem(MetadataIndex(self.BUCKET, [start]), WriteItemType.SHARD, tensor_data=data)
            )
        return plan

    def resolve_data(self, item):
        if item.index.fqn != self.BUCKET:
            return super().resolve_data(item)
        chunk = item.tensor_data.chunk
        return self.state_dict[self.BUCKET].narrow(0, chunk.offsets[0], chunk.sizes[0]).clone()


@pytest.mark.parametrize(
    ("item", "state"), [(69, "nonfinite"), (70, "good"), (127, "good"), (128, "nonfinite")]
)
def test_nan_in_the_padding_between_parameters_is_no_damage(run, item, state):
    bucket = torch.ones(InPieces.EDGES[-1])
    bucket[item] = math.nan
    save = run / "iter_0000010"
    dcp.save(
        state_at(10)["model"] | {InPieces.BUCKET: bucket},
        checkpoint_id=save,
        planner=InPieces(),
        no_dist=True,
    )
    (save / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    assert states(run) == {10: state}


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
    tend(run, latest=1, metric="val_loss:min")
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


def test_nemo_2_keeps_its_shards_in_a_subfolder_and_needs_leave(run):
    saves = [
        save_distributed(run / f"gpt--val_loss=0.5000-epoch={epoch}/weights", epoch) for epoch in (1, 2, 3, 4)
    ]
    for name in ("metadata.json", "integrity.json"):
        (saves[3] / name).unlink()
    torch.save({"iteration": 33}, saves[2] / "common.pt")
    assert "weights/metadata.json is missing" in cli("verify", saves[3].parent).out
    assert [save["state"] for save in listed(run)["checkpoints"]] == ["incomplete", "corrupt", "good", "good"]
    tend(run, latest=1)
    assert saves[0].exists()
    tend(run, latest=1, prune_untested="nemo")
    assert [save.exists() for save in saves[:2]] == [False, True]


def test_the_files_of_one_of_nemos_model_parallel_ranks_need_leave(real_run):
    source = real_run("lightning_run default") / "lightning_logs/version_0/checkpoints"
    (run := source / "mp_rank_00").mkdir()
    for epoch, path in enumerate(sorted(source.glob("*.ckpt"))):
        path.rename(run / f"gpt--val_loss=0.5000-epoch={epoch}.ckpt")
    tend(run, latest=1)
    assert len(list(run.glob("*.ckpt"))) == 6
