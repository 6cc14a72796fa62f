"""`ckptd export`: chooses a checkpoint, verifies it, and writes its weights where the user says."""

import errno
import os
from dataclasses import replace
from pathlib import Path

from ckptd.client.checking import check_alone, is_one_model
from ckptd.client.finding import Target, find
from ckptd.client.reader import log
from ckptd.client.resume import Query, choose
from ckptd.errors import Damaged, NoRoom, TryAgain, UsageError
from ckptd.export.convert import ExportRequest, export
from ckptd.history.wording import describe_findings
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.files import Candidate, Naming
from ckptd.model.findings import State
from ckptd.store.holds import Hold
from ckptd.store.locks import OUT_OF_SPACE


def export_to(found: Target, folder: Path, query: Query, key: str | None, dtype: str | None) -> Path:
    if not os.path.exists(found.path):
        raise UsageError(f"{found.path} does not exist")
    hold: Hold | None = None
    if found.key or not found.path.is_dir() or (not found.runs and is_one_model(found.path)):
        checked = check_alone(found, query.reader, only_weights=True)
        save, checkpoint = checked.candidate, checked.checkpoint
        _check_it_can_serve(checked.path, checkpoint)
    else:
        choice = choose(found, replace(query, weights=True, purpose="export"))
        save, checkpoint, hold = choice.run.candidates[choice.checkpoint.key], choice.checkpoint, choice.hold
    try:
        if hold:
            hold.keep_alive()
        _check_target(folder, save, query)
        with query.reader.progress_bar(checkpoint.path, checkpoint.description.export_bytes or 0) as progress:
            return export(ExportRequest(save, folder, key, dtype), progress)
    except OSError as error:
        kind = NoRoom if error.errno in OUT_OF_SPACE else TryAgain if error.errno == errno.EIO else UsageError
        raise kind(f"cannot export to {folder}: {error.filename or ''} {error.strerror}") from None
    finally:
        if hold:
            hold.release()


def _check_it_can_serve(path: Path, checkpoint: Checkpoint) -> None:
    """Someone who names a save may want to see its NaNs. Nobody wants bytes known to be wrong."""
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


def _check_target(folder: Path, save: Candidate, query: Query) -> None:
    """A file added to a checkpoint changes what its trainer loads, and what it rotates away."""
    if folder.is_file():
        raise UsageError(f"{folder} is a file; -o takes the folder to write to")
    own = [save.run / entry for entry in save.entries]
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    around = find(existing, query.view, deep=False)
    is_a_save = around.key and around.runs[0].candidates[around.key].name.naming is not Naming.FIXED
    is_beside_the_source = folder == save.run and any(
        name.endswith((".safetensors", ".json")) for name in save.entries
    )
    if any(map(folder.is_relative_to, own)) or is_a_save or is_beside_the_source:
        raise UsageError(
            f"{folder} is, or lies in, a checkpoint, which ckptd never writes into; choose another -o"
        )
