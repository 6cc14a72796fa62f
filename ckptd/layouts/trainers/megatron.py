"""Recognises Megatron-LM: `iter_N/` with a folder for each rank, or with DCP files."""

import itertools
import posixpath
import re

from ckptd.formats.tensors import ShardedTensor
from ckptd.formats.values import count, dig, mapping
from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.files import Candidate
from ckptd.model.findings import FindingCode
from ckptd.model.records import CheckpointInfo
from ckptd.model.structs import replace

TRACKER = "latest_checkpointed_iteration.txt"
_BINARY_TRACKER = "latest_train_state.pt"
_RANK_FILE, _OPTIMIZER_FILE = "model_optim_rng.pt", "distrib_optim.pt"
_RANK_FOLDER = re.compile(r"mp_rank_(\d{2,4})(?:_(\d{3,4}))?(?:_(\d{3,4}))?")
_MOST_RANKS = 1000
_BUCKET = re.compile(r"optimizer\.distributed\..*\.bucket_idx_\d+\.")
# In the distributed optimizer's buckets, each parameter starts at a multiple of this many items.
_ALIGNMENT = 64


def _claims(parsed: ParsedCheckpoint) -> bool:
    entry = parsed.name
    has_megatron_name = entry.startswith("iter_") and len(entry) == len("iter_0000100")
    is_distributed = "sharded_backend" in parsed.document("metadata.json", needed=False)
    return (
        bool(parsed.find(f"mp_rank_*/{_RANK_FILE}", f"mp_rank_*/{_OPTIMIZER_FILE}"))
        or is_distributed
        or (has_megatron_name and bool(parsed.find("*.distcp")))
    )


def check_distributed(parsed: ParsedCheckpoint) -> None:
    """Check each folder in the save that Megatron Core has written in its `torch_dist` format."""
    for folder in sorted({file[: file.rfind("/") + 1] for file in parsed.find("*.distcp", "*common.pt")}):
        if not _is_torch_dist(parsed, folder):
            continue
        parsed.require(f"{folder}metadata.json")
        parsed.document(f"{folder}metadata.json")
        integrity = parsed.document(f"{folder}integrity.json")
        if integrity.get("algorithm", "sha256") == "sha256":
            sums = mapping(integrity.get("files")).items()
            parsed.sha256 |= {f"{folder}{name}": str(digest) for name, digest in sums}
        _skip_padding(parsed, f"{folder}.metadata")
    parsed.require(*parsed.sha256)


def _is_torch_dist(parsed: ParsedCheckpoint, folder: str) -> bool:
    """Tell it from plain DCP, which `torch_dcp` and `fsdp_dtensor` are, even before its end marker is there.

    It keeps what is no tensor in `common.pt`, which is written first, or under keys that end in `/shard_...`.
    """
    keys = mapping(parsed.tree(f"{folder}.metadata"))
    has_own_file = f"{folder}common.pt" in parsed.files or f"{folder}metadata.json" in parsed.files
    return has_own_file or any("/shard_" in str(key) for key in keys)


def _skip_padding(parsed: ParsedCheckpoint, file: str) -> None:
    """Leave the gaps between parameters out of the scan for NaN. Megatron saves them uninitialised.

    Each gap is a piece of its own. The last few items of a parameter that two ranks share can look the same.
    """
    moments = parsed.roles[file].moments if file in parsed.roles else {}
    for name, tensor in moments.items():
        if _BUCKET.search(name) and isinstance(tensor, ShardedTensor) and len(tensor.shape) == 1:
            filled = (
                (corner, piece) for corner, piece in tensor.pieces if piece.shape[0] > -corner[0] % _ALIGNMENT
            )
            moments[name] = replace(tensor, pieces=tuple(filled))


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    if parsed.find(f"mp_rank_*/{_RANK_FILE}", f"mp_rank_*/{_OPTIMIZER_FILE}"):
        _check_rank_folders(parsed)
        return description
    check_distributed(parsed)
    is_plain_dcp = ".metadata" in parsed.contents and not _is_torch_dist(parsed, "")
    backend = parsed.document("metadata.json").get("sharded_backend", "torch_dist")
    return replace(description, knows_its_files=True, tested=backend == "torch_dist" and not is_plain_dcp)


def _check_rank_folders(parsed: ParsedCheckpoint) -> None:
    files = parsed.find(f"mp_rank_*/{_RANK_FILE}")
    arguments = next(filter(None, (dig(parsed.tree(file), "args") for file in files)), None)
    tensor, pipeline, expert = (
        min(count(dig(arguments, f"{kind}_model_parallel_size")) or 1, _MOST_RANKS)
        for kind in ("tensor", "pipeline", "expert")
    )
    if absent := _absent_folder(files, arguments, tensor, pipeline, expert):
        parsed.report(FindingCode.MISSING, f"{absent}/{_RANK_FILE}", "is missing")
    for file in parsed.find(f"mp_rank_*/{_OPTIMIZER_FILE}"):
        parsed.require(f"{posixpath.dirname(file)}/{_RANK_FILE}")
    if dig(arguments, "use_distributed_optimizer") is True:
        with_optimizer = (file for file in files if "optimizer" in mapping(parsed.tree(file)))
        parsed.require(*(f"{posixpath.dirname(file)}/{_OPTIMIZER_FILE}" for file in with_optimizer))
    if len(files) > 1 or tensor * pipeline * expert > 1:
        parsed.cannot_merge = "the part of one model-parallel rank"


def _absent_folder(
    files: list[str], arguments: object, tensor: int, pipeline: int, expert: int
) -> str | None:
    """Return the last `mp_rank_<tensor>[_<pipeline>][_<expert>]` that it lacks. A `*` is any number."""
    present = set()
    for match in filter(None, (_RANK_FOLDER.fullmatch(posixpath.dirname(file)) for file in files)):
        stage, last = (match[2], match[3]) if pipeline > 1 else (None, match[2])
        present |= {(match[1], stage, last), (match[1], stage, "*"), ("*", stage, last)}
    tensors = [f"{rank:02d}" for rank in range(tensor)]
    stages = [f"{rank:03d}" for rank in range(pipeline)] if pipeline > 1 else [None]
    experts = [f"{rank:03d}" for rank in range(expert)]
    if expert == 1:
        pairs = [(tensor, "*") for tensor in tensors]
    elif (count(dig(arguments, "expert_tensor_parallel_size")) or tensor) == tensor:
        pairs = list(itertools.product(tensors, experts))
    else:  # the experts are split in another way than the rest, so not every pair of ranks exists
        pairs = [*((tensor, "*") for tensor in tensors), *(("*", expert) for expert in experts)]
    for stage in reversed(stages):
        for first, last in reversed(pairs):
            if (first, stage, last) not in present:
                return "_".join(filter(None, ("mp_rank", first, stage, last if expert > 1 else None)))
    return None


def _is_binary_tracker(candidate: Candidate) -> bool:
    """Megatron keeps the newest iteration in a torch file too. It is named like a save, and is none."""
    return candidate.entries == (_BINARY_TRACKER,) and (candidate.run / TRACKER).exists()


LAYOUT = Layout(
    "megatron",
    _claims,
    _refine,
    pointers=(TRACKER,),
    tracker=TRACKER,
    copied_tracker=(_BINARY_TRACKER, "train_state.pt"),
    is_remnant=_is_binary_tracker,
)
