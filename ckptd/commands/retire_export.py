"""Exports all that must outlast a checkpoint of a run that is being retired."""

from pathlib import Path

from ckptd.engine.archiving import write_archive
from ckptd.engine.reader import Reader
from ckptd.errors import Damaged, UsageError
from ckptd.export.inventory import full_inventory
from ckptd.export.publishing import finished_export
from ckptd.formats.defects import Defect
from ckptd.history.provenance import export_metadata
from ckptd.layouts.describe import describe
from ckptd.model.checkpoint import Checkpoint
from ckptd.planner.copies import receipt_for
from ckptd.planner.reads import verify_task
from ckptd.store import archive


class FullExport:
    """All of one checkpoint but its optimizer. Raises UsageError if some weights cannot be exported."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self._described = checkpoint, describe(checkpoint.candidate, loose=True)
        try:
            self._inventory = full_inventory(self._described)
            if not checkpoint.manifest.identity:
                raise UsageError("it is good only because it was accepted, so it cannot be verified")
        except (UsageError, Defect) as error:
            raise UsageError(
                f"the weights of {checkpoint.path} cannot be exported in full: {error}"
            ) from None
        self.bytes = self._inventory.size

    def write(self, below: Path, reader: Reader) -> Path:
        """Write it into a folder of its own, and return the model's file. Raises CkptdError or OSError."""
        save = self.checkpoint
        reading = reader.perform(verify_task(save)).reading
        if not reading or not reading.has_sound_bytes:
            why = reading.findings[0].message if reading and reading.findings else "cannot be read"
            raise Damaged(f"{save.path} was good, but now: {why}; run `ckptd verify` and try again")
        receipt = receipt_for(save, save.names[0])
        folder = archive.place_for(below, receipt)
        with reader.progress_bar(save.path, 3 * self.bytes) as progress:
            if not archive.is_whole(folder, receipt, progress):
                metadata = export_metadata([save])
                write_archive(self._described, self._inventory, folder, receipt, metadata, progress)
        weights = finished_export(folder)
        assert weights
        return weights
