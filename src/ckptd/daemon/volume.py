"""Takes a volume from what is on disk to what should be there: scan, read, plan, apply, publish."""

import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ckptd.config.settings import Settings, Watch
from ckptd.daemon import copies, reporting
from ckptd.daemon.crew import Crew, Job, Throttle
from ckptd.daemon.events import note
from ckptd.daemon.hooks import Hooks
from ckptd.daemon.pools import Pool, PoolKey, group
from ckptd.daemon.pruning import Pruner
from ckptd.daemon.reading import log_verified, reading_jobs, take_reading
from ckptd.daemon.status import Report, RunStatus
from ckptd.daemon.ward import Ward
from ckptd.model import Problem
from ckptd.retention.keep_set import why_surplus
from ckptd.retention.room import Amount
from ckptd.store.volumes import Mount, mount_of
from ckptd.survey.tree import Tree

_PRUNING_SLICE_S = 2.0
_DERIVED_LASTS_S = 300.0

LastPass = Literal["everything", "no-scrubbing", "newest-only"]


def _belongs(job: Job, last_pass: LastPass | None) -> bool:
    if last_pass == "newest-only":
        return job.kind == "guard" or (job.kind in ("probe", "verify") and job.rank < 2)
    return job.kind != "scrub" or last_pass != "no-scrubbing"


@dataclass
class _Derived:
    """What follows from one revision of a ward's plan."""

    revision: int
    scan: float
    reads: list[Job]
    wishes: copies.Wishes
    status: RunStatus
    is_ready: bool


class Volume:
    """With `preview`, nothing on disk is written or deleted. All but `hint` belongs to one thread."""

    def __init__(
        self,
        entries: Sequence[Watch],
        settings: Settings,
        preview: bool = False,
        throttle: Throttle | None = None,
    ) -> None:
        self.entries, self.settings, self.preview = entries, settings, preview
        self.wake = threading.Event()
        self.started = self.last_scan = time.time()
        self.last_progress = time.monotonic()
        self.crew = Crew(
            self.wake.set, throttle or Throttle(settings.read_limit), Throttle(settings.scrub_limit)
        )
        self.hooks = Hooks(self.wake.set, self.started)
        self.tree = Tree({})
        self.wards: dict[Path, Ward] = {}
        self.pools: dict[PoolKey, Pool] = {}
        self.report = Report()
        self.is_blocked = False
        # For a last pass: the jobs that are still worth doing, and the time after which a save is too new.
        self.last_pass: LastPass | None = None
        self.not_after = math.inf
        self._policies: dict[Path, Watch] = {}
        self._hints: set[Path | None] = {None}
        self._hints_lock = threading.Lock()
        self._derived: dict[Path, _Derived] = {}
        self._pruners: dict[PoolKey, Pruner] = defaultdict(lambda: Pruner(self._progress))
        self._devices: dict[Path, int] = {}  # of each root, when it last held a run
        self._mounts: dict[int, Mount] = {}
        self._used: dict[PoolKey, int] = {}
        self._blocked: set[PoolKey] = set()
        self._logged: set[tuple[Path, str]] = set()

    def hint(self, path: Path | None) -> None:
        """Something at `path` may have changed or, with None, anywhere."""
        with self._hints_lock:
            self._hints.add(path)
        self.wake.set()

    @property
    def has_hints(self) -> bool:
        return bool(self._hints)

    @property
    def changes_at(self) -> float:
        return min((ward.run.changes_at for ward in self.wards.values()), default=math.inf)

    def roots(self) -> dict[Path, Watch]:
        return {Path(os.path.realpath(entry.path)): entry for entry in self.entries}

    def reconcile(self) -> None:
        began = time.monotonic()
        self.look()
        if self.preview:
            self._log_plan()
        else:
            self._apply(max(_PRUNING_SLICE_S, 4 * (time.monotonic() - began)))
        self._schedule()
        for ward in self.wards.values():
            ward.publish()
        self.take_stock()
        self._progress()

    def look(self) -> None:
        """Scan what may have changed, take in what the workers have read, and plan."""
        with self._hints_lock:
            hints, self._hints = self._hints, set()
        outcomes = self.crew.collect()
        due = {path for path, ward in self.wards.items() if ward.run.changes_at <= time.time()}
        touched = {
            *filter(None, hints),
            *due,
            *self.hooks.collect(),
            *(each.job.save.run for each in outcomes),
        }
        self._scan(None if None in hints else touched)
        for outcome in outcomes:
            if (ward := self.wards.get(outcome.job.save.run)) and outcome.status != "cancelled":
                is_reading = outcome.job.kind in ("probe", "verify", "scrub")
                (take_reading if is_reading else copies.take_copy)(ward, outcome)
        self.plan()

    def plan(self) -> None:
        for ward in self.wards.values():
            ward.update()
            if ward.just_verified and not self.preview:
                log_verified(ward)
        listings = self.tree.listings
        roots = [
            (root, listings[root].device, each.disk)
            for root, each in self._policies.items()
            if not listings[root].error
        ]
        self.pools = group(self.wards.values(), roots)
        for key, pool in self.pools.items():
            pool.measure(self._used.get(key))
            self._used[key] = pool.space.used_by_runs

    def doomed(self) -> set[tuple[Path, str]]:
        """The run and key of each save that the plan deletes now."""
        plans = [self._pruners[key].possible(pool, pool.plan()) for key, pool in self.pools.items()]
        return {(each.surplus.run, each.surplus.checkpoint.key) for plan in plans for each in plan}

    def close(self) -> None:
        self.crew.close()
        self.hooks.close()
        for ward in self.wards.values():
            ward.release()

    def _progress(self) -> None:
        self.last_progress = time.monotonic()

    def _scan(self, folders: Collection[Path] | None) -> None:
        if folders is None:
            self._resolve_roots()
            self.last_scan = time.time()
            self.crew.allow_retries()
        elif not folders:
            return
        self.tree.scan(folders)
        self._used.clear()
        for path in [path for path, ward in self.wards.items() if self.tree.runs.get(path) is not ward.run]:
            self.wards.pop(path).release()
            self._derived.pop(path, None)
        for path, run in self.tree.runs.items():
            if path not in self.wards:
                policy = self._policies[self.tree.root_of(path) or path]
                self.wards[path] = Ward(run, policy, self._mount(run.listing.device, path), self.preview)
            elif folders is None or self.wards[path].role == "follower":
                self.wards[path].claim()
        for ward in self.wards.values() if folders is None else ():
            ward.tidy()
            ward.look_at_the_clock()
            # Scrubs fall due and failed jobs may be retried with no change on disk.
            derived = self._derived.get(ward.run.path)
            if derived and self.last_scan - derived.scan > min(
                _DERIVED_LASTS_S, ward.policy.scrub or math.inf
            ):
                del self._derived[ward.run.path]

    def _resolve_roots(self) -> None:
        policies = self.roots()
        if policies.keys() != self._policies.keys():
            views = {root: entry.view for root, entry in policies.items()}
            elsewhere = {entry.path for entry in self.settings.watch}
            self.tree, self._policies = (
                Tree(views, self.preview, elsewhere, progress=self._progress),
                policies,
            )

    def _mount(self, device: int, path: Path) -> Mount:
        if device not in self._mounts:
            self._mounts[device] = mount_of(path)
        return self._mounts[device]

    def _derive(self, ward: Ward) -> _Derived:
        path = ward.run.path
        if path not in self._derived or self._derived[path].revision != ward.revision:
            self._derived[path] = _Derived(
                ward.revision,
                self.last_scan,
                list(reading_jobs(ward, self.settings.ray, self.last_scan)),
                copies.wishes_of(ward, self.tree.root_of(path) or path),
                reporting.run_status(ward),
                reporting.knows_its_resume_points(ward),
            )
            if self.hooks.announce(ward):
                self.hint(path)
        return self._derived[path]

    def _wished_bytes(self, pool: Pool) -> int:
        """Only if they can be had: history must not be spent on an export that will not fit anyway."""
        wished = sum(size for ward in pool.wards for _, size in self._derive(ward).wishes.jobs)
        return wished if wished and pool.plan(wished).missing.bytes <= 0 else 0

    def _log_plan(self) -> None:
        before, self._logged = self._logged, self.doomed()
        for run, key in sorted(self._logged - before):
            checkpoint = self.wards[run].checkpoints[key]
            note("would-delete", run / checkpoint.path, why_surplus(checkpoint, self.wards[run].policy.keep))

    def _apply(self, seconds: float) -> None:
        for ward in self.wards.values():
            if copies.discard_folders(ward, self._derive(ward).wishes.unwanted):
                self.hint(ward.run.path)
        for key in list(self.pools):
            if key in self.pools:
                self._make_room(key, seconds)

    def _make_room(self, key: PoolKey, seconds: float) -> None:
        pool, pruner = self.pools[key], self._pruners[key]
        plan = pool.plan(self._wished_bytes(pool))
        if runs := {each.surplus.run for each in pruner.possible(pool, plan)}:
            # The plan may rest on a listing as old as `rescan`, so only what survives a new one is done.
            self._scan(runs)
            self.plan()
            pool = self.pools.get(key, Pool(pool.disk))
            deletions = pruner.possible(pool, pool.plan(self._wished_bytes(pool)))
            pruner.prune(pool, [each for each in deletions if each.surplus.run in runs], seconds)
            self._scan({ward.run.path for ward in pool.wards} if pruner.stall else runs)
            self.plan()
            self.hint(min(runs))
        elif pool.is_known and not plan.deletions and reporting.shortfall(pool, plan.missing).bytes:
            for ward in pool.wards:
                if copies.discard_folders(ward, self._derive(ward).wishes.exports):
                    self.hint(ward.run.path)
                    break

    def _schedule(self) -> None:
        jobs = []
        for pool in self.pools.values():
            spare = -pool.needed().bytes
            for derived in map(self._derive, pool.wards):
                jobs += derived.reads
                for job, size in derived.wishes.jobs:
                    # A guarded copy may become the last good save, so it may dip below the threshold.
                    fits = (
                        size <= (pool.space.free - pool.reserve.bytes if job.kind == "guard" else spare)
                        or not size
                    )
                    jobs.append(job if fits else replace(job, may_start=False))
                    spare -= size if fits else 0
        self.crew.assign(
            job for job in jobs if job.save.changed <= self.not_after and _belongs(job, self.last_pass)
        )

    def take_stock(self) -> None:
        derived = [self._derive(ward) for ward in self.wards.values()]
        problems: list[Problem] = [*reporting.listing_problems(self.tree), *self.hooks.problems.values()]
        problems += reporting.mount_problems(self.tree, self._devices)
        volumes, blocked = [], set()
        for key, pool in self.pools.items():
            pruner, plan = self._pruners[key], pool.plan()
            frees = sum(each.frees for each in pruner.possible(pool, plan))
            missing = reporting.shortfall(pool, Amount(pool.needed().bytes - frees, plan.missing.inodes))
            volumes.append(
                reporting.volume_status(pool, self._mount(key[0], pool.path), pruner, missing, self.last_scan)
            )
            if problem := reporting.disk_problem(pool, pruner, missing):
                problems.append(problem)
                blocked.add(key)
                if key not in self._blocked and not self.preview:
                    self.hooks.announce_blocked(
                        {hook for entry in self.entries for hook in entry.hooks}, problem
                    )
        for ward in self.wards.values():
            problems += [*ward.findings, *ward.obstacles.values()]
        self._blocked, self.is_blocked = blocked, any(disk.has_threshold for _, disk in blocked)
        is_ready = self.report.ready or all(each.is_ready for each in derived)
        runs = sorted((each.status for each in derived if each.status.states), key=lambda run: run.path)
        self.report = Report(is_ready, tuple(volumes), tuple(runs), tuple(problems))
