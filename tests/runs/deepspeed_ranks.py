"""DeepSpeed on its CPU back end: global_step1 to global_step6, with val_loss lowest at step 3.

The variant is the ZeRO stage, or "trainer" for the run of hf_trainer.py under stage 2.
"""

import os
import sys

import torch
from support.processes import on_ranks

VAL_LOSS = [0.9, 0.6, 0.3, 0.4, 0.5, 0.7]


def on_the_cpu():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    import deepspeed.comm.torch

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: (
        None
    )  # a faster all-reduce, which takes minutes to compile
    return deepspeed


def engine_of(stage, dtype, **settings):
    deepspeed = on_the_cpu()

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(7, 7), torch.nn.Linear(7, 7), torch.nn.Linear(7, 5), torch.nn.Linear(5, 3)
    )
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    model.register_buffer("table", torch.randn(3))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trainable if (p.ndim > 1) == is_matrix]} for is_matrix in (True, False)]
    zero = {
        "stage": stage,
        "stage3_param_persistence_threshold": 0,
        "reduce_bucket_size": 1000,
        "allgather_bucket_size": 1000,
    }
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": zero,
        "bf16": {"enabled": dtype is torch.bfloat16},
    }
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config | settings)[0]


def train(out_dir, stage):
    engine = engine_of(stage, torch.float32)
    for loss in VAL_LOSS:
        engine.backward(engine(torch.randn(2, 7)).square().mean())
        engine.step()
        engine.save_checkpoint(out_dir, client_state={"val_loss": loss})


def train_with_trainer(out_dir, steps, stage=2, overrides=None):
    on_the_cpu()
    from runs.hf_trainer import build_model, build_trainer

    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero}
    settings = {
        "deepspeed": config,
        "max_steps": steps,
        "load_best_model_at_end": False,
        "use_cpu": False,
        "ddp_backend": "gloo",
    }
    build_trainer(out_dir, build_model(), **(settings | (overrides or {}))).train()


def main(out_dir, variant):
    if variant == "trainer":
        on_ranks(1, train_with_trainer, out_dir, 12)
    else:
        on_ranks(2, train, out_dir, int(variant))
