"""Recognises what DeepSpeed's `ds_to_universal` writes: `zero/` with a folder for each parameter."""

import re

from ckptd.formats.roles import Roles
from ckptd.formats.tensors import Tensor
from ckptd.formats.values import count, dig, mapping, sequence
from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.findings import FindingCode
from ckptd.model.records import CheckpointInfo
from ckptd.model.structs import replace

_PARAMETER_FILE = re.compile(r"(?P<folder>.*/)?zero/(?P<name>[^/]+)/(?P<kind>fp32|exp_avg|exp_avg_sq)\.pt")
_MOST_RANKS = 100_000


def universal_folders(parsed: ParsedCheckpoint) -> tuple[str, ...]:
    """Return the folders that hold a conversion, each with its last slash. The save's own is ""."""
    matches = filter(None, map(_PARAMETER_FILE.fullmatch, parsed.files))
    return tuple(sorted({match["folder"] or "" for match in matches}))


def _claims(parsed: ParsedCheckpoint) -> bool:
    return bool(universal_folders(parsed))


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    folders = universal_folders(parsed)
    in_conversions = [file for file in parsed.roles if file.startswith(folders)]
    for file in in_conversions:
        parsed.roles[file] = Roles()
    if any(not file.startswith(folders) for file in parsed.find("*mp_rank_*_states.pt")):
        # It lies in the save that it was made from. Counted as a part of that, it would make the next save
        # seem to have lost tensors.
        return description
    for folder in folders:
        _require_files(parsed, folder)
    for match in filter(None, map(_PARAMETER_FILE.fullmatch, in_conversions)):
        tree, roles = parsed.tree(match[0]), parsed.roles[match[0]]
        tensor = tree if isinstance(tree, Tensor) else dig(tree, "param")
        if isinstance(tensor, Tensor) and match["kind"] == "fp32":
            roles.weights["module"] = {match["name"]: tensor}
        elif isinstance(tensor, Tensor):
            roles.moments[f"{match['name']}.{match['kind']}"] = tensor
    parsed.cannot_merge = "a parameter of a universal checkpoint"
    return replace(description, resumable=True, knows_its_files=not folders[0], is_conversion=True)


def _require_files(parsed: ParsedCheckpoint, folder: str) -> None:
    """The converter ends by copying the model files of the save that it has read."""
    parsed.require(f"{folder}zero/optimizer_state.pt")
    models = sorted(file for file in parsed.find("*mp_rank_*_model_states.pt") if file.startswith(folder))
    if not models:
        parsed.report(FindingCode.MISSING, f"{folder}*_model_states.pt", "is missing")
        return
    root = mapping(parsed.tree(models[0]))
    if f"{folder}zero_pp_rank_" in models[0]:
        ranks = min(count(root.get("dp_world_size")) or 1, _MOST_RANKS)
        parsed.require(*(f"{folder}zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(ranks)))
    # Pipelines and experts give their parameters other names than the model file has.
    if root.get("module") is not None and not (root.get("ds_autoep_layers") or root.get("autoep_layers")):
        names = (name for group in sequence(root.get("param_shapes")) for name in mapping(group))
        parsed.require(*(f"{folder}zero/{name}/fp32.pt" for name in names if type(name) is str))


LAYOUT = Layout(
    "deepspeed-universal", _claims, _refine, tested=False, is_storage=True, pointers=("latest_universal",)
)
