"""The model of lightning_run.py under NeMo's exp_manager: asr/checkpoints/, with a save for each epoch.

The variant "ema" adds NeMo's EMA callback, which gives each save a twin.
"""

import sys

import lightning as L
import torch
from nemo.utils.exp_manager import exp_manager
from support.trainers import report_restored
from torch.utils.data import DataLoader

from runs.lightning_run import Regressor


class Noting(Regressor):
    report = None

    def on_train_start(self):
        if self.report:
            report_restored(self.report, self.global_step, self.state_dict())
            sys.exit()


def fit(out_dir, variant, report=None, save=None):
    torch.manual_seed(0)
    trainer = L.Trainer(
        max_epochs=7 if report else 6,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    settings = {
        "explicit_log_dir": str(out_dir / "asr"),
        "name": "asr",
        "create_tensorboard_logger": False,
        "create_preemption_callback": False,
        "log_step_timing": False,
        "resume_if_exists": bool(report),
        "checkpoint_callback_params": {"save_top_k": 10, "save_nemo_on_train_end": False},
        "ema": {"enable": variant == "ema"},
    }
    exp_manager(trainer, settings)
    model, loader = Noting(), DataLoader(torch.randn(16, 8), batch_size=4)
    model.report = report
    trainer.fit(model, loader, loader, ckpt_path=save)


def main(out_dir, variant="plain"):
    fit(out_dir, variant)


def restore(out_dir, save, report, variant="plain"):
    fit(out_dir, variant, report, str(save))
