"""Home-made layout: checkpoint-<N> directories, a JSON index and latest/best symlinks.

The directory names match the Hugging Face Trainer's but the contents do not. Six steps;
loss is lowest at step 30 and val_ssim (higher is better) peaks at step 40. The
controlnet_ema folder imitates a diffusers export without needing diffusers.
"""

import json
import time

import torch
from safetensors.torch import save_file
from torch import nn

LOSS = {10: 0.9, 20: 0.6, 30: 0.3, 40: 0.4, 50: 0.5, 60: 0.7}
SSIM = {10: 0.5, 20: 0.6, 30: 0.7, 40: 0.9, 50: 0.8, 60: 0.6}
KEEP_BEST = 3


def write_json(path, content):
    path.write_text(json.dumps(content, indent=2))


def write_checkpoint(folder, state):
    """Fill one checkpoint directory and return its metadata record."""
    export = folder / "controlnet_ema"
    export.mkdir(parents=True, exist_ok=True)
    write_json(export / "config.json", {"_class_name": "ControlNetModel"})
    save_file(state["ema_controlnet"], export / "diffusion_pytorch_model.safetensors", {"format": "pt"})
    torch.save(state, folder / "training_state.pt")
    step = state["global_step"]
    size = sum(path.stat().st_size for path in [folder / "training_state.pt", *export.iterdir()])
    record = {
        "step": step,
        "timestamp": time.time(),
        "metrics": {"loss": LOSS[step], "val_ssim": SSIM[step]},
        "epoch": None,
        "phase": "A",
        "is_best": False,  # only the index ever marks a checkpoint as best
        "size_mb": round(size / 2**20, 1),
    }
    write_json(folder / "metadata.json", record)
    return record


def publish(out_dir, records):
    """Rewrite the index in place, then remove and recreate each symlink."""
    ranking = sorted(records, key=lambda name: records[name]["metrics"]["loss"])
    entries = {name: record | {"is_best": name in ranking[:KEEP_BEST]} for name, record in records.items()}
    write_json(out_dir / "checkpoint_index.json", {"checkpoints": entries})
    for alias, target in [("latest", list(records)[-1]), ("best", ranking[0])]:
        (out_dir / alias).unlink(missing_ok=True)
        (out_dir / alias).symlink_to(target)


def main(out_dir):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.SiLU(), nn.Conv2d(4, 3, 3))
    average = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=20)
    records = {}
    for step in range(1, max(LOSS) + 1):
        optimizer.zero_grad()
        model(torch.randn(2, 3, 8, 8)).square().mean().backward()
        optimizer.step()
        scheduler.step()
        for name, tensor in model.state_dict().items():
            average[name].lerp_(tensor, 0.1)
        if step in LOSS:
            state = {
                "controlnet": model.state_dict(),
                "ema_controlnet": average,
                "optimizer": optimizer.state_dict(),
                "global_step": step,
                "scheduler": scheduler.state_dict(),
            }
            folder = out_dir / f"checkpoint-{step}"
            records[folder.name] = write_checkpoint(folder, state)
            publish(out_dir, records)
