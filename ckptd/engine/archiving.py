"""Writes all of a save but its optimizer's state into a folder, so that the save itself can go.

The archive and `ckptd retire` both do it this way.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from ckptd.errors import Damaged
from ckptd.export.compare import check_export
from ckptd.export.convert import ExportRequest, export
from ckptd.export.inventory import Inventory
from ckptd.layouts.access import access_for_copy, create_file
from ckptd.layouts.describe import Described
from ckptd.layouts.inventory import inventory_of
from ckptd.model.access import PRIVATE
from ckptd.model.structs import replace
from ckptd.model.tasks import Receipt
from ckptd.store import archive, documents
from ckptd.store.copying import Duplicator, keep_as_private
from ckptd.verify.digest import digest_of_file
from ckptd.verify.sweep import Progress

OTHER_FILES = "other-files"


def write_archive(
    described: Described,
    inventory: Inventory,
    folder: Path,
    receipt: Receipt,
    metadata: Mapping[str, str],
    progress: Progress,
) -> None:
    """Write it, read it back, and commit it. `receipt` has the digests with which the save was verified.

    Raises CkptdError or OSError.
    """
    save = described.parsed.candidate
    archive.begin(folder)
    keep_as_private(folder, save)
    written, copied = [], dict[Path, Path]()
    for weights, place in zip(inventory.sets, archive.folders_of_sets(folder, inventory.sets), strict=True):
        request = ExportRequest(save, place, metadata=metadata, weights=weights)
        exported = export(request, progress, described=described)
        check_export(weights, exported.path, progress)
        written += [place / name for name in exported.files]
        copied = {source: place / name for name, source in exported.copies.items()} | copied
    written += _write_other_files(described, inventory, folder / OTHER_FILES, copied, progress)
    digests = {path: digest_of_file(path, progress) for path in written}
    for name, digest in receipt.sources.items():
        if (copy := copied.get(save.run / name)) and digests[copy] != digest:
            raise Damaged(f"{copy} differs from {save.run / name} as that was verified")
    files = {str(path.relative_to(folder)): digest for path, digest in digests.items()}
    archive.commit(folder, replace(receipt, files=files))


def _write_other_files(
    described: Described, inventory: Inventory, folder: Path, copied: dict[Path, Path], progress: Progress
) -> list[Path]:
    """Write what no export holds, and return the files. Whole copies are added to `copied`, by source."""
    parsed, written = described.parsed, []

    def place_of(name: str) -> Path:
        path = folder / os.path.normpath(f"/{name}").lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # from an attempt that was cut short
        return path

    # A trainer's arguments may hold a token.
    access = PRIVATE._replace(owner=access_for_copy([parsed.path(inventory.sets[0].file)]).owner)
    for file in (file for file in inventory.copied_files if parsed.path(file) not in copied):
        written.append(copied.setdefault(parsed.path(file), place_of(file)))
        Duplicator(progress).duplicate(parsed.path(file), written[-1], access)
    for name, content in inventory.extracts.items():
        written.append(place_of(name))
        with create_file(written[-1], access) as new:
            new.write(content)
    for name, attributes in inventory_of(parsed.candidate).items():
        if attributes.link:
            os.symlink(attributes.link, place_of(name.removeprefix(f"{parsed.candidate.entries[0]}/")))
    for path in {*written, *(path.parent for path in written)}:
        documents.sync_path(path)
    return written
