"""A hand-written loop on ckptd.torch: python plain_loop.py RUN STEPS"""

import sys

import torch

import ckptd.torch

run, steps = sys.argv[1], int(sys.argv[2])
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
loaded = ckptd.torch.load(run, **state)
for step in range(loaded.step + 1 if loaded else 1, steps + 1):
    loss = model(torch.randn(4, 8)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    if step % 2 == 0:
        ckptd.torch.save(run, step, **state, metrics={"loss": loss.item()})
