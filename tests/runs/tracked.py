"""python tracked.py LOOP TRACKER FOLDER BEST [STOP]   A tiny run whose `val_error` is only in a tracker.

It makes eight saves, and the one with the number BEST has the lowest error. It resumes from the latest save
in FOLDER, and kills itself and its tracker just after the save with the number STOP.
"""

import os
import signal
import sys
import time
from pathlib import Path

SAVES, STEPS_PER_SAVE = 8, 4
ENVIRONMENT = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "HF_HUB_OFFLINE": "1",
}
URIS = {"mlflow-files": "file:./mlruns", "mlflow-sqlite": "sqlite:///mlflow.db"}


def error_at(step, best):
    return 0.1 + abs(step / STEPS_PER_SAVE - best) / 10 + best / 1000


def after_saving(step, stop):
    import psutil

    time.sleep(0.6)
    if step == stop * STEPS_PER_SAVE:
        for child in psutil.Process().children(recursive=True):
            child.kill()
        os.kill(os.getpid(), signal.SIGKILL)


def latest(folder, pattern):
    return max(folder.rglob(pattern), key=lambda path: path.stat().st_mtime, default=None)


def plain(tracker, folder, best, stop, config=True):
    import torch

    settings = {"output_dir": str(folder)} if config else {}
    if tracker == "wandb":
        import wandb

        log = wandb.init(project="tiny", config=settings).log
    else:
        import mlflow

        mlflow.set_tracking_uri(URIS[tracker])
        mlflow.start_run()
        mlflow.log_params(settings)
        log = mlflow.log_metrics
    model = torch.nn.Linear(32, 32)
    optimizer, done = torch.optim.Adam(model.parameters()), 0
    folder.mkdir(parents=True, exist_ok=True)
    if saved := latest(folder, "step_*.pt"):
        state = torch.load(saved)
        model.load_state_dict(state["model"]), optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    for step in range(done + 1, SAVES * STEPS_PER_SAVE + 1):
        (loss := model(torch.randn(8, 32)).square().mean()).backward()
        optimizer.step(), optimizer.zero_grad()
        log({"train_loss": loss.item(), "diverged": float("nan")}, step=step)
        if step % STEPS_PER_SAVE == 0:
            log({"val_error": error_at(step, best)}, step=step)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, folder / f"step_{step}.pt")
            after_saving(step, stop)


def without_config(tracker, folder, best, stop):
    plain(tracker, folder, best, stop, config=False)


def trainer(tracker, folder, best, stop):
    from transformers import TrainerCallback

    from runs.hf_trainer import build_model, build_trainer

    class Evaluator(TrainerCallback):
        def on_evaluate(self, args, state, control, **_):
            scores = {"val_error": error_at(state.global_step, best)}
            if tracker == "wandb":
                sys.modules["wandb"].log(scores | {"train/global_step": state.global_step})
            else:
                sys.modules["mlflow"].log_metrics(scores, step=state.global_step)

        def on_save(self, args, state, control, **_):
            after_saving(state.global_step, stop)

    os.environ["MLFLOW_TRACKING_URI"] = URIS.get(tracker, "")
    steps = dict.fromkeys(("eval_steps", "save_steps"), STEPS_PER_SAVE)
    job = build_trainer(
        str(folder),
        build_model(),
        report_to=[tracker.partition("-")[0]],
        max_steps=SAVES * STEPS_PER_SAVE,
        gradient_accumulation_steps=2,
        metric_for_best_model=None,
        load_best_model_at_end=False,
        **steps,
    )
    job.add_callback(Evaluator())
    job.train(resume_from_checkpoint=bool(latest(folder, "trainer_state.json")))


def lightning(tracker, folder, best, stop):
    """Its saves lie where the logger puts them, in a folder with the run's ID. FOLDER only keeps that ID."""
    from lightning.pytorch.callbacks import Callback, ModelCheckpoint
    from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

    from runs.lightning_run import Regressor, fit

    class Scripted(Regressor):
        def validation_step(self, batch, batch_idx):
            self.log("val_error", error_at(self.global_step, best), batch_size=len(batch))

    class Pause(Callback):
        def on_train_epoch_start(self, trainer, module):
            after_saving(trainer.global_step, stop or -1)

    run_id = folder.read_text() if folder.exists() else None
    if tracker == "wandb":
        logger = WandbLogger(project="tiny", id=run_id, resume="allow")
        run_id = logger.experiment.id
    else:
        logger = MLFlowLogger(tracking_uri=URIS[tracker], run_id=run_id)
        run_id = logger.run_id
    folder.parent.mkdir(exist_ok=True)
    folder.write_text(run_id)
    saved = latest(Path(), f"{run_id}/checkpoints/*.ckpt")
    callbacks = [ModelCheckpoint(save_top_k=-1), Pause()]
    fit(".", callbacks, Scripted(), saved, logger=logger, max_epochs=SAVES)


if __name__ == "__main__":
    os.environ |= ENVIRONMENT
    sys.path[0] = str(Path(__file__).parents[1])
    loop, tracker, folder, best, *stop = sys.argv[1:]
    globals()[loop](tracker, Path(folder), int(best), int(*stop))
