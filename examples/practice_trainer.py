"""A tiny trainer to try ckptd on. It knows nothing of ckptd, and saves with torch.save every 100 steps."""

import argparse
from pathlib import Path

import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path, help="the folder to save in")
parser.add_argument("--steps", type=int, default=500, help="the step to stop at")
parser.add_argument("--lr", type=float, default=0.0001, help="the learning rate")
parser.add_argument("--resume", type=Path, help="a checkpoint to go on from")
parser.add_argument("--overwrite", action="store_true", help="save only last.pt and best.pt")
options = parser.parse_args()

torch.manual_seed(0)
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.Tanh(), torch.nn.Linear(256, 32))
optimizer = torch.optim.Adam(model.parameters())
validation, start, best = torch.randn(256, 32), 0, float("inf")
if options.resume:
    state = torch.load(options.resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    start = state["step"]
optimizer.param_groups[0]["lr"] = options.lr


def loss_on(batch):
    return (model(batch) - batch.flip(1).sin()).square().mean()


options.run.mkdir(parents=True, exist_ok=True)
for step in range(start + 1, options.steps + 1):
    torch.manual_seed(step)
    optimizer.zero_grad()
    loss_on(torch.randn(32, 32)).backward()
    optimizer.step()
    if step % 100 == 0:
        score = loss_on(validation).item()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        state |= {"step": step, "val_loss": score}
        torch.save(state, options.run / ("last.pt" if options.overwrite else f"step_{step}.pt"))
        if options.overwrite and score < best:
            best = score
            torch.save(state, options.run / "best.pt")
print(f"trained from step {start} to {options.steps}")
