"""Reads an export back from the disk, and compares every value in it with its source."""

from pathlib import Path

from ckptd.discover.members import lone_candidate
from ckptd.errors import Damaged
from ckptd.export.entries import stored_tensors
from ckptd.export.statistics import difference_of
from ckptd.formats.arrays import TensorReader
from ckptd.layouts.describe import describe
from ckptd.layouts.weights import WeightSet
from ckptd.units import format_list
from ckptd.verify.page_cache import drop_from_cache
from ckptd.verify.sweep import Progress


def check_export(weights: WeightSet, file: Path, progress: Progress) -> None:
    """Raise Damaged unless `file`, with its shards if it is their index, holds exactly these weights."""
    candidate = lone_candidate(file)
    drop_from_cache(candidate)
    sets = describe(candidate, loose=True).weights
    written = {name: tensor for found in sets for name, tensor in stored_tensors(found).items()}
    source = stored_tensors(weights)
    wrong = sorted(source.keys() ^ written.keys())
    with TensorReader() as one, TensorReader() as other:
        for name in (name for name in source if name in written):
            old, new = source[name], written[name]
            if old.shape != new.shape or difference_of(old, new, (one, other), progress).differing:
                wrong.append(name)
    if wrong:
        raise Damaged(
            f"{file} differs from its source in {format_list(wrong, 3)}; check the disk that it is on"
        )
