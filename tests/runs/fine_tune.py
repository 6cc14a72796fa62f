"""A training script that knows nothing of ckptd: python fine_tune.py RUN full|lora|lightning [RESUME FLAG]

It makes five saves, two steps apart. After each it prints a line of JSON with the step, the evaluation loss
and the model's answer to a fixed input, and goes on when it has read a line, or the end of its input.
"""

import argparse
import json
import sys

import torch

MODEL = "distilbert/distilgpt2"
STEPS = 10


def answer_of(model):
    """A few outputs, which tell the weights of one step from another's."""
    was_training = model.training
    with torch.no_grad():
        if hasattr(model, "generate"):
            outputs = model.eval()(input_ids=torch.arange(4)[None]).logits[0, -1, :8]
        else:
            outputs = model.eval().model(torch.eye(8))[:, 0]
    model.train(was_training)
    return outputs.tolist()


def report(step, loss, model):
    print(json.dumps({"step": step, "eval_loss": loss, "answer": answer_of(model)}), file=REPORTS, flush=True)
    sys.stdin.readline()


def with_trainer(options):
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

    class Report(TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            report(state.global_step, state.log_history[-1]["eval_loss"], model)

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    if options.kind == "lora":
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["c_attn"], fan_in_fan_out=True)
        model = get_peft_model(model, config)
    tokenizer.pad_token = tokenizer.eos_token
    # It learns one sentence by heart, so its loss on the other rises, and the best is not the latest.
    train, other = (
        tokenizer(text).input_ids for text in ("The checkpoint was whole.", "The weather is fine today.")
    )
    arguments = TrainingArguments(
        options.run,
        max_steps=STEPS,
        save_steps=2,
        eval_steps=2,
        eval_strategy="steps",
        metric_for_best_model="eval_loss",
        per_device_train_batch_size=1,
        learning_rate=2e-2 if options.kind == "lora" else 3e-4,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": train, "labels": train}] * 4,
        eval_dataset=[{"input_ids": other, "labels": other}],
        processing_class=tokenizer,
        callbacks=[Report()],
    )
    trainer.train(resume_from_checkpoint=options.resume_from_checkpoint)
    trainer.save_model()


def with_lightning(options):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from runs.lightning_run import VAL_LOSS, Regressor, fit

    class Scored(Regressor):
        def validation_step(self, batch, batch_idx):
            self.log("eval_loss", VAL_LOSS[self.current_epoch + 1], batch_size=len(batch))

    class Report(ModelCheckpoint):
        def on_train_epoch_end(self, trainer, module):
            super().on_train_epoch_end(trainer, module)
            report(trainer.global_step, trainer.callback_metrics["eval_loss"].item(), module)

    saver = Report(monitor="eval_loss", save_top_k=-1, save_last=True)
    fit(options.run, [saver], Scored(), options.ckpt_path, max_epochs=STEPS // 2, limit_train_batches=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("run", "kind", "--resume_from_checkpoint", "--ckpt_path"):
        parser.add_argument(name)
    options = parser.parse_args()
    REPORTS, sys.stdout = sys.stdout, sys.stderr  # the libraries print too
    torch.manual_seed(0)
    (with_lightning if options.kind == "lightning" else with_trainer)(options)
