"""The diffusers training examples: a folder for each model, then Accelerate's state files."""

from dataclasses import replace

from ckptd.layouts.layout import Layout
from ckptd.layouts.names import is_tensor_file
from ckptd.layouts.save import Save
from ckptd.layouts.trainers.accelerate import LAST_FILE, has_its_files
from ckptd.model import Description


def _claims(save: Save) -> bool:
    models = save.find("*/diffusion_pytorch_model*", "pytorch_lora_weights.safetensors")
    is_half_done = save.candidate.entries[0].startswith("checkpoint-") and set(models) >= set(
        filter(is_tensor_file, save.files)
    )
    return bool(models) and (has_its_files(save) or is_half_done)


def _refine(save: Save, description: Description) -> Description:
    return replace(description, usual_files=(LAST_FILE,))


LAYOUT = Layout("diffusers", _claims, _refine, precedence=5)
