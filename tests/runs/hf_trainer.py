"""Tiny Hugging Face Trainer run: six checkpoints, eval_loss lowest at step 6."""

from functools import partial

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

EVAL_LOSS = {2: 0.9, 4: 0.6, 6: 0.3, 8: 0.4, 10: 0.5, 12: 0.7}


class ScriptedTrainer(Trainer):
    """Evaluates for real, then reports a fixed loss so the best step is known."""

    def evaluation_loop(self, *args, **kwargs):
        output = super().evaluation_loop(*args, **kwargs)
        output.metrics["eval_loss"] = EVAL_LOSS.get(self.state.global_step, 1.0)
        return output


def build_model():
    """A GPT-2 whose output head is tied to its token embedding."""
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=64, n_positions=16, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return GPT2LMHeadModel(config)


def build_trainer(out_dir, model, **overrides):
    tokens = torch.randint(64, (16, 8), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    settings = {
        "max_steps": max(EVAL_LOSS),
        "per_device_train_batch_size": 4,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "logging_steps": 2,
        "metric_for_best_model": "eval_loss",
        "load_best_model_at_end": True,
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
    }
    args = TrainingArguments(output_dir=out_dir, **(settings | overrides))
    return ScriptedTrainer(model=model, args=args, train_dataset=rows, eval_dataset=rows[:4])


def main(out_dir, variant="plain"):
    model = build_model()
    if variant == "sharded":
        model.save_pretrained = partial(model.save_pretrained, max_shard_size="15KB")
    trainer = build_trainer(out_dir, model, save_only_model=variant == "only-model")
    trainer.train()
    # The final bundle lands in the run root, next to the checkpoint directories.
    trainer.save_model()
    trainer.save_state()
    if variant == "assets":
        for name in ("manifest", "gene_vocab", "meta_vocab", "asset_metadata", "training_args"):
            (out_dir / f"{name}.json").write_text("{}")
