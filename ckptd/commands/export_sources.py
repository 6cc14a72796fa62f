"""Gets an export its saves, from the disk or the mirror, and keeps them readable until it ends."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ckptd.commands.resume import choose
from ckptd.engine.reader import Reader
from ckptd.errors import MirrorUnreachable
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.files import hashed_id
from ckptd.model.structs import replace
from ckptd.resume.query import Order, Query
from ckptd.resume.target import Target
from ckptd.rights import rights_of
from ckptd.store.files import remove_tree

if TYPE_CHECKING:
    from ckptd.mirror.restore.borrower import Borrower


class ExportSources:
    """The saves of one export. Its holds and its downloads, which lie beside `output`, last until `end`."""

    def __init__(self, target: Target, query: Query, output: Path, end: ExitStack) -> None:
        self.target, self.query, self.end = target, query, end
        self._output = output
        self._borrower: Borrower | None = None

    def first(self, reader: Reader) -> Checkpoint:
        """Return the save that answers the query, verified and held. Raises a CkptdError if none does."""
        query = replace(self.query, reader=reader)

        def on_disk() -> Checkpoint:
            return choose(self.target, query, restores=False).held_until(self.end)

        if query.mirror and not self.target.key:
            # Imported here, so that a run without a mirror does not pay for it.
            from ckptd.mirror.restore.borrower import Borrower
            from ckptd.mirror.restore.choice import without_the_mirror

            try:
                self._borrower = Borrower(self.target, self.query, self._new_scratch())
            except MirrorUnreachable as error:
                return without_the_mirror(error, query, on_disk)
        chosen = self.first_in(query.order, on_disk)
        assert chosen
        return chosen

    def first_in(self, order: Order, on_disk: Callable[[], Checkpoint | None]) -> Checkpoint | None:
        """Return the first save in the order. `on_disk` verifies and returns the first that the disk has."""
        return self._borrower.choose(order, on_disk) if self._borrower else on_disk()

    def readable(self, save: Checkpoint) -> Checkpoint:
        """Return a chosen save with files that lie on this machine."""
        return self._borrower.copies.get(save, save) if self._borrower else save

    def _new_scratch(self) -> Path:
        """Name a folder on the output's disk, which has more room than /tmp. The first download makes it."""
        parent = next((folder for folder in self._output.parents if folder.exists()), self._output)
        if self._output.is_dir() and (os.path.ismount(self._output) or not os.access(parent, os.W_OK)):
            parent = self._output
        prefix = f".ckptd-download-{hashed_id(self._output.name)}-"

        def remove() -> None:
            """Also remove what a killed export to the same folder has left."""
            for folder in parent.glob(f"{prefix}*"):
                with suppress(OSError), rights_of(parent):
                    remove_tree(folder)

        remove()
        self.end.callback(remove)
        return parent / f"{prefix}{os.urandom(4).hex()}"
