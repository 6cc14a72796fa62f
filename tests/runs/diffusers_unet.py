"""A diffusers UNet and its EMA, saved through Accelerate's hooks as its training examples do.

Writes checkpoint-1 to checkpoint-6, which record no score, and then the final pipeline.
"""

import torch
from accelerate import Accelerator
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel


def build():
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
    return accelerator, unet, ema, optimizer


def main(out_dir):
    torch.manual_seed(0)
    accelerator, unet, ema, optimizer = build()
    for step in range(1, 7):
        accelerator.backward(unet(torch.randn(1, 3, 8, 8), 1).sample.sum())
        optimizer.step()
        ema.step(unet.parameters())
        accelerator.save_state(out_dir / f"checkpoint-{step}")
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(out_dir)
