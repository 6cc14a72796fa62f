"""A home-made layout: an EMA export, `training_state.pt`, and `metadata.json` to mark the end."""

from dataclasses import replace

from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.records import CheckpointInfo


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    return replace(description, usual_files=("training_state.pt", "metadata.json"))


def _claims(parsed: ParsedCheckpoint) -> bool:
    return bool(parsed.find("controlnet_ema/*")) and not parsed.find(
        "random_states_*", "optimizer.bin", "controlnet/*"
    )


LAYOUT = Layout("indexed-folder", _claims, _refine)
