"""torchtitan's CheckpointManager, optimizers and schedulers on two ranks: checkpoint/step-1 to step-6.

Its training loop needs a GPU. The variant is the manager's `async_mode`.
"""

import torch
import torch.distributed as dist
from support.processes import on_ranks
from support.trainers import report_restored
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpointer.dcp import CheckpointManager
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer


class Training:
    def __init__(self, out_dir, mode):
        self.step = 0
        self.model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 5))
        fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.optimizers = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*")]).build(
            model_parts=[self.model]
        )
        self.schedulers = LRSchedulersContainer.Config(warmup_steps=2).build(
            optimizers=self.optimizers, training_steps=6
        )
        self.manager = CheckpointManager(
            CheckpointManager.Config(interval=1, keep_latest_k=0, async_mode=mode),
            model_parts=[self.model],
            optimizers=self.optimizers,
            lr_schedulers=self.schedulers,
            ema=None,
            extra_states={"train_state": self},
            sd_adapter=None,
            base_folder=str(out_dir),
        )

    def state_dict(self):
        return {"step": self.step, "ntokens_seen": 32 * self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def train(out_dir, mode):
    training = Training(out_dir, mode)
    for training.step in range(1, 7):
        training.optimizers.zero_grad()
        training.model(torch.randn(4, 8)).square().mean().backward()
        training.optimizers.step()
        training.schedulers.step()
        training.manager.save(training.step)
    training.manager.maybe_wait_for_saving()


def load(out_dir, report, mode):
    training = Training(out_dir, mode)
    assert training.manager.load()
    report_restored(report, training.step, training.model.state_dict())


def main(out_dir, mode="disabled"):
    on_ranks(2, train, out_dir, mode)


def restore(out_dir, save, report, mode="disabled"):
    """It finds the save by itself."""
    on_ranks(2, load, out_dir, report, mode)
