"""The run of hf_trainer.py under FSDP, on two ranks.

The variants are FSDP's version, and "sharded" or "full" for its state dict.
"""

import contextlib
import os

import torch
from accelerate import DistributedType, PartialState
from support.processes import on_ranks
from support.trainers import report_restored
from torch.distributed.fsdp._flat_param import FlatParamHandle
from transformers import TrainerCallback

from runs.hf_trainer import build_model, build_trainer


def allow_fsdp_on_the_cpu():
    """Accelerate turns FSDP on only for ranks on a GPU, though torch's FSDP runs on a CPU too."""
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": "2"}
    PartialState._reset_state()
    state = PartialState(cpu=True)
    state.distributed_type, state.device = DistributedType.MULTI_GPU, torch.device("cpu")
    PartialState._reset_state = staticmethod(lambda: None)
    # FSDP 1 frees the weights after it has moved them to the CPU, even if that is where they were.
    FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()


def trainer_of(out_dir, version, kind):
    allow_fsdp_on_the_cpu()
    config = {"version": int(version), "state_dict_type": f"{kind.upper()}_STATE_DICT"}
    if version == "1":
        config |= {"sync_module_states": False, "cpu_ram_efficient_loading": False}
    settings = {"fsdp": True, "fsdp_config": config, "load_best_model_at_end": False, "use_cpu": False}
    return build_trainer(out_dir, build_model(), **settings)


def train(out_dir, version, kind):
    trainer_of(out_dir, version, kind).train()


def load(out_dir, save, report, version, kind):
    trainer = trainer_of(out_dir, version, kind)

    class Noting(TrainerCallback):
        def on_train_begin(self, args, state, control, **others):
            report_restored(report, state.global_step, trainer.accelerator.get_state_dict(trainer.model))

    trainer.add_callback(Noting())
    trainer.train(str(save))


def main(out_dir, version="2", kind="sharded"):
    on_ranks(2, train, out_dir, version, kind)


def restore(out_dir, save, report, version="2", kind="sharded"):
    on_ranks(2, load, out_dir, save, report, version, kind)
