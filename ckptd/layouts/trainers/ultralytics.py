"""Recognises ultralytics: `last.pt`, `best.pt` and `epochN.pt`, each with a whole pickled module."""

from ckptd.formats.values import mapping
from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.records import CheckpointInfo
from ckptd.model.scores import Metric
from ckptd.model.structs import replace


def _claims(parsed: ParsedCheckpoint) -> bool:
    return mapping(parsed.sole_tree).keys() >= {"best_fitness", "ema", "train_args"}


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    own = Metric("fitness", "max") if "fitness" in description.metrics else None
    return replace(description, own_metric=own, knows_its_files=True)


LAYOUT = Layout("ultralytics", _claims, _refine)
