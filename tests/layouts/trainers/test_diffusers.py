"""Real diffusers models, saved through Accelerate hooks in the way of its training examples."""

import os
import shutil

import torch
from support.driving import cli, index_of, resumed, tend
from support.saves import assert_same_bits, steps_in


def test_real_diffusers(run, tmp_path):
    from diffusers import UNet2DModel
    from runs.diffusers_unet import build

    accelerator, unet, ema, optimizer = build()
    for step in (5, 10, 15):
        accelerator.backward(unet(torch.randn(1, 3, 8, 8), 1).sample.sum())
        optimizer.step()
        ema.step(unet.parameters())
        accelerator.save_state(run / f"checkpoint-{step}")

    tend(run, latest=2, guard=False)
    assert index_of(run)["weights"] == "checkpoint-15/unet/diffusion_pytorch_model.safetensors"
    assert {entry["layout"] for entry in index_of(run)["checkpoints"]} == {"diffusers"}
    # The examples take the part after the hyphen of every such name for a number.
    assert sorted(int(name.split("-")[1]) for name in os.listdir(run) if name.startswith("checkpoint")) == [
        10,
        15,
    ]
    accelerator.load_state(cli("resume", run).path)
    cli("export", run, "-o", tmp_path / "out")
    assert_same_bits(UNet2DModel.from_pretrained(tmp_path / "out").state_dict(), unet.state_dict())

    (run / "checkpoint-15/optimizer.bin").unlink()
    assert (resumed(run), steps_in(run)) == ("checkpoint-10", [10, 15])
    shutil.copytree(run / "checkpoint-10/unet", tmp_path / "first/checkpoint-5/unet")
    assert cli("resume", tmp_path / "first").code == 3
