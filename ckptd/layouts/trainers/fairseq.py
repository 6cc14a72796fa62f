"""Recognises fairseq: `checkpoint<epoch>.pt`, `checkpoint_<epoch>_<updates>.pt`, and fixed names."""

import re

from ckptd.formats.values import count, dig, mapping, sequence, text
from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.records import CheckpointInfo
from ckptd.model.scores import Metric
from ckptd.model.structs import replace
from ckptd.names.parser import RANK_OR_SHARD

# What it adds to each name where several ranks each write a part of the model.
_PART = re.compile(r"-shard\d+|-model_part-\d+|-rank-\d+")
_MOST_RANKS = 100_000
_NUMBERED = re.compile(r"checkpoint(_\d+_)?\d+")
_NAME = re.compile(
    r"checkpoint(?:_(?P<epoch>\d{1,5})_(?P<updates>\d{1,18})|\d+|_last|_best|\.best_\w+?_(?P<score>[\d.]+))"
    r"(?P<suffix>([-_][A-Za-z][\w-]*)?)\.pt"
)


def _usual_spelling(entry: str, is_folder: bool) -> str | None:
    """Say what the numbers count, and leave out those of the parts. A suffix names a series."""
    if is_folder or not (match := _NAME.fullmatch(entry)):
        return None
    suffix = RANK_OR_SHARD.sub("", _PART.sub("", match["suffix"]))
    if match["updates"]:
        return f"checkpoint_epoch_{match['epoch']}_step_{match['updates']}{suffix}.pt"
    if match["score"]:
        return f"checkpoint_best{suffix}-v{match['score'].replace('.', '')}.ckpt"
    return f"{entry[: match.start('suffix')]}{suffix}.pt"


def _own_files(parsed: ParsedCheckpoint) -> list[str]:
    keys = {"model", "optimizer_history", "extra_state"}
    files = [] if parsed.candidate.is_folder else parsed.contents
    return [file for file in files if mapping(parsed.tree(file)).keys() >= keys]


def _claims(parsed: ParsedCheckpoint) -> bool:
    return bool(_own_files(parsed))


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    file = _own_files(parsed)[0]
    root = parsed.tree(file)
    if part := _PART.search(file):
        parsed.cannot_merge = "the part of one rank"
        _require_parts(parsed, file, dig(root, "cfg"))
    history = sequence(dig(root, "optimizer_history"))
    is_maximised = dig(root, "cfg", "checkpoint", "maximize_best_checkpoint_metric") is True
    # fairseq calls its score `val_loss`, whatever it has measured.
    measured = text(dig(root, "cfg", "checkpoint", "best_checkpoint_metric"))
    metric = Metric(measured or "val_loss", "max") if is_maximised else Metric("val_loss", "min")
    score = {metric.name: description.metrics["val_loss"]} if "val_loss" in description.metrics else {}
    return replace(
        description,
        named_by_trainer=_NUMBERED.match(file) is not None,
        step=count(dig(history[-1], "num_updates")) if history else None,
        metrics=description.metrics | score,
        own_metric=metric if score else None,
        tested=len(_own_files(parsed)) == 1 and not part,
        knows_its_files=len(parsed.files) == 1 and not part,
    )


def _require_parts(parsed: ParsedCheckpoint, file: str, config: object) -> None:
    """Require the parts whose number the settings give."""
    model_parts = count(dig(config, "common", "model_parallel_size")) or 1
    ranks = count(dig(config, "distributed_training", "distributed_world_size")) or 1
    experts = ranks if count(dig(config, "model", "base_layers")) else 0
    for word, number in (
        ("-shard", ranks // model_parts),
        ("-model_part-", model_parts),
        ("-rank-", experts),
    ):
        parsed.require(*(re.sub(rf"{word}\d+", f"{word}{n}", file) for n in range(min(number, _MOST_RANKS))))


LAYOUT = Layout("fairseq", _claims, _refine, usual_spelling=_usual_spelling)
