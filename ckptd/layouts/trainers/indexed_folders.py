"""A home-made layout: an EMA export, `training_state.pt`, and `metadata.json` to mark the end."""

from dataclasses import replace

from ckptd.layouts.layout import Layout
from ckptd.layouts.save import Save
from ckptd.model import Description


def _refine(save: Save, description: Description) -> Description:
    return replace(description, usual_files=("training_state.pt", "metadata.json"))


def _claims(save: Save) -> bool:
    return bool(save.find("controlnet_ema/*")) and not save.find(
        "random_states_*", "optimizer.bin", "controlnet/*"
    )


LAYOUT = Layout("indexed-folder", _claims, _refine, precedence=6)
