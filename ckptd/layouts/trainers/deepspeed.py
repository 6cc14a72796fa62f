"""Recognises DeepSpeed: a tag folder with model files and, under ZeRO, an optimizer file for each rank."""

import posixpath
import re
from collections import defaultdict

from ckptd.formats.tensors import Tensor
from ckptd.formats.values import count, dig, mapping, sequence
from ckptd.formats.zero import merge_zero, share_of_a_rank, without_padding
from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.trainers.deepspeed_universal import universal_folders
from ckptd.model.findings import FindingCode
from ckptd.model.records import CheckpointInfo
from ckptd.model.structs import replace

_FILE = re.compile(
    r"(?P<folder>.*/)?(?P<precision>bf16_)?(?:zero_pp_rank_(?P<rank>\d{1,6})_)?"
    r"mp_rank_(?P<group>\d{2,4})_(?P<kind>model|optim)_states\.pt"
)
_MOST_RANKS = 100_000


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    """Require the files of every rank, and reassemble the weights if only ZeRO has split them."""
    matches = _rank_files(parsed)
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
    is_on_each_node = dig(root, "ds_config", "checkpoint", "use_node_local_storage") is True
    parsed.has_first_rank = models[0] == ("model", 0, 0) and not is_on_each_node
    partitions, prefix = None, folder
    if optimizers:
        first = found[optimizers[0]]
        partitions = dig(parsed.tree(first[0]), "optimizer_state_dict", "partition_count")
        prefix += first["precision"] or ""
    counts = [count(stated) or 0 for stated in sequence(partitions) or [partitions]]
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

    if is_stage_3 and not parsed.findings:
        for group in range(groups):
            _check_stage_3(parsed, model_files(group), optimizer_files(group), folder, groups)

    # Only `module` holds whole weights, and under stage 3 even that has only placeholders.
    for key in models:
        if roles := parsed.roles.get(found[key][0]):
            roles.weights = {
                name: tensors
                for name, tensors in roles.weights.items()
                if name == "module" and not is_stage_3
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


def _rank_files(parsed: ParsedCheckpoint) -> list[re.Match[str]]:
    """Match the files of the ranks. A universal checkpoint has only copies of some of them."""
    conversions = universal_folders(parsed)
    matches = filter(None, map(_FILE.fullmatch, parsed.files))
    return [match for match in matches if (match["folder"] or "") not in conversions]


def _check_stage_3(
    parsed: ParsedCheckpoint, model_files: list[str], optimizer_files: list[str], folder: str, groups: int
) -> None:
    """Deal with the padding and the offloaded tensors of each rank in one model-parallel group."""
    ranks = len(optimizer_files)
    for rank, file in enumerate(optimizer_files):
        model = parsed.tree(model_files[rank])
        _skip_padding(parsed, model, file, rank, ranks)
        # The folders are numbered across all groups, so only with one is it known whose each is.
        if groups == 1:
            _require_offloaded(parsed, model, file, f"{folder}offloaded_tensors/rank{rank:02d}", ranks)
        elif rank == 0 and _offloaded_tensors(parsed.tree(file)):
            _require_offload_folders(parsed, folder, ranks * groups)


def _skip_padding(parsed: ParsedCheckpoint, model: object, file: str, rank: int, ranks: int) -> None:
    """Leave the padding out of the scan for NaN, since it may hold any bits."""
    if roles := parsed.roles.get(file):
        unpadded = without_padding(model, parsed.tree(file), rank, ranks)
        for name, tensor in roles.moments.items():
            if isinstance(tensor, Tensor) and tensor in unpadded:
                roles.moments[name] = unpadded[tensor]


def _offloaded_tensors(optimizer: object) -> int:
    """Count a rank's tensors that lie in files of their own. Its optimizer file has empty ones for them."""
    if dig(optimizer, "ds_config", "zero_optimization", "offload_optimizer", "device") != "nvme":
        return 0
    states = mapping(dig(optimizer, "optimizer_state_dict", "optimizer_state_dict", "state"))
    flats = sequence(dig(optimizer, "optimizer_state_dict", "fp32_flat_groups"))
    tensors = [*flats, *(value for state in states.values() for value in mapping(state).values())]
    return sum(isinstance(tensor, Tensor) and tensor.shape == (0,) for tensor in tensors)


def _require_offloaded(parsed: ParsedCheckpoint, model: object, file: str, folder: str, ranks: int) -> None:
    """Check the raw files of NVMe offload by their number and size. They are copied after all the others."""
    wanted = _offloaded_tensors(parsed.tree(file))
    if not wanted:
        return
    # The master weights `<id>.tensor.swp` and each moment `<moment>-<id>.tensor.swp` are equally long.
    sizes: dict[str, list[int]] = defaultdict(list)
    for name, member in parsed.files.items():
        if name.startswith(f"{folder}/") and name.endswith(".tensor.swp"):
            sizes[posixpath.basename(name).rpartition("-")[2]].append(member.size)
    flats = sequence(dig(parsed.tree(file), "optimizer_state_dict", "fp32_flat_groups"))
    vectors = [flat for flat in flats if isinstance(flat, Tensor) and len(flat.shape) == 1]
    items = share_of_a_rank(model, ranks) - sum(flat.shape[0] for flat in vectors)
    if (present := sum(map(len, sizes.values()))) < wanted:
        parsed.report(FindingCode.MISSING, folder, f"has {present} of its {wanted} offloaded tensors")
    elif vectors and sum(map(min, sizes.values())) < items * vectors[0].dtype.size:
        parsed.report(FindingCode.TRUNCATED, folder, "has an offloaded tensor that is cut short")


def _require_offload_folders(parsed: ParsedCheckpoint, folder: str, total: int) -> None:
    start = f"{folder}offloaded_tensors/"
    present = {posixpath.dirname(file) for file in parsed.files if file.startswith(start)}
    if len(present) < total:
        parsed.report(FindingCode.MISSING, start, f"has the files of {len(present)} of its {total} ranks")


def _claims(parsed: ParsedCheckpoint) -> bool:
    return bool(_rank_files(parsed))


LAYOUT = Layout(
    "deepspeed",
    _claims,
    _refine,
    is_storage=True,
    inner_folders=("global_step",),
    model_files=("*_states.pt",),
    interchangeable=("mp_rank_*_model_states.pt",),
)
