"""Recognises torch.distributed.checkpoint, in its own format and in that of its Hugging Face writer."""

import re

from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.records import CheckpointInfo
from ckptd.model.structs import replace

_HF_SHARD = re.compile(r"(.*)shard-(\d{1,6})-model-(\d+-of-\d+)\.safetensors")


def _claims(parsed: ParsedCheckpoint) -> bool:
    return bool(parsed.find("*.distcp", ".metadata")) or any(map(_HF_SHARD.fullmatch, parsed.files))


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    shards = [match for file in parsed.files if (match := _HF_SHARD.fullmatch(file))]
    if shards:
        # The writer numbers ranks from 1, and records nowhere how many there were.
        parsed.counts_ranks_from = 1
        ranks = {int(match[2]) for match in shards}
        for rank in sorted(set(range(1, max(ranks))) - ranks)[:10]:
            parsed.require(f"{shards[0][1]}shard-{rank:05d}-model-{shards[0][3]}.safetensors")
        if shards[0][1].endswith("sharded/"):
            parsed.require(f"{shards[0][1].removesuffix('sharded/')}model.safetensors.index.json")
    if ".metadata" not in parsed.files or description.marker:
        return description
    return replace(
        description, marker=parsed.in_run(".metadata"), looks_mixed=parsed.looks_mixed(".metadata")
    )


LAYOUT = Layout("dcp", _claims, _refine, is_storage=True, model_files=(".metadata", "*.distcp"))
