"""An Accelerate loop that asks ckptd where to resume: python accelerate_loop.py RUN STEPS"""

import sys

import torch
from accelerate import Accelerator

import ckptd

run, steps = sys.argv[1], int(sys.argv[2])
torch.manual_seed(0)
accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(8, 1)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

start = 0
if point := ckptd.resume_point(run):
    with point:
        accelerator.load_state(point.path)
    start = point.step

for step in range(start + 1, steps + 1):
    optimizer.zero_grad()
    accelerator.backward(model(torch.randn(4, 8)).square().mean())
    optimizer.step()
    if step % 2 == 0:
        accelerator.save_state(f"{run}/step_{step}")
accelerator.save_model(model, run)
