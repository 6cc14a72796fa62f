"""timm's own saver: checkpoint-0.pth.tar to checkpoint-5.pth.tar, with top1 highest at epoch 2."""

import argparse
import sys
from unittest.mock import MagicMock

import torch

TOP1 = [10.0, 40.0, 70.0, 60.0, 50.0, 30.0]


def import_timm():
    """Call it in a fork: it leaves a stand-in for torchvision, which the saver and loader do not use."""
    for name in (
        "",
        ".ops",
        ".ops.misc",
        ".transforms",
        ".transforms.functional",
        ".datasets",
        ".models.feature_extraction",
    ):
        sys.modules[f"torchvision{name}"] = MagicMock(__spec__=None, FrozenBatchNorm2d=type("Frozen", (), {}))
    import timm

    return timm


def main(out_dir):
    timm = import_timm()
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=2, channels=(8, 8, 8, 8), stem_width=8)
    optimizer = torch.optim.AdamW(model.parameters())
    arguments = argparse.Namespace(model="test_resnet", eval_metric="top1")
    saver = timm.utils.CheckpointSaver(model, optimizer, arguments, checkpoint_dir=out_dir)
    for epoch, top1 in enumerate(TOP1):
        model(torch.randn(2, 3, 32, 32)).sum().backward()
        optimizer.step()
        saver.save_checkpoint(epoch, top1)
