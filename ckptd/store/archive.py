"""Where the weights of pruned saves go. ckptd only ever adds to an archive."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from ckptd.errors import TryAgain
from ckptd.export.publishing import STAGING_PREFIX, finished_export
from ckptd.layouts.names import ARCHIVE_RECEIPT, stem_of
from ckptd.layouts.weights import WeightSet
from ckptd.model.tasks import Receipt
from ckptd.store import documents, journal
from ckptd.store.files import remove_tree
from ckptd.store.state import StateFolder, entries_of
from ckptd.store.volumes import absent_mount_above

_UNFINISHED = ".ckptd-unfinished"


def place_for(archive_dir: Path, receipt: Receipt) -> tuple[Path, bool]:
    """Return the folder for these weights, and whether they are in it already."""
    name = stem_of(receipt.source)
    for folder in (archive_dir / name, archive_dir / f"{name}-{receipt.identity[:8]}"):
        try:
            if documents.read(
                folder / ARCHIVE_RECEIPT, Receipt
            ).identity == receipt.identity and finished_export(folder):
                return folder, True
        except (FileNotFoundError, ValueError):
            if not os.path.lexists(folder) or (folder / _UNFINISHED).exists() or not os.listdir(folder):
                return folder, False
    raise FileExistsError(f"{folder} holds something else")


def folders_of_sets(folder: Path, sets: Sequence[WeightSet]) -> list[Path]:
    """Return the folder for each set of weights. The first is the model, and goes into `folder` itself."""
    keys = [weights.key for weights in sets]
    names = (f"{each.file}:{each.key}" if keys.count(each.key) > 1 else each.key for each in sets[1:])
    return [folder, *(folder / f"weights-{quote(os.fsencode(name), safe='')}" for name in names)]


def check_mounted(archive: Path, state: StateFolder) -> None:
    """Raise TryAgain if the archive's mount seems absent. Its weights would land on the wrong disk."""
    if point := absent_mount_above(archive):
        raise TryAgain(f"{point} is in /etc/fstab and is not mounted, so {archive} is not the archive")
    if entries_of(archive):
        return
    if any(
        each.event == "archived" and Path(each.reason).is_relative_to(archive) for each in journal.read(state)
    ):
        raise TryAgain(
            f"{archive} held weights of this run, and is now missing or empty; mount it or, "
            "if it was emptied on purpose, put any file in it"
        )


def begin(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _UNFINISHED).touch()
    for name in os.listdir(folder):
        if name.startswith(STAGING_PREFIX):
            remove_tree(folder / name)


def commit(folder: Path, receipt: Receipt) -> None:
    documents.replace_file(folder / ARCHIVE_RECEIPT, documents.encode(receipt, indent=1))
    (folder / _UNFINISHED).unlink()
    for parent in folder.parents:
        if os.access(parent, os.W_OK):  # one that we may just have made
            documents.sync_path(parent)
