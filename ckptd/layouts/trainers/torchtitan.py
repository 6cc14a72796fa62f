"""torchtitan: DCP folders called `step-N`, with the model's tensors at the top level."""

from dataclasses import replace

from ckptd.formats.values import mapping
from ckptd.layouts.layout import Layout
from ckptd.layouts.save import Save
from ckptd.model import Description


def _claims(save: Save) -> bool:
    keys = mapping(save.tree(".metadata")).keys()
    return keys >= {"train_state", "lr_scheduler"} and "" in save.roles[".metadata"].weights


def _refine(save: Save, description: Description) -> Description:
    return replace(description, knows_its_files=True)


LAYOUT = Layout("torchtitan", _claims, _refine, tested=False)
