"""A run with three kinds of damage, and what ckptd makes of it. Everything happens in a temporary folder."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

LOSSES = {100: 2.9, 200: 2.3, 300: 1.9, 400: 1.7, 500: 1.8, 600: 1.85, 700: 2.0, 800: 2.1, 900: 2.2}
POLICY = "--keep-latest 2 --keep-best 1 --metric val_loss:min --settle 0s"


def write_run(run):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 512))
    optimizer = torch.optim.AdamW(model.parameters())
    run.mkdir(parents=True)
    for step, loss in LOSSES.items():
        model(torch.randn(4, 512)).square().mean().backward()
        optimizer.step()
        weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        if step == 700:
            weights["0.weight"][0, 0] = float("nan")
        state = {"model": weights, "optimizer": optimizer.state_dict(), "step": step, "val_loss": loss}
        torch.save(state, run / f"step_{step}.pt")
    with (run / "step_800.pt").open("r+b") as file:
        file.seek(1_000_000)
        flipped = file.read(1)[0] ^ 1
        file.seek(1_000_000)
        file.write(bytes([flipped]))
    os.truncate(run / "step_900.pt", 5_000_000)


def show(comment, command):
    print(f"\n# {comment}\n$ ckptd {command}", flush=True)
    subprocess.run([sys.executable, "-m", "ckptd", *shlex.split(command)], check=True)


def main():
    with tempfile.TemporaryDirectory(prefix="ckptd-demo-") as folder:
        os.chdir(folder)
        os.environ["CKPTD_STATUS_FILE"] = "status.json"
        write_run(Path("runs/demo"))
        print("Nine saves. Step 700 has a NaN, 800 has one flipped bit, and 900 was cut short.")
        print("torch.load accepts 700 and 800 without a word.")
        show("Look first. This writes nothing.", f"ls runs {POLICY}")
        show("Verify, convert, prune and index, once.", f"run runs --once {POLICY}")
        show("Where should training go on?", "resume runs/demo")
        show("Where did this one go?", "why runs/demo/step_200.pt")
        show("The best weights, as safetensors.", "export runs/demo --best -o release")


if __name__ == "__main__":
    main()
