"""verl's FSDP checkpoint manager on two ranks: global_step_1 to global_step_6.

Its workers need a GPU, so a small class takes their place. For "sft" its CheckpointHandler saves and loads.
For "ppo" the methods of RayPPOTrainer do, with an actor and a critic. The second variant is FSDP's version.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from support.processes import on_ranks
from support.trainers import report_restored
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torchdata.stateful_dataloader import StatefulDataLoader
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.utils.checkpoint.checkpoint_handler import CheckpointHandler
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

from runs.hf_trainer import build_model


class Worker(FSDPCheckpointManager):
    get_data_parallel_rank = staticmethod(dist.get_rank)

    def __init__(self, version):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        if version == "1":
            model = FullyShardedDataParallel(build_model(), device_id=torch.device("cpu"), device_mesh=mesh)
        else:
            model = fully_shard(build_model(), mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        super().__init__(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2))

    def is_mp_src_rank_with_outputs(self):
        return True

    def learn(self, tokens):
        self.optimizer.zero_grad()
        self.model(tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        self.lr_scheduler.step()


class Driver(SimpleNamespace):
    """What the two methods of RayPPOTrainer use. Both ranks run them, and write the same `data.pt`."""

    def save_checkpoint(self, step):
        self.global_steps = step
        RayPPOTrainer._save_checkpoint(self)

    def load_checkpoint(self):
        RayPPOTrainer._load_checkpoint(self)
        return self.global_steps


def build(out_dir, variant, version):
    loader = StatefulDataLoader(torch.randint(64, (32, 8), generator=torch.manual_seed(0)), batch_size=4)
    if variant == "sft":
        worker = Worker(version)
        return CheckpointHandler(worker, loader, default_local_dir=str(out_dir)), loader, [worker]
    trainer = {
        "default_local_dir": str(out_dir),
        "default_hdfs_dir": None,
        "resume_mode": "auto",
        "del_local_ckpt_after_load": False,
    }
    config = OmegaConf.create({"trainer": trainer, "actor_rollout_ref": {"actor": {"checkpoint": {}}}})
    actor, critic = Worker(version), Worker(version)
    driver = Driver(
        config=config, actor_rollout_wg=actor, critic_wg=critic, use_critic=True, train_dataloader=loader
    )
    return driver, loader, [actor, critic]


def train(out_dir, variant, version):
    saver, loader, workers = build(out_dir, variant, version)
    for step, tokens in zip(range(1, 7), loader, strict=False):
        for worker in workers:
            worker.learn(tokens)
        saver.save_checkpoint(step)


def load(out_dir, report, variant, version):
    saver, _, workers = build(out_dir, variant, version)
    step = saver.load_checkpoint()
    for worker in workers:
        assert worker.lr_scheduler.last_epoch == step
        assert {int(state["step"]) for state in worker.optimizer.state.values()} == {step}
    report_restored(report, step, {})


def main(out_dir, variant="ppo", version="2"):
    on_ranks(2, train, out_dir, variant, version)


def restore(out_dir, save, report, variant="ppo", version="2"):
    """It loads what its tracker names."""
    on_ranks(2, load, out_dir, report, variant, version)
