"""Tiny Lightning run: six epochs, val_loss lowest at epoch 2 (step 12).

Variants: "metric" (metric in the name, plus last.ckpt), "link" (last.ckpt is a symlink),
"weights-only", and "default" (stock names, no monitor, every epoch kept).
Running twice into one OUT_DIR adds lightning_logs/version_1.
"""

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

VAL_LOSS = [0.9, 0.6, 0.3, 0.4, 0.5, 0.7]
MONITORED = {"monitor": "val_loss", "filename": "{epoch}-{step}-{val_loss:.2f}"}
VARIANTS = {
    "metric": MONITORED | {"save_last": True},
    "link": MONITORED | {"save_last": "link"},
    "weights-only": MONITORED | {"save_weights_only": True},
    "default": {},
}


class Regressor(L.LightningModule):
    def __init__(self, width=16):
        super().__init__()
        self.save_hyperparameters()
        self.model = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 1))

    def training_step(self, batch, batch_idx):
        return self.model(batch).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", VAL_LOSS[min(self.current_epoch, 5)], batch_size=len(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, step_size=2)]


def fit(out_dir, callbacks, model=None, ckpt_path=None, **overrides):
    torch.manual_seed(0)
    settings = {
        "max_epochs": len(VAL_LOSS),
        "accelerator": "cpu",
        "logger": CSVLogger(out_dir),
        "log_every_n_steps": 1,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = L.Trainer(default_root_dir=out_dir, callbacks=callbacks, **(settings | overrides))
    loader = DataLoader(torch.randn(16, 8), batch_size=4)
    trainer.fit(model or Regressor(), loader, loader, ckpt_path=ckpt_path)
    return trainer


def main(out_dir, variant="metric"):
    fit(out_dir, [ModelCheckpoint(save_top_k=-1, **VARIANTS[variant])])
