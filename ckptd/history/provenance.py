"""The metadata in which an export names its source. It has no folder in it, since exports get published."""

import json
import posixpath
from collections.abc import Sequence

from ckptd.model.checkpoint import Checkpoint
from ckptd.units import printable


def export_metadata(newest_first: Sequence[Checkpoint]) -> dict[str, str]:
    """Return the metadata for the weights of one checkpoint, or for the mean of several."""
    sources = [
        {"source": _name(save), "step": save.step, "epoch": save.epoch, "scores": dict(save.metrics)}
        for save in newest_first
    ]
    fields: dict[str, object] = {**sources[0], "source": ", ".join(map(_name, newest_first))}
    if len(sources) > 1:  # nobody has scored the mean itself
        fields |= {"scores": {}, "average": sources}
    known = {name: value for name, value in fields.items() if value is not None}
    return {f"ckptd.{name}": v if isinstance(v, str) else json.dumps(v) for name, v in known.items()}


def _name(checkpoint: Checkpoint) -> str:
    path = checkpoint.original_path
    return printable(posixpath.basename(path))
