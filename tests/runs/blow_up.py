"""python blow_up.py RUN full|lora [--at STEP] [RESUME FLAG]: fine-tunes distilgpt2.

From `--at` on, its learning rate is a hundred times too high. It prints the step at which it starts.
"""

import argparse
import inspect
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

from runs.fine_tune import MODEL

STEPS = 24


class BlowUp(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        print(state.global_step, file=REPORTS)

    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        for group in optimizer.param_groups if state.global_step >= options.at else ():
            group["lr"] *= 100


def main():
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    if options.kind == "lora":
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["c_attn"], fan_in_fan_out=True)
        model = get_peft_model(model, config)
    tokens = tokenizer(inspect.getdoc(argparse)).input_ids
    rows = [tokens[start : start + 16] for start in range(0, 16 * STEPS, 16)]
    arguments = TrainingArguments(
        options.run,
        max_steps=STEPS,
        save_steps=3,
        logging_steps=3,
        warmup_steps=3,
        per_device_train_batch_size=1,
        learning_rate=1e-3 if options.kind == "lora" else 5e-5,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    Trainer(model, arguments, train_dataset=data, callbacks=[BlowUp()]).train(options.resume_from_checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("run", "kind", "--resume_from_checkpoint"):
        parser.add_argument(name)
    parser.add_argument("--at", type=int, default=STEPS)
    options = parser.parse_args()
    REPORTS, sys.stdout = sys.stdout, sys.stderr  # the libraries print too
    main()
