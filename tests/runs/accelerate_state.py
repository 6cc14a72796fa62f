"""Tiny Accelerate run with automatic naming: checkpoints/checkpoint_0 to checkpoint_5.

Accelerate records neither the training step nor a metric. Both go into a registered
object here (custom_checkpoint_0.pkl); val_loss is lowest in checkpoint_2 (step 30).
"""

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from torch import nn

VAL_LOSS = {10: 0.9, 20: 0.6, 30: 0.3, 40: 0.4, 50: 0.5, 60: 0.7}


class Progress:
    def __init__(self):
        self.values = {}

    def state_dict(self):
        return self.values

    def load_state_dict(self, values):
        self.values = values


def build(out_dir, total_limit=None):
    torch.manual_seed(0)
    project = ProjectConfiguration(
        project_dir=out_dir, automatic_checkpoint_naming=True, total_limit=total_limit
    )
    accelerator = Accelerator(cpu=True, project_config=project)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=20)
    progress = Progress()
    accelerator.register_for_checkpointing(progress)
    return accelerator, progress, *accelerator.prepare(model, optimizer, scheduler)


def main(out_dir):
    accelerator, progress, model, optimizer, scheduler = build(out_dir)
    for step in range(1, max(VAL_LOSS) + 1):
        optimizer.zero_grad()
        accelerator.backward(model(torch.randn(4, 8)).square().mean())
        optimizer.step()
        scheduler.step()
        if step in VAL_LOSS:
            progress.values = {"step": step, "val_loss": VAL_LOSS[step]}
            accelerator.save_state()
