"""Recognises torchtitan: DCP folders called `step-N`, with the model's tensors at the top level."""

from ckptd.formats.values import mapping
from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.records import CheckpointInfo
from ckptd.model.structs import replace


def _claims(parsed: ParsedCheckpoint) -> bool:
    keys = mapping(parsed.tree(".metadata")).keys()
    return keys >= {"train_state", "lr_scheduler"} and "" in parsed.roles[".metadata"].weights


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    return replace(description, knows_its_files=True)


LAYOUT = Layout("torchtitan", _claims, _refine)
