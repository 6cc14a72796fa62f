"""Event files from the real writers, compared with what TensorBoard's own reader finds in them."""

import importlib
import time

import pytest
import torch
from support.driving import codes, listed, resumed, tend
from support.saves import save_file_at, steps_in

from ckptd.formats.event_file import EventFile

pytestmark = pytest.mark.integration
LOSSES = {10: 0.9, 20: 0.3, 30: 0.4, 40: 0.7}
WRITERS = ["torch.utils.tensorboard", "tensorboardX"]


def by_tensorboard(path):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    values = (
        (event.step, value) for event in EventFileLoader(str(path)).Load() for value in event.summary.value
    )
    return {
        (value.tag, step): make_ndarray(value.tensor).item()
        for step, value in values
        if value.metadata.plugin_data.plugin_name == "scalars"
    }


def assert_read_alike(folder):
    """Return the scalars of all event files below `folder`, by tag and step."""
    everything = {}
    for path in sorted(folder.rglob("events.out.tfevents*")):
        (file := EventFile(path)).update()
        curves = (curve for launch in file.launches for curve in launch.curves.items())
        found = {(tag, step): v for tag, c in curves for step, v in zip(c.steps, c.values, strict=True)}
        assert found == by_tensorboard(path) and all(launch.damaged_at is None for launch in file.launches)
        everything |= found
    assert everything
    return everything


def scores(run, name):
    return {save["step"]: save["metrics"].get(name) for save in listed(run)["checkpoints"]}


def pause():
    """A file's mtime can lag behind the clock by a tick."""
    time.sleep(0.03)


@pytest.mark.parametrize(
    "module, options",
    [
        *((module, {}) for module in WRITERS),
        (WRITERS[0], {"new_style": True}),
        (WRITERS[0], {"new_style": True, "double_precision": True}),
    ],
)
def test_a_plain_loop(run, module, options):
    with importlib.import_module(module).SummaryWriter(str(run / "logs")) as writer:
        writer.add_text("note", "hello")
        for step, loss in LOSSES.items():
            writer.add_scalar("val/loss", loss, step, **options)
            writer.add_scalar("lr", 0.1, step, **options)
            writer.add_scalars("acc", {"train": step, "val": -step}, step)
            writer.add_histogram("weights", torch.randn(100), step)
            writer.add_image("samples", torch.rand(3, 320, 320), step)
            save_file_at(run, step)
    logged = assert_read_alike(run)
    assert scores(run, "val/loss") == {step: logged["val/loss", step] for step in LOSSES}
    assert codes(tend(run, latest=1, metric=["val_loss:min", "val_acc:max"])) == set()
    assert steps_in(run) == [10, 20, 40]


@pytest.mark.parametrize("module", WRITERS)
@pytest.mark.parametrize("purge_step", [None, 20])
def test_a_restart_that_repeats_steps(run, module, purge_step):
    launches = [({10: 1, 20: 2, 30: 3}, (10, 20), None), ({20: 0, 30: 6, 40: 7}, (30, 40), purge_step)]
    for number, (losses, saved, purged) in enumerate(launches):
        options = {"purge_step": purged, "filename_suffix": f".{number}"}
        with importlib.import_module(module).SummaryWriter(str(run), **options) as writer:
            pause()
            for step, loss in losses.items():
                writer.add_scalar("val_loss", loss, step)
                if step in saved:
                    save_file_at(run, step)
        pause()
    assert_read_alike(run)
    assert scores(run, "val_loss") == {10: 1, 20: 2, 30: 6, 40: 7}


@pytest.mark.parametrize(
    "optimizers, callback, trainer",
    [
        (1, {}, {}),
        (1, {}, {"accumulate_grad_batches": 2}),
        (1, {"every_n_train_steps": 4}, {}),
        (2, {}, {}),
        (2, {"save_on_train_epoch_end": False}, {}),
        (2, {"every_n_train_steps": 8}, {}),
    ],
)
def test_lightning(tmp_path, optimizers, callback, trainer):
    from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
    from lightning.pytorch.loggers import TensorBoardLogger
    from runs.lightning_run import VAL_LOSS, Regressor, fit

    class TwoOptimizers(Regressor):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.AdamW(self.model[layer].parameters()) for layer in (0, 2)]

    callbacks = [ModelCheckpoint(save_top_k=-1, **callback), LearningRateMonitor()]
    model = TwoOptimizers() if optimizers == 2 else Regressor()
    fit(tmp_path, callbacks, model, logger=TensorBoardLogger(tmp_path), **trainer)
    run = tmp_path / "lightning_logs/version_0/checkpoints"
    logged = [value for (tag, _), value in assert_read_alike(tmp_path).items() if tag == "val_loss"]
    found = sorted(listed(run)["checkpoints"], key=lambda save: save["step"])
    assert [save["metrics"] for save in found] == [{"val_loss": value} for value in logged]
    assert logged == pytest.approx(VAL_LOSS)
    assert codes(tend(tmp_path, latest=1, metric="val_loss:min")) == set()
    assert sorted(path.name[:7] for path in run.glob("*.ckpt")) == ["epoch=2", "epoch=5"]


def test_hugging_face(run):
    from runs.hf_trainer import EVAL_LOSS, build_model, build_trainer

    options = {"report_to": ["tensorboard"], "metric_for_best_model": None, "load_best_model_at_end": False}
    build_trainer(run, build_model(), **options).train()
    logged = assert_read_alike(run)
    assert scores(run, "eval_loss") == EVAL_LOSS
    assert resumed(run, "--best", "--metric", "eval/loss:min") == "checkpoint-6"
    for state in run.glob("checkpoint-*/trainer_state.json"):  # leaves the scores to the log alone
        state.write_text(state.read_text().replace('"eval_loss"', '"eval_runtime"'))
    assert scores(run, "eval/loss") == {step: logged["eval/loss", step] for step in EVAL_LOSS}
    assert codes(tend(run, latest=1, metric="eval_loss:min")) == set() and steps_in(run) == [6, 12]
