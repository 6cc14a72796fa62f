"""Where the weights of pruned saves go. ckptd only ever adds to an archive."""

import os
from pathlib import Path

from ckptd.export.publishing import STAGING_PREFIX, finished_export
from ckptd.layouts.names import stem_of
from ckptd.model.tasks import Receipt
from ckptd.store import documents
from ckptd.store.deletion import remove_tree

_RECEIPT, _UNFINISHED = "ckptd-archive.json", ".ckptd-unfinished"


def place_for(archive_dir: Path, receipt: Receipt) -> tuple[Path, bool]:
    """The folder for these weights, and whether they are in it already."""
    name = stem_of(receipt.source)
    for folder in (archive_dir / name, archive_dir / f"{name}-{receipt.identity[:8]}"):
        try:
            if documents.read(folder / _RECEIPT, Receipt).identity == receipt.identity and finished_export(
                folder
            ):
                return folder, True
        except (FileNotFoundError, ValueError):
            if not os.path.lexists(folder) or (folder / _UNFINISHED).exists() or not os.listdir(folder):
                return folder, False
    raise FileExistsError(f"{folder} holds something else")


def begin(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _UNFINISHED).touch()
    for name in os.listdir(folder):
        if name.startswith(STAGING_PREFIX):
            remove_tree(folder / name)


def commit(folder: Path, receipt: Receipt) -> None:
    documents.replace_file(folder / _RECEIPT, documents.encode(receipt, indent=1))
    (folder / _UNFINISHED).unlink()
    for parent in folder.parents:
        if os.access(parent, os.W_OK):  # one that we may just have made
            documents.sync_path(parent)
