"""Recognises folders of `model_state_dict.pt`, `optim_state_dict.pt` and, written last, `state.pt`."""

from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.records import CheckpointInfo
from ckptd.model.structs import replace

_FILES = ("model_state_dict.pt", "optim_state_dict.pt", "state.pt")


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    return replace(description, usual_files=_FILES)


LAYOUT = Layout(
    "step-folder", lambda parsed: parsed.candidate.is_folder and _FILES[0] in parsed.files, _refine
)
