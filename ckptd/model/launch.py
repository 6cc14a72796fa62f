"""One start of a trainer that saves into a new folder each time."""

import os
from pathlib import Path
from typing import NamedTuple


class StoredLaunch(NamedTuple):
    """A `Launch` with its group as a path from its own folder, so that it holds wherever the run lies."""

    group: str
    number: int
    folder: str  # as a path from the group, which a copy of the folder does not fit

    def at(self, folder: Path) -> "Launch | None":
        group = os.path.normpath(folder / self.group)
        is_its_own = os.path.normpath(os.path.join(group, self.folder)) == str(folder)
        return Launch(folder, group, self.number) if is_its_own else None


class Launch(NamedTuple):
    """The launches of one `group` are one run. A folder that continues no other is its own group."""

    folder: Path
    group: str
    number: int = 0

    @property
    def is_alone(self) -> bool:
        return self.group == str(self.folder)

    @property
    def stored(self) -> StoredLaunch | None:
        there, back = os.path.relpath(self.group, self.folder), os.path.relpath(self.folder, self.group)
        return None if self.is_alone else StoredLaunch(there, self.number, back)

    def comes_after(self, other: "Launch") -> bool:
        return self.group == other.group and self.number > other.number

    def is_same_training(self, other: "Launch") -> bool:
        """Whether they are launches of one run, or folders such as `RUN` and `RUN/checkpoints`."""
        return (
            self.group == other.group
            or self.folder.parent == other.folder
            or other.folder.parent == self.folder
        )
