"""Unmodified trainers whose steps take real time. Each returns the evaluation loss of its saves, by step."""

import time

import torch
from support.saves import assert_same_bits

TEXT = "A checkpoint is worth only as much as the proof that it is whole. " * 4


def distilgpt2(run, resume, saves):
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

    losses = {}

    class Record(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            losses[state.global_step] = metrics["eval_loss"]

    torch.manual_seed(0)
    name = "distilbert/distilgpt2"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    train, other = (
        tokenizer(text, return_tensors="pt").input_ids[0] for text in (TEXT, "The weather is fine today.")
    )
    arguments = TrainingArguments(
        run,
        max_steps=2 * saves,
        save_steps=2,
        eval_steps=2,
        eval_strategy="steps",
        per_device_train_batch_size=2,
        learning_rate=3e-4,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    rows = {
        "train_dataset": [{"input_ids": train, "labels": train}] * 8,
        "eval_dataset": [{"input_ids": other, "labels": other}],
    }
    trainer = Trainer(model, arguments, processing_class=None, callbacks=[Record()], **rows)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return losses


def lightning(run, resume, saves):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from runs.lightning_run import VAL_LOSS, Regressor, fit

    losses = {}

    class Slow(Regressor):
        def validation_step(self, batch, batch_idx):
            time.sleep(0.2)
            loss = VAL_LOSS[min(self.current_epoch, 5)]
            self.log("eval_loss", loss, batch_size=len(batch))
            if not self.trainer.sanity_checking:
                losses[self.global_step] = loss

    fit(run, [ModelCheckpoint(save_top_k=-1, monitor="eval_loss")], Slow(), resume, max_epochs=saves)
    return losses


def check_export(checkpoint, weights):
    source = checkpoint / "model.safetensors" if checkpoint.is_dir() else torch.load(checkpoint)["state_dict"]
    assert_same_bits(weights, source)
