"""timm's own saver and loader. It is installed without torchvision, which neither of them uses."""

import argparse
import os

import torch
from runs.timm_saver import import_timm
from support.driving import cli, index_of, tend
from support.processes import forked
from support.saves import assert_same_bits, steps_in


def scenario(run, out):
    timm = import_timm()
    from timm.utils import CheckpointSaver, ModelEmaV3

    model = timm.create_model("test_resnet", num_classes=2)
    optimizer, ema = torch.optim.AdamW(model.parameters()), ModelEmaV3(model)
    arguments = argparse.Namespace(model="test_resnet", eval_metric="top1")
    saver = CheckpointSaver(
        model, optimizer, arguments, ema, checkpoint_dir=run, recovery_dir=run, max_history=4
    )

    def epochs(accuracies):
        for epoch, top1 in accuracies.items():
            model(torch.randn(2, 3, 32, 32)).sum().backward()
            optimizer.step()
            ema.update(model)
            saver.save_checkpoint(epoch, top1)

    epochs({0: 50.0, 1: 90.0, 2: 70.0, 3: 60.0, 4: 10.0})
    tend(run, latest=1, best=1)
    index = index_of(run)
    assert (steps_in(run), index["resume"], index["best"]) == ([1, 3], "last.pth.tar", "checkpoint-1.pth.tar")
    assert {(entry["layout"], entry["step"]) for entry in index["checkpoints"]} == {("timm", None)}
    assert_same_bits(cli("export", run, "-o", out).path, model.state_dict())
    assert_same_bits(cli("export", run, "-o", out, "--key", "state_dict_ema").path, ema.module.state_dict())
    assert timm.models.resume_checkpoint(model, str(cli("resume", run).path), optimizer) == 5
    epochs({5: 95.0, 6: 96.0})
    assert steps_in(run) == [1, 5, 6] and os.path.samefile(
        run / "model_best.pth.tar", run / "checkpoint-6.pth.tar"
    )
    for batch in (100, 200):
        saver.save_recovery(7, batch)
    tend(run, latest=1)
    assert cli("resume", run).path.name == "recovery-7-200.pth.tar" and len(list(run.glob("recovery-*"))) == 2


def test_real_timm(run, tmp_path):
    run.mkdir(parents=True)
    forked(scenario, run, tmp_path / "out")
