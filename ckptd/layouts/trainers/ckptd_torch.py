"""Recognises what `ckptd.torch.save` writes: a folder whose `ckptd.json` lists each file's digest."""

import re
from dataclasses import replace

from ckptd.formats.values import count, mapping
from ckptd.layouts.layout import Layout
from ckptd.layouts.names import DEFAULT_SERIES, ParsedName
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.files import CheckpointName, Naming
from ckptd.model.findings import FindingCode, State
from ckptd.model.records import CheckpointInfo

RECORD, CONFIG, WEIGHTS, EMA = "ckptd.json", "config.json", "model.safetensors", "ema.safetensors"
OPTIMIZER, SHARDED, STATE = "optimizer.pt", "optimizer", "shared_state.pt"


def rank_file(rank: int) -> str:
    return f"rng_state_{rank}.pt"


def _saved_again(entry: str, is_folder: bool) -> ParsedName | None:
    """Parse a name such as `step-00000100-v1`, which a step gets when it is saved again."""
    match = re.fullmatch(r"step-(\d{8,18})-v\d+", entry) if is_folder else None
    if not match:
        return None
    return ParsedName(CheckpointName(DEFAULT_SERIES, Naming.STEPPED, int(match[1])), entry, frozenset())


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    parsed.require(RECORD)
    record = parsed.document(RECORD)
    if record.get("schema", 1) != 1:
        parsed.report(FindingCode.UNSUPPORTED, RECORD, "is from a later version of ckptd", State.UNREADABLE)
    parsed.digests = {name: str(digest) for name, digest in mapping(record.get("digests")).items()}
    parsed.require(*parsed.digests)
    parsed.weights_key = "model"
    scores = mapping(record.get("metrics")).items()
    return replace(
        description,
        step=count(record.get("step")),
        epoch=count(record.get("epoch")),
        metrics={name: float(value) if type(value) in (int, float) else None for name, value in scores},
        resumable=any(name.startswith(SHARDED) for name in (*parsed.digests, *parsed.files)),
        knows_its_files=True,
        marker=parsed.in_run(RECORD),
    )


def _claims(parsed: ParsedCheckpoint) -> bool:
    return RECORD in parsed.files or {STATE, rank_file(0)} <= parsed.files.keys()


LAYOUT = Layout("ckptd-torch", _claims, _refine, parse_name=_saved_again)
