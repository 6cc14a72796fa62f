"""A home-made layout: `model_state_dict.pt`, `optim_state_dict.pt`, and `state.pt` to mark the end."""

from dataclasses import replace

from ckptd.layouts.layout import Layout
from ckptd.layouts.save import Save
from ckptd.model import Description

_FILES = ("model_state_dict.pt", "optim_state_dict.pt", "state.pt")


def _refine(save: Save, description: Description) -> Description:
    return replace(description, usual_files=_FILES)


LAYOUT = Layout("step-folder", lambda save: save.candidate.is_folder and _FILES[0] in save.files, _refine)
