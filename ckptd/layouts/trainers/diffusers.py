"""Recognises the diffusers training examples: a folder for each model, then Accelerate's state files."""

from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.trainers.accelerate import LAST_FILE, has_its_files
from ckptd.model.records import CheckpointInfo
from ckptd.model.structs import replace
from ckptd.names.kinds import is_tensor_file


def _claims(parsed: ParsedCheckpoint) -> bool:
    models = parsed.find("*/diffusion_pytorch_model*", "pytorch_lora_weights.safetensors")
    has_only_models = set(filter(is_tensor_file, parsed.files)) <= set(models)
    is_half_done = has_only_models and parsed.name.startswith("checkpoint-")
    return bool(models) and (has_its_files(parsed) or is_half_done)


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    return replace(description, usual_files=(LAST_FILE,), may_publish_all=True)


LAYOUT = Layout(
    "diffusers", _claims, _refine, weight_stems=("diffusion_pytorch_model", "pytorch_lora_weights")
)
