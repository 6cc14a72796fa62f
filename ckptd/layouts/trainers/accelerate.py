"""Accelerate's `save_state`. It has no end marker, and its automatic names count saves, not steps."""

import re
from dataclasses import replace

from ckptd.layouts.layout import Layout
from ckptd.layouts.names import is_temporary
from ckptd.layouts.save import Save
from ckptd.model import Candidate, Description

_MODEL_FILE = re.compile(r"model(_\d+)?\.safetensors|pytorch_model(_\w+)?(\.bin|/.*)")
_OWN_FILE = re.compile(r"random_states_\d+\.pkl|optimizer\.bin")
LAST_FILE = "random_states_0.pkl"


def _is_named_automatically(candidate: Candidate) -> bool:
    """Also true of a save that has got no further than its weights."""
    if candidate.run.name != "checkpoints" or not re.fullmatch(r"checkpoint_\d+", candidate.entries[0]):
        return False
    files = [member.name.partition("/")[2] for member in candidate.members if not is_temporary(member.name)]
    return any(map(_OWN_FILE.fullmatch, files)) or all(map(_MODEL_FILE.fullmatch, files))


def has_its_files(save: Save) -> bool:
    return any(map(_OWN_FILE.fullmatch, save.files))


def _claims(save: Save) -> bool:
    return has_its_files(save) or (
        _is_named_automatically(save.candidate) and save.candidate.name.number == 0
    )


def _refine(save: Save, description: Description) -> Description:
    counts_saves = _is_named_automatically(save.candidate)
    return replace(description, name_counts_saves=counts_saves, usual_files=(LAST_FILE,))


LAYOUT = Layout("accelerate", _claims, _refine, precedence=4, wants_no_neighbours=_is_named_automatically)
