"""Ray Train: folders of the user's own files, listed in a snapshot that fails a restart if one is gone."""

import json
import re
from dataclasses import replace
from pathlib import Path

from ckptd.formats import limits
from ckptd.formats.values import mapping, sequence
from ckptd.layouts.generic import scores_in
from ckptd.layouts.layout import Layout, Register
from ckptd.layouts.names import DEFAULT_SERIES, Parsed
from ckptd.layouts.save import Save
from ckptd.model import Description, Naming, SaveName

_SNAPSHOT = "checkpoint_manager_snapshot.json"
_DATED = re.compile(r"checkpoint_(\d{4})-(\d\d)-(\d\d)_(\d\d)-(\d\d)-(\d\d)\.(\d{4})\d\d")
_WHY = "Ray Train fails to restart if a checkpoint that it lists is gone; use its num_to_keep"


def _parse_name(entry: str, is_folder: bool) -> Parsed | None:
    match = _DATED.fullmatch(entry) if is_folder else None
    name = SaveName(DEFAULT_SERIES, Naming.STEPPED, number=int("".join(match.groups()))) if match else None
    return Parsed(name, entry, frozenset()) if name else None


def _register(run: Path, files: set[str]) -> Register | None:
    if _SNAPSHOT not in files:
        # Its first version keeps the list in a pickle further up.
        return (
            Register(_WHY)
            if ".validate_storage_marker" in files or {"params.json", "result.json"} <= files
            else None
        )
    try:
        with (run / _SNAPSHOT).open("rb") as file:
            snapshot = json.loads(file.read(limits.JSON_BYTES))
        results = [
            *sequence(snapshot["checkpoint_results"]),
            *sequence(snapshot.get("pending_training_results")),
        ]
        return Register(
            _WHY, {str(each["checkpoint_dir_name"]): scores_in(mapping(each["metrics"])) for each in results}
        )
    except (OSError, ValueError, KeyError, TypeError, RecursionError):  # it is rewritten in place
        return Register(_WHY)


def _claims(save: Save) -> bool:
    run = save.candidate.run
    signs = (run / _SNAPSHOT, run / ".validate_storage_marker", run.parent / ".validate_storage_marker")
    return save.candidate.is_folder and any(sign.exists() for sign in signs)


def _refine(save: Save, description: Description) -> Description:
    is_opaque = not any(roles.weights for roles in save.roles.values())
    return replace(
        description,
        has_weights=bool(save.files),
        resumable=True,
        name_counts_saves=True,
        is_opaque=is_opaque,
        weight_files=tuple(map(save.in_run, save.files)) if is_opaque else (),
    )


LAYOUT = Layout("ray-train", _claims, _refine, precedence=40, parse_name=_parse_name, register=_register)
