"""A Lightning script that knows nothing of ckptd.

ckptd exec RUN --resume-flag=--ckpt_path -- python lightning_trainer.py RUN
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import save_file


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))

    def training_step(self, batch):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


parser = argparse.ArgumentParser()
parser.add_argument("run")
parser.add_argument("--ckpt_path")
options = parser.parse_args()

torch.manual_seed(0)
model, batches = Regressor(), torch.utils.data.DataLoader(torch.randn(16, 8), batch_size=4)
# ckptd does the pruning, so Lightning keeps everything.
saver = ModelCheckpoint(save_top_k=-1, save_last=True)
trainer = lightning.Trainer(
    default_root_dir=options.run,
    max_epochs=3,
    callbacks=[saver],
    accelerator="cpu",
    enable_progress_bar=False,
)
trainer.fit(model, batches, ckpt_path=options.ckpt_path)
save_file(model.state_dict(), f"{options.run}/model.safetensors")
