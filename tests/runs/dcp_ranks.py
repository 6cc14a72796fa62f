"""torch.distributed.checkpoint under FSDP2, on gloo ranks over loopback.

Writes step-10 to step-60; train_state.val_loss is lowest at step 30. The "hf" variant
writes weights only, as one safetensors piece per rank plus a consolidated copy.
"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.processes import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

VAL_LOSS = {10: 0.9, 20: 0.6, 30: 0.3, 40: 0.4, 50: 0.5, 60: 0.7}


def save(state, path, variant):
    if variant == "sync":
        dcp.save(state, checkpoint_id=path)
    elif variant == "async":
        dcp.async_save(state, checkpoint_id=path).result()
    else:
        writer = dcp.HuggingFaceStorageWriter(str(path), save_distributed=True, enable_consolidation=True)
        dcp.save(state["model"], storage_writer=writer)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 5), nn.Linear(5, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, torch.optim.AdamW(model.parameters())


def train(out_dir, variant):
    model, optimizer = build()
    for step in VAL_LOSS:
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        weights, moments = get_state_dict(model, optimizer)
        progress = {"step": step, "val_loss": VAL_LOSS[step]}
        save(
            {"model": weights, "optimizer": moments, "train_state": progress},
            out_dir / f"step-{step}",
            variant,
        )


def main(out_dir, variant="sync", ranks=2):
    on_ranks(int(ranks), train, out_dir, variant)
