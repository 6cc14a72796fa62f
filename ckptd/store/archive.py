"""Where the weights of pruned saves go. ckptd only ever adds to an archive."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import quote

from ckptd.errors import TryAgain
from ckptd.export.publishing import STAGING_PREFIX
from ckptd.layouts.weights import WeightSet
from ckptd.model.own_files import ARCHIVE_RECEIPT
from ckptd.model.tasks import Receipt
from ckptd.names.parser import stem_of
from ckptd.store import documents, journal
from ckptd.store.files import remove_tree
from ckptd.store.state import StateFolder, entries_of
from ckptd.store.volumes import absent_mount_above
from ckptd.verify.digest import digest_of_file

_UNFINISHED = ".ckptd-unfinished"


def place_for(archive_dir: Path, receipt: Receipt) -> Path:
    """Return the folder for this save, which holds nothing or an earlier copy of the same weights."""
    name = stem_of(receipt.source)
    for folder in (archive_dir / name, archive_dir / f"{name}-{receipt.identity[:8]}"):
        try:
            if documents.read(folder / ARCHIVE_RECEIPT, Receipt).identity == receipt.identity:
                return folder
        except (FileNotFoundError, ValueError):
            if not os.path.lexists(folder) or (folder / _UNFINISHED).exists() or not os.listdir(folder):
                return folder
    raise FileExistsError(f"{folder} holds something else")


def is_whole(folder: Path, receipt: Receipt, progress: Callable[[int], None]) -> bool:
    """Whether the folder was made from the save as it is now, and every file there still has its digest."""
    try:
        stored = documents.read(folder / ARCHIVE_RECEIPT, Receipt)
        if not stored.files or Counter(receipt.sources.values()) - Counter(stored.sources.values()):
            return False
        return all(digest_of_file(folder / name, progress) == digest for name, digest in stored.files.items())
    except (FileNotFoundError, ValueError):
        return False


def folders_of_sets(folder: Path, sets: Sequence[WeightSet]) -> list[Path]:
    """Return the folder for each set of weights. The first is the model, and goes into `folder` itself."""
    keys = [weights.key for weights in sets]
    names = (
        f"{weight_set.file}:{weight_set.key}" if keys.count(weight_set.key) > 1 else weight_set.key
        for weight_set in sets[1:]
    )
    return [folder, *(folder / f"weights-{quote(os.fsencode(name), safe='')}" for name in names)]


def check_mounted(archive: Path, state: StateFolder) -> None:
    """Raise TryAgain if the archive's mount seems absent. Its weights would land on the wrong disk."""
    if point := absent_mount_above(archive):
        raise TryAgain(f"{point} is in /etc/fstab and is not mounted, so {archive} is not the archive")
    if entries_of(archive):
        return
    if any(
        entry.event == "archived" and Path(entry.reason).is_relative_to(archive)
        for entry in journal.read(state)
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
