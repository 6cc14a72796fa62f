import math
import os
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.driving import cli, index_of, listed, resumed, states, tend
from support.processes import on_ranks
from support.saves import assert_same_bits, flip_bit, set_mtime, state_at, steps_in, truncate
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor


def save_uneven(folder, options):
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    torch.manual_seed(0)
    whole = {
        "rows.weight": (torch.randn(7, 5), Shard(0)),
        "columns.weight": (torch.randn(4, 7).bfloat16(), Shard(1)),
        "middle.weight": (torch.randn(2, 5, 3).half(), Shard(1)),
        "tiny.bias": (torch.randn(1), Shard(0)),
        "norm.count": (torch.tensor(7), Replicate()),
    }
    model = {
        name: distribute_tensor(tensor, mesh, [placement]) for name, (tensor, placement) in whole.items()
    }
    dcp.save({"model": model, "step": 1}, checkpoint_id=folder, **options)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.integration)])
def test_exports_from_uneven_shards_equal_torchs_own_converter(run, tmp_path, ranks):
    on_ranks(ranks, save_uneven, run / "step-1", {})
    dcp_to_torch_save(run / "step-1", tmp_path / "whole.pt")
    assert_same_bits(
        cli("export", run, "-o", tmp_path / "out").path, torch.load(tmp_path / "whole.pt")["model"]
    )


def test_a_save_without_collectives_needs_every_ranks_metadata(run):
    on_ranks(2, save_uneven, run / "step-1", {"use_collectives": False})
    assert cli("verify", run).code == 0
    for path in (run / "step-1").glob("__1*"):
        path.unlink()
    assert "do not tile it: a rank is missing" in cli("verify", run).out


def flip_in_a_tensor(shard):
    content = shard.read_bytes()
    name = content.index(b"archive/data/0")
    flip_bit(shard, offset=name + len("archive/data/0") + int.from_bytes(content[name - 2 : name], "little"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_in_a_tensor, ": the CRC fails for model."),
        (truncate, " is cut short"),
        (os.unlink, " is missing"),
    ],
)
def test_damage_names_the_shard(real_run, damage, message):
    run = real_run("dcp_ranks sync")
    damage(run / "step-60/__1_0.distcp")
    result = cli("verify", run / "step-60")
    assert result.code == 4 and f"__1_0.distcp{message}" in result.out
    assert resumed(run) == "step-50"


@pytest.mark.parametrize("was_seen", [True, False])
def test_new_shards_under_old_metadata(real_run, was_seen):
    run = real_run("dcp_ranks sync")
    set_mtime(run, time.time() - 60)
    if was_seen:
        tend(run)
    (run / "step-60/__0_0.distcp").write_bytes((run / "step-10/__0_0.distcp").read_bytes())
    assert resumed(run) == "step-50"


def test_metadata_of_other_shards(real_run):
    run = real_run("dcp_ranks sync")
    on_ranks(2, save_uneven, run / "other", {})
    (run / "other/.metadata").replace(run / "step-60/.metadata")
    assert "does not belong to this .metadata" in cli("verify", run / "step-60").out


def test_the_hugging_face_writers_slices_are_never_passed_off_as_whole(real_run, tmp_path):
    save = real_run("dcp_ranks hf") / "step-60"
    whole = save / "model-00001-of-00001.safetensors"
    assert_same_bits(cli("export", save, "-o", tmp_path / "out").path, whole)
    refused = cli("export", save / "sharded", "-o", tmp_path / "out")
    assert refused.code != 0
    result = cli("export", next((save / "sharded").glob("shard-*")), "-o", tmp_path / "out")
    assert result.code == 2 and "one rank's slice" in result.err
    next((save / "sharded").glob("shard-00001-*")).unlink()
    assert "shard-00001-model-00001-of-00001.safetensors is missing" in cli("verify", save).out


def test_torchtitan_from_its_documented_keys(run, tmp_path):
    for step in (10, 20, 30):
        state = state_at(step)
        moments = {"state.layer.weight.exp_avg": state["optimizer"]["state"][0]["exp_avg"]}
        rest = {
            "optimizer": moments,
            "lr_scheduler": {"last_epoch": step},
            "train_state": {"step": step, "ntokens_seen": 8 * step},
        }
        dcp.save(
            state["model"] | (rest if step < 30 else {}), checkpoint_id=run / f"step-{step}", no_dist=True
        )
    tend(run, latest=1)
    assert (steps_in(run), index_of(run)["resume"]) == ([20, 30], "step-20")
    assert index_of(run)["checkpoints"][1]["tokens"] == 160
    assert_same_bits(cli("export", run / "step-20", "-o", tmp_path / "out").path, state_at(20)["model"])


def test_trainer_with_fsdp_from_its_documented_files(real_run, tmp_path):
    from safetensors.torch import load_file

    run = real_run("hf_trainer plain")
    for save in run.glob("checkpoint-*"):
        weights = load_file(save / "model.safetensors")
        dcp.save({"model": weights}, checkpoint_id=save / "pytorch_model_fsdp_0", no_dist=True)
        dcp.save(
            {"optimizer": torch.load(save / "optimizer.pt")}, checkpoint_id=save / "optimizer_0", no_dist=True
        )
        for name in ("model.safetensors", "optimizer.pt"):
            (save / name).unlink()
        if save.name == "checkpoint-10":
            expected = weights
    (run / "checkpoint-12/optimizer_0/.metadata").unlink()
    assert (resumed(run), listed(run)["checkpoints"][1]["layout"]) == ("checkpoint-10", "hf-trainer-fsdp")
    assert_same_bits(cli("export", run, "-o", tmp_path / "out").path, expected)


class Scaled(torch.Tensor):
    """A wrapper subclass, as torchao's are: integer codes and a scale, with no storage of its own."""

    def __new__(cls, codes, scale):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)
        wrapper.codes, wrapper.scale = codes, scale
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        codes, scale = function(args[0].codes), function(args[0].scale)
        return cls(codes, scale) if isinstance(codes, torch.Tensor) else codes


def test_tensor_subclasses_are_verified_and_not_exported(run, tmp_path):
    for step, scale in ((10, 1.0), (20, math.nan)):
        state = state_at(step)
        moment = Scaled(torch.zeros(8, dtype=torch.uint8), torch.full((2,), scale))
        state["optimizer"]["state"][0]["exp_avg"] = moment
        dcp.save(state, checkpoint_id=run / f"step-{step}", no_dist=True)
    assert states(run) == {20: "nonfinite", 10: "good"}
    assert_same_bits(cli("export", run, "-o", tmp_path / "out").path, state_at(10)["model"])
    dcp.save(
        {"model": {"layer.weight": Scaled(moment.codes, torch.ones(2))}},
        checkpoint_id=run / "step-30",
        no_dist=True,
    )
    result = cli("export", run / "step-30", "-o", tmp_path / "refused")
    assert result.code == 2 and "a Scaled" in result.err


def save_with_adamw_8bit(run):
    from torchao.optim import AdamW8bit

    model = torch.nn.Linear(128, 128)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = AdamW8bit(model.parameters())
    for step in (10, 20):
        model(torch.randn(4, 128)).sum().backward()
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        dcp.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
            checkpoint_id=run / f"step-{step}",
        )


@pytest.mark.trainers
def test_torchaos_8_bit_optimizer(run):
    on_ranks(2, save_with_adamw_8bit, run)
    assert b"OptimState8bit" in (run / "step-20/__1_0.distcp").read_bytes()
    assert states(run) == {20: "good", 10: "good"}
    truncate(run / "step-20/__1_0.distcp")
    assert resumed(run) == "step-10"
