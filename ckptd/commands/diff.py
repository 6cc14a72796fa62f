"""`ckptd diff`: how the weights of two checkpoints differ, whatever their formats."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ckptd.commands.one_checkpoint import Opened, open_checkpoint, reading_values
from ckptd.engine.reader import Reader
from ckptd.errors import Damaged, UsageError
from ckptd.export.average import Stored
from ckptd.export.entries import stored_tensors
from ckptd.export.statistics import difference_of
from ckptd.formats.arrays import TensorReader
from ckptd.formats.defects import Defect
from ckptd.formats.tensors import byte_count
from ckptd.layouts.describe import describe
from ckptd.layouts.weights import choose_weights, weight_sets
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.findings import FindingCode
from ckptd.resume.results import TensorChange
from ckptd.resume.target import Target
from ckptd.verify.sweep import Progress


class Diff(NamedTuple):
    """The answer of `ckptd diff`. Its fields are those of the JSON."""

    a: Path
    b: Path
    tensors: list[TensorChange]


def diff(first: Target, second: Target, reader: Reader, key: str | None) -> Diff:
    a, b = open_checkpoint(first, reader), open_checkpoint(second, reader)
    before, after = _weights(a, key, b), _weights(b, key, a)
    size = sum(byte_count(after[name]) for name in after.keys() & before.keys())
    with reading_values(a, b), reader.progress_bar(b.checkpoint.path, size) as progress:
        return Diff(a.checkpoint.full_path, b.checkpoint.full_path, list(changes(before, after, progress)))


def changes(
    before: Mapping[str, Stored], after: Mapping[str, Stored], progress: Progress
) -> Iterator[TensorChange]:
    with TensorReader() as one, TensorReader() as other:
        for name in {**before, **after}:
            old, new = before.get(name), after.get(name)
            shown = new or before[name]
            listed = TensorChange(
                name,
                "",
                shown.shape,
                shown.dtype.name,
                old.shape if old else None,
                old.dtype.name if old else None,
            )
            if not (old and new):
                yield replace(listed, change="added" if new else "removed")
            elif old.shape != new.shape:
                yield replace(listed, change="reshaped")
            else:
                found = difference_of(old, new, (one, other), progress)
                yield replace(listed, change="changed" if found.differing else "same", **found._asdict())


def have_same_weights(one: Checkpoint, other: Checkpoint) -> bool:
    """Whether both hold the same sets of weights, value for value. In doubt, they do not."""
    own, others = (describe(save.candidate, loose=True).weights for save in (one, other))
    with suppress(UsageError, Defect, OSError):
        pairs = zip(map(stored_tensors, own), map(stored_tensors, others), strict=False)
        is_same = all(change.change == "same" for a, b in pairs for change in changes(a, b, lambda _: None))
        return is_same and 0 < len(own) == len(others)
    return False


def _weights(opened: Opened, key: str | None, other: Opened) -> dict[str, Stored]:
    path, parsed, sets = opened.checkpoint.full_path, opened.described.parsed, opened.described.weights
    # One shard may be named alone, and a save that lacks its optimizer still has weights to compare.
    faults = [finding for finding in parsed.findings if finding.state]
    own = {parsed.in_run(file) for weight_set in sets for file in weight_set.files}
    blocking = [
        f for f in faults if not sets or f.file in own or (f.code == FindingCode.MISSING and "-of-" in f.file)
    ]
    if blocking:
        raise Damaged(f"cannot compare {path}: {blocking[0].file} {blocking[0].message}")
    try:
        if opened.checkpoint.description.is_opaque and not sets:
            raise UsageError("its weights are in a format that ckptd can check, but cannot read")
        # An export holds one set, whichever key it was made from.
        is_export = len(sets) == 1 and sets[0].is_safetensors and len(other.described.weights) > 1
        wanted = None if is_export else key or parsed.weights_key
        sets = weight_sets(parsed, loose=True) if key else sets
        return stored_tensors(choose_weights(sets, wanted, parsed.candidate.name.series))
    except UsageError as error:
        raise UsageError(f"cannot compare {path}: {error}") from None
