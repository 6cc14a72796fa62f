"""Holds one module for each trainer. Each defines `LAYOUT`; see `ckptd.layouts.layout.Layout`."""

# Where two layouts claim a checkpoint, the earlier one wins.
MODULES = (
    "ckptd_torch",
    "ray_train",
    "orbax",
    "hf_trainer",
    "nemo",
    "lightning",
    "verl",
    "megatron",
    "indexed_folders",
    "diffusers",
    "accelerate",
    "dcp",
    "deepspeed_universal",
    "deepspeed",
    "fairseq",
    "nanogpt",
    "step_folders",
    "timm",
    "torchtitan",
    "ultralytics",
)
