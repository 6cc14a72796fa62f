"""torch.distributed.checkpoint, in its own format and through its Hugging Face writer."""

import re
from dataclasses import replace

from ckptd.layouts.layout import Layout
from ckptd.layouts.save import Save
from ckptd.model import Description

_HF_SHARD = re.compile(r"(.*)shard-(\d{1,6})-model-(\d+-of-\d+)\.safetensors")


def _claims(save: Save) -> bool:
    return bool(save.find("*.distcp", ".metadata")) or any(map(_HF_SHARD.fullmatch, save.files))


def _refine(save: Save, description: Description) -> Description:
    shards = [match for file in save.files if (match := _HF_SHARD.fullmatch(file))]
    if shards:
        # The writer numbers ranks from 1, and records nowhere how many there were.
        ranks = {int(match[2]) for match in shards}
        for rank in sorted(set(range(1, max(ranks))) - ranks)[:10]:
            save.require(f"{shards[0][1]}shard-{rank:05d}-model-{shards[0][3]}.safetensors")
        if shards[0][1].endswith("sharded/"):
            save.require(f"{shards[0][1].removesuffix('sharded/')}model.safetensors.index.json")
    if ".metadata" not in save.files or description.marker:
        return description
    return replace(description, marker=save.in_run(".metadata"), looks_mixed=save.looks_mixed(".metadata"))


LAYOUT = Layout("dcp", _claims, _refine, is_storage=True)
