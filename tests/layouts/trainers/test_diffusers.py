"""Real diffusers models, saved through Accelerate hooks in the way of its training examples."""

import os
import shutil

import torch
from support.driving import cli, index_of, resumed, tend
from support.saves import assert_same_bits, steps_in


def test_real_diffusers(run, tmp_path):
    from accelerate import Accelerator
    from diffusers import UNet2DModel
    from diffusers.training_utils import EMAModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    unet = UNet2DModel(8, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)
    ema = EMAModel(unet.parameters(), model_cls=UNet2DModel, model_config=unet.config)
    accelerator = Accelerator(cpu=True)

    def save_parts(models, weights, folder):
        ema.save_pretrained(f"{folder}/unet_ema")
        models[0].save_pretrained(f"{folder}/unet")
        weights.clear()

    def load_parts(models, folder):
        models.pop().load_state_dict(UNet2DModel.from_pretrained(folder, subfolder="unet").state_dict())

    accelerator.register_save_state_pre_hook(save_parts)
    accelerator.register_load_state_pre_hook(load_parts)
    unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters()))
    for step in (5, 10, 15):
        accelerator.backward(unet(torch.randn(1, 3, 8, 8), 1).sample.sum())
        optimizer.step()
        ema.step(unet.parameters())
        accelerator.save_state(run / f"checkpoint-{step}")

    tend(run, latest=2)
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
