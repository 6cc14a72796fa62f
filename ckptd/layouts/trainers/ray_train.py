"""Recognises Ray Train: folders of the user's own files, which Ray lists and needs in order to restart."""

import json
import re
from pathlib import Path

from ckptd.formats.small import read_json_text
from ckptd.formats.values import mapping, sequence
from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.saved_scores import scores_in
from ckptd.model.files import TrainerIndex
from ckptd.model.records import CheckpointInfo
from ckptd.model.structs import replace

_SNAPSHOT = "checkpoint_manager_snapshot.json"
_DATED = re.compile(r"checkpoint_(\d{4})-(\d\d)-(\d\d)_(\d\d)-(\d\d)-(\d\d)\.(\d{4})\d\d")
_READ_ONLY_REASON = "Ray Train fails to restart if a checkpoint that it lists is gone; use its num_to_keep"


def _usual_spelling(entry: str, is_folder: bool) -> str | None:
    """Spell the date in a folder's name as a number that counts saves."""
    match = _DATED.fullmatch(entry) if is_folder else None
    return f"checkpoint_{''.join(match.groups())}" if match else None


def _trainer_index(run: Path, files: set[str]) -> TrainerIndex | None:
    """Return Ray's list of the run's checkpoints, or None if the run is not Ray Train's."""
    if _SNAPSHOT not in files:
        # Ray Train V1 keeps the list in a pickle in a parent folder, which is not read.
        if ".validate_storage_marker" in files or {"params.json", "result.json"} <= files:
            return TrainerIndex(_READ_ONLY_REASON)
        return None
    try:
        snapshot = json.loads(read_json_text(run / _SNAPSHOT))
        results = [
            *sequence(snapshot["checkpoint_results"]),
            *sequence(snapshot.get("pending_training_results")),
        ]
        return TrainerIndex(
            _READ_ONLY_REASON,
            {str(result["checkpoint_dir_name"]): scores_in(mapping(result["metrics"])) for result in results},
        )
    except (OSError, ValueError, KeyError, TypeError, RecursionError):  # it is rewritten in place
        return TrainerIndex(_READ_ONLY_REASON)


def _claims(parsed: ParsedCheckpoint) -> bool:
    run = parsed.candidate.run
    marker_files = (
        run / _SNAPSHOT,
        run / ".validate_storage_marker",
        run.parent / ".validate_storage_marker",
    )
    return parsed.candidate.is_folder and any(file.exists() for file in marker_files)


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    is_opaque = not any(roles.weights for roles in parsed.roles.values())
    return replace(
        description,
        has_weights=bool(parsed.files),
        resumable=True,
        name_counts_saves=True,
        is_opaque=is_opaque,
        weight_files=tuple(map(parsed.in_run, parsed.files)) if is_opaque else (),
    )


LAYOUT = Layout("ray-train", _claims, _refine, usual_spelling=_usual_spelling, trainer_index=_trainer_index)
