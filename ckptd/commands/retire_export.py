"""Exports all that must outlast a checkpoint, and compares the export with it."""

import os
import shutil
from pathlib import Path

from ckptd.commands.diff import changes, stored_tensors
from ckptd.commands.one_checkpoint import lone_candidate
from ckptd.engine.reader import Reader
from ckptd.errors import Damaged, UsageError
from ckptd.export.convert import ExportRequest, export
from ckptd.export.inventory import inventory_of
from ckptd.export.publishing import finished_export
from ckptd.formats.defects import Defect
from ckptd.formats.tensors import byte_count
from ckptd.history.provenance import export_metadata
from ckptd.layouts.describe import describe
from ckptd.layouts.weights import WeightSet
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.tasks import Receipt
from ckptd.planner.reads import verify_task
from ckptd.store import archive, documents
from ckptd.units import format_list
from ckptd.verify.page_cache import drop_from_cache
from ckptd.verify.sweep import Progress

_OTHER_FILES = "other-files"


class FullExport:
    """All of one checkpoint but its optimizer. Raises UsageError if some weights cannot be exported."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self._described = checkpoint, describe(checkpoint.candidate, loose=True)
        try:
            self._inventory = inventory_of(self._described)
            if not checkpoint.manifest.identity:
                raise UsageError("it is good only because it was accepted, so it cannot be verified")
        except (UsageError, Defect) as error:
            raise UsageError(
                f"the weights of {checkpoint.path} cannot be exported in full: {error}"
            ) from None
        self.bytes = sum(
            byte_count(t) for each in self._inventory.sets for t in stored_tensors(each).values()
        )
        self.bytes += sum(self._described.parsed.files[file].size for file in self._inventory.copied_files)

    def write(self, below: Path, reader: Reader) -> Path:
        """Write it into a folder of its own, and return the model's file. Raises CkptdError or OSError."""
        save = self.checkpoint
        reading = reader.perform(verify_task(save)).reading
        if not reading or not reading.has_sound_bytes:
            why = reading.findings[0].message if reading and reading.findings else "cannot be read"
            raise Damaged(f"{save.path} was good, but now: {why}; run `ckptd verify` and try again")
        receipt = Receipt(save.names[0], save.manifest.identity or "", save.step, save.metrics)
        folder, is_done = archive.place_for(below, receipt)
        if not is_done:
            archive.begin(folder)
            self._write_other_files(folder / _OTHER_FILES)
        files, sets = [], self._inventory.sets
        with reader.progress_bar(save.path, 2 * self.bytes) as progress:
            for weights, place in zip(sets, archive.folders_of_sets(folder, sets), strict=True):
                if not is_done:
                    request = ExportRequest(
                        save.candidate, place, metadata=export_metadata([save]), weights=weights
                    )
                    export(request, progress, described=self._described)
                files.append(_compared(weights, place, progress))
        if not is_done:
            archive.commit(folder, receipt)
        return files[0]

    def _write_other_files(self, folder: Path) -> None:
        for file in (*self._inventory.copied_files, *self._inventory.extracts):
            target = folder / os.path.normpath(f"/{file}").lstrip("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            if file in self._inventory.copied_files:
                shutil.copyfile(self._described.parsed.path(file), target)
            else:
                target.write_bytes(self._inventory.extracts[file])
            target.chmod(0o600)  # a trainer's arguments may hold a token
            for path in (target, target.parent):
                documents.sync_path(path)


def _compared(weights: WeightSet, folder: Path, progress: Progress) -> Path:
    """Read an export back from the disk, and return its file. Raises Damaged unless it equals `weights`."""
    if not (file := finished_export(folder)):
        raise Damaged(f"the export in {folder} has no weights; remove it and try again")
    candidate = lone_candidate(file)
    drop_from_cache(candidate)
    written = {
        name: t
        for each in describe(candidate, loose=True).weights
        for name, t in stored_tensors(each).items()
    }
    if wrong := [
        each.name for each in changes(stored_tensors(weights), written, progress) if each.change != "same"
    ]:
        raise Damaged(f"{file} differs from its source in {format_list(wrong, 3)}; remove it and try again")
    return file
