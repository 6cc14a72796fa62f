"""Tiny Trainer run with a LoRA adapter: six checkpoints, eval_loss lowest at step 6."""

from peft import LoraConfig, get_peft_model

from runs.hf_trainer import build_model, build_trainer


def build_lora_model():
    config = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(build_model(), config)


def main(out_dir):
    trainer = build_trainer(out_dir, build_lora_model())
    trainer.train()
    trainer.save_model()
