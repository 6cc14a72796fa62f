"""Recognises Accelerate's `save_state`. It has no end marker, and its automatic names count saves."""

import re

from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.files import Candidate
from ckptd.model.records import CheckpointInfo
from ckptd.model.structs import replace
from ckptd.names.kinds import is_temporary

_MODEL_FILE = re.compile(r"model(_\d+)?\.safetensors|pytorch_model(_\w+)?(\.bin|/.*)")
_OWN_FILE = re.compile(r"random_states_\d+\.pkl|optimizer\.bin")
LAST_FILE = "random_states_0.pkl"


def _is_named_automatically(candidate: Candidate) -> bool:
    """Return True if Accelerate named this checkpoint, even if only its weights are written so far."""
    if candidate.run.name != "checkpoints" or not re.fullmatch(r"checkpoint_\d+", candidate.entries[0]):
        return False
    files = [member.name.partition("/")[2] for member in candidate.members if not is_temporary(member.name)]
    return any(map(_OWN_FILE.fullmatch, files)) or all(map(_MODEL_FILE.fullmatch, files))


def has_its_files(parsed: ParsedCheckpoint) -> bool:
    """Return True if the checkpoint has a file that only Accelerate writes."""
    return any(map(_OWN_FILE.fullmatch, parsed.files))


def _claims(parsed: ParsedCheckpoint) -> bool:
    return has_its_files(parsed) or (
        _is_named_automatically(parsed.candidate) and parsed.candidate.name.number == 0
    )


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    counts_saves = _is_named_automatically(parsed.candidate)
    # The example scripts of diffusers and transformers name their saves themselves, and push their folder.
    return replace(
        description,
        name_counts_saves=counts_saves,
        usual_files=(LAST_FILE,),
        may_publish_all=not counts_saves,
    )


LAYOUT = Layout("accelerate", _claims, _refine, needs_state_outside=_is_named_automatically)
