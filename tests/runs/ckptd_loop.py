"""A loop on ckptd.torch.save: step-00000010 to step-00000060, with val_loss lowest at step 30."""

import torch
from torch import nn

import ckptd.torch

VAL_LOSS = {10: 0.9, 20: 0.6, 30: 0.3, 40: 0.4, 50: 0.5, 60: 0.7}


def main(out_dir):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    for step, loss in VAL_LOSS.items():
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        ckptd.torch.save(out_dir, step, model=model, optimizer=optimizer, metrics={"val_loss": loss})
