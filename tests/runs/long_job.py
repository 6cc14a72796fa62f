"""Two jobs that know nothing of ckptd, and take some seconds: a Trainer, and two ranks that save with DCP.

python -m runs.long_job trainer|each-node|dcp RUN WEIGHTS [--faults] [--resume_from_checkpoint PATH]

Either can also be started by torchrun. `each-node` is the Trainer with `save_on_each_node`.
"""

import argparse
import math
import os
import signal
import sys
import time
from pathlib import Path

import torch

STEPS, SAVE_STEPS = 70, 10


def trainer(options):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=512, n_positions=64, n_embd=256, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(512, (200, 64))]
    arguments = TrainingArguments(
        options.run, max_steps=STEPS, save_steps=SAVE_STEPS, report_to=[], disable_tqdm=True, use_cpu=True
    )
    arguments.save_on_each_node = options.kind == "each-node"
    job = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows)
    if options.faults:
        inject_faults(job, Path(options.run))
    job.train(resume_from_checkpoint=options.resume_from_checkpoint)
    if job.is_world_process_zero():
        torch.save(job.model.state_dict(), options.weights)


def inject_faults(job, run):
    """Once each: a SIGKILL in the middle of a save, a hang, and a NaN in the weights."""
    from transformers import TrainerCallback

    def is_due(fault, step):
        done = run.with_name(f"{fault}.done")
        return job.state.global_step == step and not done.exists() and not done.touch()

    class Faults(TrainerCallback):
        def on_step_end(self, *_, **__):
            if is_due("hang", 35):
                time.sleep(3600)
            if is_due("nan", 45):
                next(job.model.parameters()).data.fill_(math.nan)

    def save_or_die(*arguments, save=job._save_rng_state):
        if is_due("crash", 20):
            os.kill(os.getpid(), signal.SIGKILL)
        save(*arguments)

    job.add_callback(Faults())
    job._save_rng_state = save_or_die


def dcp_rank(options):
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1024))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def state_at(step):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    state = state_at(0)
    if options.resume_from_checkpoint:
        dcp.load(state, checkpoint_id=options.resume_from_checkpoint)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for step in range(state["step"] + 1, STEPS + 1):
        batch = torch.randn(8, 1024, generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.07)  # as if the model were larger
        if step % SAVE_STEPS == 0:
            dcp.save(state_at(step), checkpoint_id=f"{options.run}/checkpoint-{step}")
    whole = {name: weight.full_tensor() for name, weight in model.state_dict().items()}
    if dist.get_rank() == 0:
        torch.save(whole, options.weights)


if __name__ == "__main__":
    from support.processes import on_ranks

    parser = argparse.ArgumentParser()
    for name in ("kind", "run", "weights", "--resume_from_checkpoint"):
        parser.add_argument(name)
    parser.add_argument("--faults", action="store_true")
    given = parser.parse_args()
    if given.kind != "dcp":
        trainer(given)
    elif "TORCHELASTIC_RUN_ID" in os.environ:
        torch.distributed.init_process_group("gloo")
        dcp_rank(given)
    else:
        on_ranks(2, dcp_rank, given)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # On a busy machine, a thread of gloo's can abort the process while Python shuts down.
        torch.distributed.barrier()
        sys.stdout.flush()
        os._exit(0)
