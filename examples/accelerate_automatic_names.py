"""An Accelerate loop with automatic checkpoint names: python accelerate_automatic_names.py RUN STEPS"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

import ckptd


class Progress:
    """Puts the step into each save, since an automatic name only counts the saves."""

    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


run, steps = sys.argv[1], int(sys.argv[2])
saves = Path(run, "checkpoints")
# Accelerate counts from 0 at each launch, and fails at a name that is taken, even by a torn save.
taken = [int(save.name.removeprefix("checkpoint_")) for save in saves.glob("checkpoint_*")]
project = ProjectConfiguration(run, automatic_checkpoint_naming=True, iteration=max(taken, default=-1) + 1)

torch.manual_seed(0)
accelerator, progress = Accelerator(cpu=True, project_config=project), Progress()
accelerator.register_for_checkpointing(progress)
model = torch.nn.Linear(8, 1)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

if point := ckptd.resume_point(saves):
    with point:
        accelerator.load_state(point.path)

while progress.step < steps:
    optimizer.zero_grad()
    accelerator.backward(model(torch.randn(4, 8)).square().mean())
    optimizer.step()
    progress.step += 1
    if progress.step % 2 == 0:
        accelerator.save_state()
accelerator.save_model(model, run)
