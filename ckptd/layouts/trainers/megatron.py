"""Recognises Megatron-LM: `iter_N/` with a folder for each rank, or with DCP files and `metadata.json`."""

from dataclasses import replace

from ckptd.formats.values import count, dig, mapping
from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.records import CheckpointInfo

TRACKER = "latest_checkpointed_iteration.txt"
_RANK_FILE = "model_optim_rng.pt"
_MOST_RANKS = 1000


def _claims(parsed: ParsedCheckpoint) -> bool:
    entry = parsed.candidate.entries[0]
    has_megatron_name = entry.startswith("iter_") and len(entry) == len("iter_0000100")
    is_distributed = "sharded_backend" in parsed.document("metadata.json", needed=False)
    return (
        bool(parsed.find(f"mp_rank_*/{_RANK_FILE}"))
        or is_distributed
        or (has_megatron_name and bool(parsed.find("*.distcp")))
    )


def check_distributed(parsed: ParsedCheckpoint) -> None:
    """Require the files of a distributed checkpoint, and note the SHA-256 sums that it records."""
    parsed.require("metadata.json")
    integrity = parsed.document("integrity.json")
    if integrity.get("algorithm", "sha256") == "sha256":
        parsed.sha256 = {name: str(digest) for name, digest in mapping(integrity.get("files")).items()}
        parsed.require(*parsed.sha256)


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    files = parsed.find(f"mp_rank_*/{_RANK_FILE}")
    if not files:
        check_distributed(parsed)
        return replace(description, knows_its_files=True)
    arguments = next(filter(None, (dig(parsed.tree(file), "args") for file in files)), None)
    tensor, pipeline, expert = (
        min(count(dig(arguments, f"{kind}_model_parallel_size")) or 1, _MOST_RANKS)
        for kind in ("tensor", "pipeline", "expert")
    )
    # A folder is `mp_rank_<tensor>[_<pipeline>][_<expert>]`. The expert's number is not checked.
    name_parts = 4 if pipeline > 1 else 3
    folders = {"_".join(file.split("/")[0].split("_")[:name_parts]) for file in files}
    wanted = (
        f"mp_rank_{t:02d}" + (f"_{p:03d}" if pipeline > 1 else "")
        for t in range(tensor)
        for p in range(pipeline)
    )
    if absent := next((folder for folder in wanted if folder not in folders), None):
        parsed.require(f"{absent}/{_RANK_FILE}")
    if len(files) > 1 or tensor * pipeline * expert > 1:
        parsed.cannot_merge = "the part of one model-parallel rank"
    return description


LAYOUT = Layout("megatron", _claims, _refine, tested=False, pointers=(TRACKER,), tracker=TRACKER)
