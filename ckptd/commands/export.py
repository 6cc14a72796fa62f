"""`ckptd export`: chooses a checkpoint, verifies it, and writes its weights where the user says."""

import errno
import os
from pathlib import Path

from ckptd.commands.parts import named_part
from ckptd.commands.query import Query
from ckptd.commands.resume import choose
from ckptd.commands.target import Target, locate
from ckptd.commands.verify import stands_alone, verify_alone
from ckptd.engine.events import log
from ckptd.errors import Damaged, NoRoom, TryAgain, UsageError
from ckptd.export.convert import Exported, ExportRequest, export
from ckptd.history.wording import describe_findings
from ckptd.layouts.names import is_tensor_file
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.files import Candidate
from ckptd.model.findings import State
from ckptd.store.holds import Hold
from ckptd.store.locks import OUT_OF_SPACE
from ckptd.units import format_count, format_list


def export_to(target: Target, folder: Path, query: Query, key: str | None, dtype: str | None) -> Path:
    """Export the checkpoint that answers the query. Return the weights file, or the index of its shards."""
    if not os.path.exists(target.path):
        raise UsageError(f"{target.path} does not exist")
    hold: Hold | None = None
    if stands_alone(target):
        checkpoint = verify_alone(target, query.reader, only_weights=True)
        _check_it_can_serve(checkpoint.full_path, checkpoint)
    else:
        _, checkpoint, hold = choose(target, query)
        checkpoint = named_part(checkpoint, query.series)
    try:
        if hold:
            hold.keep_alive()
        _check_folder(folder, checkpoint.candidate, query)
        with query.reader.progress_bar(checkpoint.path, checkpoint.description.export_bytes or 0) as progress:
            exported = export(
                ExportRequest(checkpoint.candidate, folder, key, dtype, with_pieces=key is None), progress
            )
    except OSError as error:
        kind = NoRoom if error.errno in OUT_OF_SPACE else TryAgain if error.errno == errno.EIO else UsageError
        raise kind(f"cannot export to {folder}: {error.filename or ''} {error.strerror}") from None
    finally:
        if hold:
            hold.release()
    _report(checkpoint, exported)
    return exported.path


def _report(checkpoint: Checkpoint, exported: Exported) -> None:
    """Say which checkpoint and which weights were chosen, and what the export does not hold."""
    weights, folder = exported.weights, exported.path.parent
    step = "" if checkpoint.step is None else f" (step {checkpoint.step})"
    count = format_count(len(weights.tensors), "tensor")
    log.info(f"exported the weights `{weights.key}` ({count}) of {checkpoint.full_path}{step}")
    for names, text in (
        (exported.other_sets, "left out these other weights, which --key chooses"),
        (exported.pieces, "wrote these further weights of the save to files of their own"),
        (weights.not_tensors, "left out these entries, which are no tensors"),
        (exported.replaced, f"replaced these files in {folder}, and kept any that differed as NAME.replaced"),
        (
            exported.foreign,
            f"these files in {folder} are not from this checkpoint, and a loader will use them",
        ),
    ):
        if names:
            log.warning(f"{text}: {format_list(names)}")


def _check_it_can_serve(path: Path, checkpoint: Checkpoint) -> None:
    """Refuse a named checkpoint whose bytes are wrong. NaNs only get a warning."""
    if checkpoint.state is State.NONFINITE:
        log.warning(f"{path}: {describe_findings(checkpoint)}")
    elif checkpoint.state is State.UNVERIFIED:
        raise UsageError(f"cannot export {path}: it holds no tensors")
    elif checkpoint.state is not State.GOOD:
        is_passing = checkpoint.state is State.WRITING or checkpoint.is_transient
        advice = "; to export weights that are whole, name their file" if path.is_dir() else ""
        raise (TryAgain if is_passing else Damaged)(
            f"cannot export {path}: {describe_findings(checkpoint)}{advice}"
        )


def _check_folder(folder: Path, source: Candidate, query: Query) -> None:
    """Refuse a folder in a checkpoint, where a new file changes what its trainer loads and rotates away."""
    if folder.is_file():
        raise UsageError(f"{folder} is a file; -o takes the folder to write to")
    around = locate(
        next(path for path in (folder, *folder.parents) if path.exists()), query.options, deep=False
    )
    is_in_another = around.key and not _may_be_an_export(around.runs[0].snapshot().candidates[around.key])
    is_in_the_source = any(folder.is_relative_to(source.run / entry) for entry in source.entries)
    is_beside_the_source = folder == source.run and any(
        name.endswith((".safetensors", ".json")) for name in source.entries
    )
    if is_in_another or is_in_the_source or is_beside_the_source:
        raise UsageError(
            f"{folder} is, or lies in, a checkpoint, which ckptd never writes into; choose another -o"
        )


def _may_be_an_export(checkpoint: Checkpoint) -> bool:
    """Whether a folder such as `RUN/best` may be written to again: it has no hold, and only safetensors."""
    files = [member.name for member in checkpoint.candidate.members if is_tensor_file(member.name)]
    is_plain = all(name.endswith(".safetensors") for name in files)
    return checkpoint.has_fixed_name and is_plain and not checkpoint.holds
