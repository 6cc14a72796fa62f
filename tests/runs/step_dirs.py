"""Home-made layout: one directory of three .pt files per step, nested under run and stage.

    results/<run>/<stage>/checkpoints/<stage>_step_<N>/

Two stages, six checkpoints each, written in place. This layout records no metric, so it has
no best checkpoint. Steps are unpadded: sorting names as text gives the wrong order.
"""

import torch
from torch import nn

RUN = "2025_01_15_09_30_00"
STAGES = ["video_tokenizer", "dynamics"]
SAVE_STEPS = [0, 5, 10, 15, 20, 25]


def train_stage(stage_dir):
    (stage_dir / "visualizations").mkdir(parents=True, exist_ok=True)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=30)
    for step in range(max(SAVE_STEPS) + 1):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        scheduler.step()
        if step not in SAVE_STEPS:
            continue
        files = {
            "model_state_dict.pt": model.state_dict(),
            "optim_state_dict.pt": optimizer.state_dict(),
            "state.pt": {
                "scheduler_state_dict": scheduler.state_dict(),
                "config": {"embed_dim": 8, "hidden_dim": 16},
                "step": step,
                "timestamp": f"2025_01_15_09_31_{step:02d}",
            },
        }
        folder = stage_dir / "checkpoints" / f"{stage_dir.name}_step_{step}"
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            torch.save(content, folder / name)


def main(out_dir):
    torch.manual_seed(0)
    for stage in STAGES:
        train_stage(out_dir / "results" / RUN / stage)
