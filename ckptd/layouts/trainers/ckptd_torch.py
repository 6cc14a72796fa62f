"""Recognises what `ckptd.torch.save` writes: a folder whose `ckptd.json` lists each file's digest."""

import re

from ckptd.formats.values import count, mapping
from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.findings import FindingCode, State
from ckptd.model.records import CheckpointInfo
from ckptd.model.structs import replace

RECORD, CONFIG, WEIGHTS, EMA = "ckptd.json", "config.json", "model.safetensors", "ema.safetensors"
OPTIMIZER, SHARDED, STATE = "optimizer.pt", "optimizer", "shared_state.pt"


def rank_file(rank: int) -> str:
    return f"rng_state_{rank}.pt"


def _usual_spelling(entry: str, is_folder: bool) -> str | None:
    """Spell `step-00000100-v1`, which a step gets when it is saved again, as Lightning does."""
    return f"{entry}.ckpt" if is_folder and re.fullmatch(r"step-\d{8,18}-v\d+", entry) else None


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


LAYOUT = Layout("ckptd-torch", _claims, _refine, usual_spelling=_usual_spelling)
