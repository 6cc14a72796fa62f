"""A home-made layout: an EMA export, `training_state.pt`, and `metadata.json` to mark the end."""

import json
from pathlib import Path

from ckptd.formats.small import read_json_text
from ckptd.formats.values import dig, mapping
from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.files import TrainerIndex
from ckptd.model.records import CheckpointInfo
from ckptd.model.structs import replace

_INDEX = "checkpoint_index.json"


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    return replace(description, usual_files=("training_state.pt", "metadata.json"))


def _claims(parsed: ParsedCheckpoint) -> bool:
    return bool(parsed.find("controlnet_ema/*")) and not parsed.find(
        "random_states_*", "optimizer.bin", "controlnet/*"
    )


def _trainer_index(run: Path, files: set[str]) -> TrainerIndex | None:
    if _INDEX not in files:
        return None
    try:
        entries = mapping(dig(json.loads(read_json_text(run / _INDEX)), "checkpoints"))
    except (OSError, ValueError, RecursionError):  # it is rewritten in place
        return TrainerIndex(best=None)
    return TrainerIndex(best=tuple(name for name, entry in entries.items() if dig(entry, "is_best")))


LAYOUT = Layout("indexed-folder", _claims, _refine, trainer_index=_trainer_index)
