"""Home-made layout: three sibling files per step in one flat directory.

Also writes latest_checkpoint.txt and best_model.pt, both in place. Six steps, val_loss
lowest at step 30. The model has tied weights and the full checkpoint holds NumPy RNG state.
"""

import random

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

VAL_LOSS = {10: 0.9, 20: 0.6, 30: 0.3, 40: 0.4, 50: 0.5, 60: 0.7}
CONFIG = {"vocab_size": 32, "width": 8}


def save_via_rename(content, path):
    staging = path.with_name(path.name + ".tmp")
    torch.save(content, staging)
    staging.replace(path)


def rng_snapshot():
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch_cpu": torch.get_rng_state(),
        "torch_cuda": None,
    }


def write_step(out_dir, step, model, optimizer, scheduler):
    suffix = f"step_{step:08d}"
    weights = model.state_dict()
    metrics = {"val_loss": VAL_LOSS[step]}
    full = {
        "step": step,
        "tokens_seen": step * 16,
        "model_state": weights,
        "optimizer_state": optimizer.state_dict(),
        "scheduler_state": scheduler.state_dict(),
        "sampler_state": None,
        "rng_state": rng_snapshot(),
        "metrics": metrics,
        "config": CONFIG,
    }
    save_via_rename(full, out_dir / f"checkpoint_{suffix}.pt")
    save_via_rename({key: full[key] for key in ("model_state", "config")}, out_dir / f"weights_{suffix}.pt")
    untied = {name: tensor.clone() for name, tensor in weights.items()}
    save_file(untied, out_dir / f"model_{suffix}.safetensors")
    (out_dir / "latest_checkpoint.txt").write_text(f"checkpoint_{suffix}.pt\n")
    if VAL_LOSS[step] == min(loss for seen, loss in VAL_LOSS.items() if seen <= step):
        torch.save({key: full[key] for key in ("model_state", "step", "metrics")}, out_dir / "best_model.pt")


def main(out_dir):
    out_dir.mkdir(parents=True, exist_ok=True)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(32, 8), nn.LayerNorm(8), nn.Linear(8, 32, bias=False))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=20)
    for step in range(1, max(VAL_LOSS) + 1):
        tokens = torch.randint(32, (16,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), tokens).backward()
        optimizer.step()
        scheduler.step()
        if step in VAL_LOSS:
            write_step(out_dir, step, model, optimizer, scheduler)
