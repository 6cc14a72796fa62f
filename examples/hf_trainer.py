"""A Hugging Face Trainer script that knows nothing of ckptd.

ckptd exec RUN --resume-flag=--resume_from_checkpoint -- python hf_trainer.py RUN
"""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("run")
parser.add_argument("--resume_from_checkpoint")
options = parser.parse_args()

torch.manual_seed(0)
config = GPT2Config(
    vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (32, 8))]
arguments = TrainingArguments(
    options.run,
    max_steps=6,
    save_steps=2,
    per_device_train_batch_size=4,
    report_to=[],
    disable_tqdm=True,
    use_cpu=True,
)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows)
trainer.train(resume_from_checkpoint=options.resume_from_checkpoint)
trainer.save_model()
