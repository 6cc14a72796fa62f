"""What each script in `runs` writes, and how its own library reads that. None of it asks ckptd."""

import json
from collections.abc import Callable
from copy import deepcopy
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import torch
from safetensors.torch import load_file


def in_file(name="", key=None):
    """A reader of the weights in the file `name` of a save, or in the save itself."""

    def read(save):
        if name.endswith(".safetensors"):
            return load_file(save / name)
        state = torch.load(save / name, weights_only=False)
        return state[key] if key else state

    return read


def as_gpt2(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def as_lora(folder):
    from peft import PeftModel
    from runs.hf_trainer import build_model

    return PeftModel.from_pretrained(build_model(), folder).state_dict()


def as_regressor(folder):
    from runs.lightning_run import Regressor

    module = Regressor()
    module.load_state_dict(load_file(folder / "model.safetensors"))
    return module.state_dict()


def as_unet(folder):
    from diffusers import UNet2DModel

    return UNet2DModel.from_pretrained(folder).state_dict()


def ready(model):
    """Loaders map weights at their offsets in the file, and some processors round by alignment."""
    return deepcopy(model).eval()


def gpt2_outputs(folder):
    from transformers import AutoModelForCausalLM

    return ready(AutoModelForCausalLM.from_pretrained(folder))(torch.tensor([[1, 2, 3]])).logits


def lora_outputs(folder):
    from peft import PeftModel
    from runs.hf_trainer import build_model

    return ready(PeftModel.from_pretrained(build_model(), folder))(torch.tensor([[1, 2, 3]])).logits


def regressor_outputs(path):
    from runs.lightning_run import Regressor

    if path.is_file():
        module = Regressor.load_from_checkpoint(path)
    else:
        module = Regressor(**json.loads((path / "config.json").read_text()))
        module.load_state_dict(load_file(path / "model.safetensors"))
    return module.model(torch.ones(1, 8))


def unet_outputs(folder):
    from diffusers import UNet2DModel

    model = ready(UNet2DModel.from_pretrained(folder / "unet" if (folder / "unet").exists() else folder))
    side = model.config.sample_size
    return model(torch.ones(1, model.config.in_channels, side, side), 1).sample


def by_torchs_converter(save):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with NamedTemporaryFile() as whole:
        dcp_to_torch_save(save, whole.name)
        return torch.load(whole.name)["model"]


class Trainer(NamedTuple):
    folder: str  # where the saves lie
    names: list  # of its six saves, of which the third is the best
    steps: list
    metric: str | None
    torn: str  # the file in which it is killed; {} stands for the save
    read_save: Callable
    load_export: Callable = in_file("model.safetensors")
    resumable: bool = True
    flags: tuple = ()  # what tells its series from another in the same run
    outputs: Callable | None = None  # loads a save or an export with the library's loader, and runs it


TENS, ONES = [10, 20, 30, 40, 50, 60], [1, 2, 3, 4, 5, 6]


def named(pattern, steps):
    return [pattern.format(step) for step in steps], steps


def lightning(pattern, folder="lightning_logs/version_0/checkpoints", resumable=True):
    steps, losses = [4, 8, 12, 16, 20, 24], [0.9, 0.6, 0.3, 0.4, 0.5, 0.7]
    names = [pattern.format(epoch, steps[epoch], losses[epoch]) for epoch in range(6)]
    read_save = in_file(key="state_dict")
    return Trainer(
        folder, names, steps, "val_loss:min", "{}", read_save, as_regressor, resumable, (), regressor_outputs
    )


HF = Trainer(
    ".", *named("checkpoint-{}", [2, 4, 6, 8, 10, 12]), "eval_loss:min", "{}/optimizer.pt", as_gpt2, as_gpt2
)._replace(outputs=gpt2_outputs)
DCP = Trainer(".", *named("step-{}", TENS), "val_loss:min", "{}/__0_0.distcp", by_torchs_converter)
SCORED = "epoch={}-step={}-val_loss={:.2f}.ckpt"
TRAINERS = {
    "hf_trainer plain": HF,
    "hf_trainer sharded": HF._replace(torn="{}/model-00002-of-00003.safetensors"),
    "hf_trainer only-model": HF._replace(torn="{}/trainer_state.json", resumable=False),
    "hf_peft": HF._replace(read_save=as_lora, load_export=as_lora, outputs=lora_outputs),
    "lightning_run metric": lightning(SCORED),
    "lightning_run link": lightning(SCORED),
    "lightning_run default": lightning("epoch={}-step={}.ckpt"),
    "lightning_run weights-only": lightning(SCORED, resumable=False),
    "lightning_samples": lightning("sample-epoch={}-step={}.ckpt", "checkpoints", resumable=False),
    "accelerate_state": Trainer(
        "checkpoints",
        [f"checkpoint_{number}" for number in range(6)],
        TENS,
        "val_loss:min",
        "{}/optimizer.bin",
        in_file("model.safetensors"),
    ),
    "diffusers_unet": Trainer(
        ".",
        *named("checkpoint-{}", ONES),
        None,
        "{}/optimizer.bin",
        lambda save: as_unet(save / "unet"),
        as_unet,
        outputs=unet_outputs,
    ),
    "timm_saver": Trainer(
        ".",
        [f"checkpoint-{epoch}.pth.tar" for epoch in range(6)],
        [None] * 6,
        "top1:max",
        "tmp.pth.tar",
        in_file(key="state_dict"),
    ),
    "dcp_ranks sync": DCP,
    "dcp_ranks async": DCP._replace(torn="{}/.metadata.tmp"),
    "dcp_ranks hf": DCP._replace(
        metric=None,
        torn="{}/model-00001-of-00001.safetensors",
        read_save=in_file("model-00001-of-00001.safetensors"),
        resumable=False,
    ),
    "deepspeed_ranks 2": Trainer(
        ".",
        *named("global_step{}", ONES),
        "val_loss:min",
        "{}/zero_pp_rank_0_mp_rank_00_optim_states.pt",
        in_file("mp_rank_00_model_states.pt", "module"),
    ),
    "deepspeed_ranks trainer": HF._replace(torn="{}/global_step*/zero_pp_rank_0_mp_rank_00_optim_states.pt"),
    "ckptd_loop": Trainer(
        ".",
        *named("step-{:08d}", TENS),
        "val_loss:min",
        ".ckptd.saving/optimizer.pt",
        in_file("model.safetensors"),
    ),
    "flat_files": Trainer(
        ".", *named("checkpoint_step_{:08d}.pt", TENS), "val_loss:min", "{}.tmp", in_file(key="model_state")
    ),
    "controlnet_dirs": Trainer(
        ".",
        *named("checkpoint-{}", TENS),
        "loss:min",
        "{}/training_state.pt",
        in_file("training_state.pt", "controlnet"),
    ),
    "step_dirs": Trainer(
        "results/2025_01_15_09_30_00/dynamics/checkpoints",
        *named("dynamics_step_{}", [0, 5, 10, 15, 20, 25]),
        None,
        "{}/optim_state_dict.pt",
        in_file("model_state_dict.pt"),
        flags=("--series", "dynamics"),
    ),
}


def report_restored(report, step, weights):
    """Note what a library has loaded from a save. Every rank must call this, since it gathers the shards."""
    whole = {name: getattr(weight, "full_tensor", weight.clone)().cpu() for name, weight in weights.items()}
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        torch.save({"step": step, "weights": whole}, report)
