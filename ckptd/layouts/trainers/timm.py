"""Recognises timm: `last.pth.tar`, hard-linked as `checkpoint-<epoch>.pth.tar` and `model_best.pth.tar`."""

import re

from ckptd.formats.values import dig, mapping, text
from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.records import CheckpointInfo
from ckptd.model.scores import Metric
from ckptd.model.structs import replace


def _usual_spelling(entry: str, is_folder: bool) -> str | None:
    """Give a save from within an epoch a fixed name, since timm removes those itself."""
    match = re.fullmatch(r"recovery-(\d+)-(\d+)\.pth\.tar", entry)
    return f"last-v{match[1]}{match[2]:0>9}.ckpt" if match else None


def _claims(parsed: ParsedCheckpoint) -> bool:
    return mapping(parsed.sole_tree).keys() >= {"epoch", "arch", "version", "state_dict"}


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    """Name the score, which the file calls `metric`, after the `eval_metric` in its arguments."""
    name = text(dig(parsed.sole_tree, "args", "eval_metric"))
    if not name or "metric" not in description.metrics:
        return replace(description, knows_its_files=True)
    metrics = description.metrics | {name: description.metrics["metric"]}
    own = Metric(name, "min" if name == "loss" else "max")
    return replace(description, metrics=metrics, own_metric=own, knows_its_files=True)


LAYOUT = Layout("timm", _claims, _refine, usual_spelling=_usual_spelling)
