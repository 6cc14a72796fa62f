"""The runs under a volume's watched paths, each with its ward."""

import errno
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from ckptd.config.settings import Settings, Watch
from ckptd.daemon.ward import Ward
from ckptd.model.problems import Problem, ProblemCode
from ckptd.store.volumes import Mount, mount_of
from ckptd.survey.tree import Tree


class Roster:
    def __init__(
        self, entries: Sequence[Watch], settings: Settings, preview: bool, progress: Callable[[], None]
    ) -> None:
        self._entries, self._preview, self._progress = entries, preview, progress
        self._watched_anywhere = {entry.path for entry in settings.watch}
        self.tree = Tree({})
        self.policies: dict[Path, Watch] = {}
        self.wards: dict[Path, Ward] = {}
        self._mounts: dict[int, Mount] = {}
        self._devices: dict[Path, int] = {}  # of each root, when it last held a run

    def roots(self) -> dict[Path, Watch]:
        """Where the watched paths lead now."""
        return {Path(os.path.realpath(entry.path)): entry for entry in self._entries}

    def root_of(self, run: Path) -> Path:
        return self.tree.root_of(run) or run

    def mount(self, device: int, path: Path) -> Mount:
        if device not in self._mounts:
            self._mounts[device] = mount_of(path)
        return self._mounts[device]

    def scan(self, folders: Collection[Path] | None) -> None:
        """Only `folders` or, with None, everything."""
        is_full = folders is None
        if is_full and (roots := self.roots()).keys() != self.policies.keys():
            views = {root: entry.view for root, entry in roots.items()}
            self.tree = Tree(views, self._preview, self._watched_anywhere, progress=self._progress)
            self.policies = roots
        self.tree.scan(folders)
        for path in [path for path, ward in self.wards.items() if self.tree.runs.get(path) is not ward.run]:
            self.wards.pop(path).release()
        for path, run in self.tree.runs.items():
            if path not in self.wards:
                policy, mount = self.policies[self.root_of(path)], self.mount(run.listing.device, path)
                self.wards[path] = Ward(run, policy, mount, self._preview)
            elif is_full or self.wards[path].role == "follower":
                self.wards[path].claim()
        for ward in self.wards.values() if is_full else ():
            ward.tidy()
            ward.look_at_the_clock()

    def problems(self) -> list[Problem]:
        return [*self._listing_problems(), *self._mount_problems()]

    def _listing_problems(self) -> Iterator[Problem]:
        for path, listing in self.tree.listings.items():
            if not (error := listing.error):
                continue
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                is_denied = isinstance(error, PermissionError)
                fix = "run ckptd as the user who trains" if is_denied else "check the mount"
                yield Problem(
                    ProblemCode.FOLDER_UNREADABLE, str(path), f"cannot be listed: {error.strerror}", fix
                )
            elif path in self.policies:
                fix = "check the path and its mount; it is picked up as soon as it appears"
                yield Problem(ProblemCode.ROOT_MISSING, str(path), "is not there, or is no folder", fix)

    def _mount_problems(self) -> Iterator[Problem]:
        """A mount that has gone leaves its empty mount point. That must not pass for a root with no runs."""
        for root in self.policies:
            listing = self.tree.listings[root]
            if listing.error or self._devices.get(root) == listing.device:
                continue
            if any(run.is_relative_to(root) for run in self.wards):
                self._devices[root] = listing.device
            elif root in self._devices:
                message = "is on another filesystem than before, and its runs are not there"
                fix = "mount it again; nothing of theirs is forgotten"
                yield Problem(ProblemCode.MOUNT_CHANGED, str(root), message, fix)
