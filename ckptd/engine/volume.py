"""The watched paths that one thread looks after: it scans and measures them, and changes nothing."""

import errno
import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ckptd.catalog.passed_over import passed_over, unrecognised_problems
from ckptd.catalog.run import Run
from ckptd.catalog.tree import Catalog
from ckptd.config.settings import Settings, Watch
from ckptd.errors import UsageError
from ckptd.model.files import Listing, path_in
from ckptd.model.folder_rules import FolderRules
from ckptd.model.mirror import MirrorPlace, MirrorView
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.structs import replace
from ckptd.planner.inputs import DiskKey, DiskSnapshot, RunTotals, Stall, VolumeSnapshot
from ckptd.retention.watched_run import Role, RunGroup, WatchedRun, watched_runs
from ckptd.rights import real_path
from ckptd.store.deletion import pause_files
from ckptd.store.usage import UsageCounter
from ckptd.store.volumes import Mount, disk_usage, mount_of

# Up to this many checkpoints, each full scan lists them all.
_ALWAYS_LISTED = 1000
_QUIET_RESCAN_S = 7200.0
_LIVE_S = 86400.0

_with_folder_rules = functools.lru_cache(maxsize=4096)(Watch.with_folder_rules)


class Volume:
    """Gives the planner its input. With `inherit`, a run's stored options fill in what is not set."""

    def __init__(
        self,
        entries: Sequence[Watch],
        settings: Settings,
        inherit: bool = False,
        progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.entries, self._inherit, self._progress = entries, inherit, progress
        self.rescan = settings.rescan
        self._watched_anywhere = {entry.path for entry in settings.watch}
        self.catalog = Catalog({})
        self.policies: dict[Path, Watch] = {}  # by resolved root
        self.scanned_at = time.time()
        self.watched_since = math.inf  # only a daemon sets it
        self._roots: dict[Path, Path] = {}  # by run
        self._mounts: dict[int, Mount] = {}
        self._devices: dict[Path, int] = {}  # of each root, when it last held a run
        self._used: dict[DiskKey, int] = {}  # since the last scan
        self._counter = UsageCounter()
        self._problems: tuple[Problem, ...] = ()
        self._refused: list[Problem] = []

    def resolve_roots(self) -> dict[Path, Watch]:
        """Return where the watched paths lead now, without those that root may not follow."""
        roots, refused = {}, []
        for entry in self.entries:
            try:
                roots[real_path(entry.path)] = entry
            except UsageError as error:
                fix = "watch the folder itself, or run ckptd as that user"
                refused.append(Problem(ProblemCode.FOLDER_UNREADABLE, str(entry.path), str(error), fix))
        self._refused = refused
        return roots

    @property
    def checkpoint_count(self) -> int:
        return sum(len(run.listing.candidates) for run in self.catalog.runs.values())

    @property
    def quiet_since(self) -> float:
        """A run that has not changed since then counts as quiet."""
        return max(self.watched_since, self.scanned_at - _LIVE_S)

    def root_of(self, run: Run) -> Path:
        return self._roots[run.path]

    def policy_of(self, run: Run) -> Watch:
        policy = self.policies[self._roots[run.path]]
        return _with_folder_rules(policy, run.rules) if run.rules else policy

    def mirror_of(self, run: Run) -> MirrorPlace | None:
        place = self.policy_of(run).mirror_place
        return place.below("/".join(run.path.relative_to(self._roots[run.path]).parts)) if place else None

    def mount_of(self, listing: Listing) -> Mount:
        if listing.device not in self._mounts:
            self._mounts[listing.device] = mount_of(listing.path)
        return self._mounts[listing.device]

    def scan(self, hints: Collection[Path] | None = None) -> None:
        """List everything again, or only the folders that hold `hints`."""
        if hints is None:
            self.scanned_at = time.time()
            if (roots := self.resolve_roots()).keys() != self.policies.keys():
                options = {root: entry.read_options for root, entry in roots.items()}
                self.catalog = Catalog(
                    options,
                    self._inherit,
                    self._watched_anywhere,
                    progress=self._progress,
                    all_links=True,
                    lazy=True,
                )
                self.policies, self._roots = roots, {}
        elif not hints:
            return
        listed = self.catalog.scan(hints, skipped=self._quiet_folders() if hints is None else ())
        self._forget_sizes(hints, listed)
        self._roots = {
            path: self._roots.get(path) or self.catalog.root_of(path) or path for path in self.catalog.runs
        }
        self._used.clear()
        faults = (fault.problem for fault in self.catalog.rule_faults)
        self._problems = (*self._refused, *self._listing_problems(), *self._mount_problems(), *faults)

    def _quiet_folders(self) -> set[Path]:
        """Return the runs that this full scan may leave out, so that a large tree costs little while idle.

        They have not saved today, and no name in them has changed. Each still gets its turn.
        """
        runs, count, since = self.catalog.runs.values(), self.checkpoint_count, self.quiet_since
        if count <= _ALWAYS_LISTED:
            return set()
        share = max(_ALWAYS_LISTED, count * self.rescan / _QUIET_RESCAN_S)
        quiet = set()
        for run in sorted(runs, key=lambda run: run.listed_at):
            if share > 0 or run.listed_at + _QUIET_RESCAN_S < self.scanned_at:
                share -= len(run.listing.candidates)
            elif run.is_quiet_since(since) and not self.catalog.has_changed(run.path):
                quiet.add(run.path)
        return quiet

    def forget_usage(self) -> None:
        """Have a budget count everything again."""
        self._counter = UsageCounter()
        self._used.clear()

    def _forget_sizes(self, hints: Collection[Path] | None, listed: Collection[Path]) -> None:
        """Have a budget count again what a scan has looked at or been told of, or after a full one, all."""
        if hints is None:
            self.forget_usage()
            return
        if all(entry.disk.budget is None for entry in self.entries):
            return
        for folder in (
            *listed,
            *hints,
            *(hint.parent for hint in hints if hint not in self.catalog.listings),
        ):
            self._counter.forget(folder)
        for run in filter(None, map(self.catalog.runs.get, listed)):
            for entry in (entry for candidate in run.listing.candidates for entry in candidate.entries):
                self._counter.forget(path_in(run.path, entry), and_below=True)
            self._counter.forget(run.state.path, and_below=True)

    def snapshot(
        self,
        runs: Iterable[tuple[RunSnapshot, Role]],
        stalls: Mapping[DiskKey, Stall] = {},
        mirrors: Mapping[Path, MirrorView] = {},
        unloaded: Mapping[DiskKey, Iterable[RunTotals]] = {},
    ) -> VolumeSnapshot:
        disks = (
            replace(disk, stall=stalls.get(disk.key), unloaded=tuple(unloaded.get(disk.key, ())))
            for disk in self.disks(runs, mirrors)
        )
        unknown = passed_over(self.catalog)
        problems = (*self._problems, *unrecognised_problems(self.catalog, unknown))
        return VolumeSnapshot(tuple(disks), self.scanned_at, problems, tuple(unknown))

    def disks(
        self, runs: Iterable[tuple[RunSnapshot, Role]] = (), mirrors: Mapping[Path, MirrorView] = {}
    ) -> list[DiskSnapshot]:
        """Group the runs by filesystem and threshold, and measure each group's disk."""
        roots: dict[DiskKey, list[Path]] = defaultdict(list)
        for root, policy in self.policies.items():
            if not (listing := self.catalog.listings[root]).error:
                roots[DiskKey(listing.device, policy.disk)].append(root)
        members: dict[DiskKey, list[WatchedRun]] = {key: [] for key in roots}
        by_rules: dict[tuple[Path, FolderRules], list[tuple[RunSnapshot, Role]]] = defaultdict(list)
        for snapshot, role in runs:
            by_rules[self._roots[snapshot.path], self.catalog.runs[snapshot.path].rules].append(
                (snapshot, role)
            )
        groups = (
            RunGroup(root, _with_folder_rules(self.policies[root], rules), found)
            for (root, rules), found in by_rules.items()
        )
        for run in watched_runs(groups, mirrors, self.watched_since):
            members.setdefault(DiskKey(run.snapshot.listing.device, run.policy.disk), []).append(run)
        return [
            # A key without a root is that of a filesystem which is mounted below a watched path.
            self._measure(key, roots.get(key) or [run.snapshot.path for run in found], found)
            for key, found in members.items()
        ]

    def _measure(self, key: DiskKey, roots: list[Path], runs: list[WatchedRun]) -> DiskSnapshot:
        if key.limits.budget is not None and key not in self._used:
            beside = [run.state.path for run in filter(None, map(self.catalog.runs.get, roots))]
            self._used[key] = self._counter.total([*roots, *beside])
        paths = [run.snapshot.path for run in runs]
        return DiskSnapshot(
            key=key,
            path=roots[0],
            filesystem=self.mount_of(self.catalog.listings[roots[0]]).kind,
            usage=disk_usage(roots[0], self._used.get(key, 0)),
            runs=tuple(runs),
            paused={path: fault.file for path in paths for fault in self.catalog.runs[path].rules.faults}
            | pause_files([roots[0], *paths]),
        )

    def _listing_problems(self) -> Iterator[Problem]:
        for path, listing in self.catalog.listings.items():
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
                yield Problem(ProblemCode.ROOT_MISSING, str(path), "does not exist, or is not a folder", fix)

    def _mount_problems(self) -> Iterator[Problem]:
        """Report a mount that has gone, whose empty mount point must not pass for a root with no runs."""
        for root in self.policies:
            listing = self.catalog.listings[root]
            if listing.error or self._devices.get(root) == listing.device:
                continue
            if root in self._roots.values():
                self._devices[root] = listing.device
            elif root in self._devices:
                message = "is on another filesystem than before, and its runs are not there"
                fix = "mount it again; ckptd has forgotten nothing about its runs"
                yield Problem(ProblemCode.MOUNT_CHANGED, str(root), message, fix)
