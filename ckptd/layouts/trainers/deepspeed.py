"""Recognises DeepSpeed: a tag folder with model files and, under ZeRO, an optimizer file for each rank."""

import posixpath
import re
from dataclasses import replace

from ckptd.formats.values import count, dig, mapping, sequence
from ckptd.formats.zero import merge_zero
from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.findings import FindingCode
from ckptd.model.records import CheckpointInfo

_FILE = re.compile(
    r"(?P<folder>.*/)?(?P<precision>bf16_)?(?:zero_pp_rank_(?P<rank>\d{1,6})_)?"
    r"mp_rank_(?P<group>\d{2,4})_(?P<kind>model|optim)_states\.pt"
)
_MOST_RANKS = 100_000


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    """Require the files of every rank, and reassemble the weights if only ZeRO has split them."""
    matches = [match for file in parsed.files if (match := _FILE.fullmatch(file))]
    folder = matches[0]["folder"] or ""
    found = {
        (match["kind"], int(match["group"]), int(match["rank"] or 0)): match
        for match in matches
        if (match["folder"] or "") == folder
    }
    models = sorted(key for key in found if key[0] == "model")
    optimizers = sorted(key for key in found if key[0] == "optim")
    if not models:
        parsed.report(FindingCode.MISSING, f"{folder}*_model_states.pt", "is missing")
        return description
    root = mapping(parsed.tree(found[models[0]][0]))
    is_stage_3 = found[models[0]]["rank"] is not None
    partitions, prefix = None, folder
    if optimizers:
        first = found[optimizers[0]]
        partitions = dig(parsed.tree(first[0]), "optimizer_state_dict", "partition_count")
        prefix += first["precision"] or ""
    counts = [count(each) or 0 for each in sequence(partitions) or [partitions]]
    ranks = min(max(counts) or count(root.get("dp_world_size")) or 1, _MOST_RANKS)
    groups = min(count(root.get("mp_world_size")) or 1, _MOST_RANKS // ranks)
    is_zero = bool(optimizers) or root.get("param_shapes") is not None

    def model_files(group: int) -> list[str]:
        owners = [f"zero_pp_rank_{rank}_" for rank in range(ranks)] if is_stage_3 else [""]
        return [f"{folder}{owner}mp_rank_{group:02d}_model_states.pt" for owner in owners]

    def optimizer_files(group: int) -> list[str]:
        if not is_zero:
            return []
        return [f"{prefix}zero_pp_rank_{rank}_mp_rank_{group:02d}_optim_states.pt" for rank in range(ranks)]

    for group in range(groups):
        parsed.require(*model_files(group), *optimizer_files(group))
    if extra := [match[0] for (_, _, rank), match in found.items() if rank >= ranks and root]:
        parsed.report(FindingCode.MIXED, extra[0], f"is from another save: this one has {ranks} ranks")

    # Only `module` holds whole weights, and under stage 3 even that has only placeholders.
    for key in models:
        if roles := parsed.roles.get(found[key][0]):
            roles.weights = {
                name: each for name, each in roles.weights.items() if name == "module" and not is_stage_3
            }
            roles.loose = {}
    has_layer_files = any(
        posixpath.basename(file).startswith(("layer_", "expp_rank_")) for file in parsed.files
    )
    if (
        any(group > 0 for _, group, _ in found)
        or has_layer_files
        or root.get("ds_autoep_layers")
        or root.get("autoep_layers")
    ):
        parsed.cannot_merge = "one part of a model that is split by tensor, pipeline or expert"
    elif optimizers and root.get("param_shapes") is not None and not parsed.findings:
        trees = [[parsed.tree(file) for file in files] for files in (model_files(0), optimizer_files(0))]
        parsed.assembled, parsed.widened = merge_zero(*trees)
    weight_files: tuple[str, ...] = ()
    if is_stage_3:
        weight_files = tuple(parsed.in_run(file) for file in parsed.roles if file.startswith(folder))
    return replace(
        description,
        has_weights=True,
        resumable=is_zero or description.resumable,
        # Inside another trainer's save, more files may follow.
        knows_its_files=not folder and not has_layer_files,
        weight_files=weight_files,
    )


def _claims(parsed: ParsedCheckpoint) -> bool:
    return any(map(_FILE.fullmatch, parsed.files))


LAYOUT = Layout(
    "deepspeed",
    _claims,
    _refine,
    is_storage=True,
    inner_folders=("global_step",),
    model_files=("*_states.pt",),
)
