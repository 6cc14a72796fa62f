"""Recognises fairseq: `checkpoint<epoch>.pt`, `checkpoint_<epoch>_<updates>.pt`, and fixed names."""

import re
from dataclasses import replace

from ckptd.formats.values import count, dig, mapping, sequence
from ckptd.layouts.layout import Layout
from ckptd.layouts.names import DEFAULT_SERIES, ParsedName
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.model.files import CheckpointName, Naming
from ckptd.model.records import CheckpointInfo
from ckptd.model.scores import Metric


def _parse_name(entry: str, is_folder: bool) -> ParsedName | None:
    if match := re.fullmatch(r"checkpoint_(\d{1,5})_(\d{1,18})\.pt", entry):
        return ParsedName(
            CheckpointName(DEFAULT_SERIES, Naming.STEPPED, int(match[2]), int(match[1])), entry, frozenset()
        )
    if re.fullmatch(r"checkpoint\.best_\w+_[\d.]+\.pt", entry):
        return ParsedName(CheckpointName(DEFAULT_SERIES, Naming.FIXED), entry, frozenset())
    return None


def _claims(parsed: ParsedCheckpoint) -> bool:
    return mapping(parsed.sole_tree).keys() >= {"model", "optimizer_history", "extra_state"}


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    root = parsed.sole_tree
    history = sequence(dig(root, "optimizer_history"))
    is_maximised = dig(root, "cfg", "checkpoint", "maximize_best_checkpoint_metric") is True
    # fairseq calls its score `val_loss`, whatever it has measured.
    metric = Metric("val_loss", "max" if is_maximised else "min")
    return replace(
        description,
        step=count(dig(history[-1], "num_updates")) if history else None,
        own_metric=metric if "val_loss" in description.metrics else None,
        knows_its_files=True,
    )


LAYOUT = Layout("fairseq", _claims, _refine, tested=False, parse_name=_parse_name)
