"""ckptd.torch, in loops that use every source of randomness."""

import argparse
import io
import os
import pickle
import random
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.driving import cli, index_of, tend
from support.processes import forked, on_ranks, on_small_disk
from support.saves import assert_same_bits, flip_bit, steps_in
from torch import nn
from torch.distributed.checkpoint import metadata
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import ckptd
import ckptd.torch
from ckptd.torch import sharded


class Sampler:
    def __init__(self, position):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def build(wrapper, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(7, 5), nn.Dropout(0.2), nn.Linear(5, 5), nn.Linear(5, 7, bias=False))
    model[3].weight = model[0].weight
    if wrapper == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    ema = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    wrap = {
        "ddp": nn.parallel.DistributedDataParallel,
        "compiled": lambda m: torch.compile(m, backend="eager"),
    }
    model = wrap.get(wrapper, lambda same: same)(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    rank = dist.get_rank() if dist.is_initialized() else 0
    for seeder in (random.seed, np.random.seed, torch.manual_seed):
        seeder(seed + rank)
    return {
        "model": model,
        "optimizer": optimizer,
        "ema": ema,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5]),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2, enabled=wrapper != "fsdp2"),
        "sampler": Sampler(rank),
    }


def train(run, wrapper, steps, seed=0):
    parts = build(wrapper, seed)
    model, optimizer, ema, scheduler, scaler, sampler = parts.values()
    loaded = ckptd.torch.load(run, **parts)
    total = loaded.extra["total"] if loaded else 0.0
    for step in range(loaded.step + 1 if loaded else 1, steps + 1):
        sampler.position += random.randrange(1, 4)
        tokens = (torch.randint(7, (6,)) + sampler.position) % 7
        loss = nn.functional.cross_entropy(model(tokens), tokens) * (1 + abs(np.random.randn()))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        total += loss.item()
        for average, parameter in zip(ema.values(), model.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.1)
        ckptd.torch.save(
            run, step, **parts, metrics={"total": total, "scale": scaler.get_scale()}, extra={"total": total}
        )


@pytest.mark.integration
@pytest.mark.parametrize(
    ("wrapper", "ranks"),
    [("plain", 0), ("compiled", 0), ("ddp", 2), ("fsdp2", 2)],
)
def test_a_loop_resumes_bit_exactly(tmp_path, wrapper, ranks):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    for run, steps, seed in ((whole, 7, 0), (resumed, 3, 0), (resumed, 7, 99)):
        on_ranks(ranks, train, run, wrapper, steps, seed) if ranks else forked(
            train, run, wrapper, steps, seed
        )
    for name in ("model.safetensors", "ema.safetensors"):
        assert_same_bits(whole / "step-00000007" / name, resumed / "step-00000007" / name)
    assert ckptd.resume_point(whole).metrics == ckptd.resume_point(resumed).metrics
    assert cli("verify", resumed).code == 0
    plain = build("plain", 5)["model"]
    assert ckptd.torch.load(resumed, model=plain).step == 7
    assert_same_bits(resumed / "step-00000007/model.safetensors", plain.state_dict())


def test_a_sharded_save_loads_on_another_number_of_ranks_without_an_unrestricted_pickle(run):
    def load_on_three():
        real_load = torch.load

        def restricted(*arguments, weights_only, **options):
            assert weights_only
            return real_load(*arguments, weights_only=True, **options)

        torch.load, pickle.load = restricted, None
        parts = build("fsdp2", 9)
        assert ckptd.torch.load(run, **parts).step == 2
        moments = [state["exp_avg"] for state in parts["optimizer"].state.values()]
        assert all(isinstance(moment, DTensor) and moment.full_tensor().any() for moment in moments)
        assert parts["optimizer"].param_groups[0]["lr"] == pytest.approx(0.001)

    on_ranks(2, train, run, "fsdp2", 2)
    on_ranks(3, load_on_three)


def test_metadata_that_names_a_callable_is_refused(tmp_path):
    (tmp_path / ".metadata").write_bytes(b"cos\nmkdir\n(V" + bytes(tmp_path / "called") + b"\ntR.")
    with pytest.raises(ckptd.Damaged, match=r"os\.mkdir"):
        sharded._Reader(tmp_path).read_metadata()
    assert not (tmp_path / "called").exists()


def test_metadata_may_get_a_member_of_an_enum_and_no_other_attribute():
    def got(owner, name):
        opcodes = f"cbuiltins\ngetattr\n(c{metadata.__name__}\n{owner}\nV{name}\ntR."
        return sharded._MetadataUnpickler(io.BytesIO(opcodes.encode())).load()

    assert got("_MEM_FORMAT_ENCODING", "TORCH_CHANNELS_LAST") is metadata._MEM_FORMAT_ENCODING(1)
    for owner, name in (("_MEM_FORMAT_ENCODING", "__init__"), ("Metadata", "__init__")):
        with pytest.raises(ckptd.Damaged, match="__init__"):
            got(owner, name)


def test_every_rank_raises_when_rank_0_finds_only_damage(run):
    def load():
        with pytest.raises(ckptd.Damaged):
            ckptd.torch.load(run, **build("ddp", 0))

    on_ranks(2, train, run, "ddp", 1)
    (run / "step-00000001/rng_state_1.pt").unlink()
    on_ranks(2, load)


def test_digests_from_write_time_find_damage_that_came_before_first_sight(run):
    train(run, "plain", 2)
    flip_bit(run / "step-00000002/model.safetensors", keep_mtime=True)
    assert "model.safetensors: its bytes have changed since it was written" in cli("verify", run).out
    assert ckptd.torch.load(run, **build("plain", 0)).step == 1


def test_a_save_is_synced_before_it_appears_and_a_kill_leaves_none(run):
    parts = build("plain", 0)

    def killed_at_the_rename():
        synced, real_fsync = set(), os.fsync
        os.fsync = lambda fd: (synced.add(os.fstat(fd).st_ino), real_fsync(fd))

        def rename(source, target):
            assert synced >= {path.stat().st_ino for path in (source, *source.iterdir())}
            os.kill(os.getpid(), signal.SIGKILL)

        os.rename = rename
        ckptd.torch.save(run, 1, **parts, config={"a": 1})

    forked(killed_at_the_rename, allowed=(-signal.SIGKILL,))
    assert ckptd.torch.load(run, **parts) is None
    ckptd.torch.save(run, 1, **parts)
    assert os.listdir(run) == ["step-00000001"]


def test_it_checks_for_room_first(run):
    def scenario():
        model = nn.Linear(400, 400)
        ckptd.torch.save(run, 1, model=model)
        with pytest.raises(ckptd.NoRoom, match="this save needs"):
            ckptd.torch.save(run, 2, model=model)
        with pytest.raises(ckptd.NoRoom, match="ran out of room"):
            ckptd.torch.save(run, 2, model=nn.Linear(1, 1), extra=torch.ones(200_000))
        assert os.listdir(run) == ["step-00000001"]

    on_small_disk(run.parent, "size=1m", scenario)


def test_what_could_not_be_loaded_safely_is_refused_when_it_is_saved(run):
    with pytest.raises(ckptd.UsageError, match=r"argparse\.Namespace"):
        ckptd.torch.save(run, 1, model=nn.Linear(1, 1), extra=argparse.Namespace())
    assert os.listdir(run) == []


def test_config_metrics_and_the_best(run):
    model = nn.Linear(1, 1)
    average = torch.optim.swa_utils.AveragedModel(model)
    for step, loss in ((1, torch.tensor(0.25)), (2, np.float32(0.5)), (3, float("nan"))):
        ckptd.torch.save(
            run,
            step,
            model=model,
            ema=average,
            epoch=0,
            config=argparse.Namespace(data=run),
            metrics={"loss": loss},
        )
    best = ckptd.torch.load(run, model=model, ema=average, best=True, metric="loss:min")
    assert (best.step, best.epoch, best.metrics, best.config) == (1, 0, {"loss": 0.25}, {"data": str(run)})
    with pytest.raises(ckptd.UsageError, match="saved without sampler"):
        ckptd.torch.load(run, model=model, sampler=Sampler(0))


def test_a_step_that_is_saved_again_never_overwrites_the_first(run):
    train(run, "plain", 3)
    cli("reject", run, "--after", "1")
    train(run, "plain", 3)
    tend(run, latest=1)
    assert (steps_in(run), index_of(run)["resume"]) == ([3], "step-00000003-v1")


def test_a_metric_may_be_none_as_load_returns_it(run):
    model = torch.nn.Linear(2, 2)
    ckptd.torch.save(run, 1, model=model, metrics={"loss": float("nan"), "acc": 0.5})
    ckptd.torch.save(run, 2, model=model, metrics=ckptd.torch.load(run, model=model).metrics)
    assert ckptd.torch.load(run, model=model).metrics == {"loss": None, "acc": 0.5}


@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, 5)], ids=["gone", "torn"])
def test_a_save_with_a_damaged_config_is_skipped(run, damage):
    model = torch.nn.Linear(2, 2)
    ckptd.torch.save(run, 1, model=model)
    damage(ckptd.torch.save(run, 2, model=model, config={"width": 2}) / "config.json")
    assert ckptd.torch.load(run, model=model).step == 1
