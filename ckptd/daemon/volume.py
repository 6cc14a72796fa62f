"""Takes a volume from what is on disk to what should be there: scan, read, plan, apply, publish."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

from ckptd.config.settings import Settings, Watch
from ckptd.daemon.agenda import Agenda, LastPass, is_worth_it, jobs_in
from ckptd.daemon.copies import discard_folders, take_copy
from ckptd.daemon.crew import Crew, Throttle
from ckptd.daemon.hooks import Hooks
from ckptd.daemon.log import log_event
from ckptd.daemon.pools import Pool, PoolKey, group
from ckptd.daemon.pruning import Pruner
from ckptd.daemon.reading import READING_KINDS, log_verified, take_reading
from ckptd.daemon.roster import Roster
from ckptd.daemon.volume_status import disk_problem, missing_after_pruning, shortfall, volume_status
from ckptd.daemon.ward import Ward
from ckptd.model.status import Report
from ckptd.retention.keep_set import why_surplus

_PRUNING_SLICE_S = 2.0
# Each slice costs about three looks, which in a very large run must not outweigh the deleting.
_LOOKS_IN_A_SLICE = 12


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
        self.last_scan, self.last_progress = time.time(), time.monotonic()
        self.crew = Crew(
            self.wake.set, throttle or Throttle(settings.read_limit), Throttle(settings.scrub_limit)
        )
        self.hooks = Hooks(self.wake.set, time.time())
        self.roster = Roster(entries, settings, preview, self._progress)
        self.wards = self.roster.wards
        self.pools: dict[PoolKey, Pool] = {}
        self.report = Report()
        self.is_blocked = False
        # For a last pass: the jobs that are still worth doing, and the time after which a save is too new.
        self.last_pass: LastPass | None = None
        self.not_after = math.inf
        self._hints: set[Path | None] = {None}
        self._hints_lock = threading.Lock()
        self._agendas: WeakKeyDictionary[Ward, Agenda] = WeakKeyDictionary()
        self._pruners: dict[PoolKey, Pruner] = defaultdict(lambda: Pruner(self._progress))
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

    def reconcile(self) -> None:
        began = time.monotonic()
        self.look()
        if self.preview:
            self._log_plan()
        else:
            self._apply(max(_PRUNING_SLICE_S, _LOOKS_IN_A_SLICE * (time.monotonic() - began)))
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
        touched = {*filter(None, hints), *due, *self.hooks.collect()}
        self._scan(None if None in hints else touched | {each.job.save.run for each in outcomes})
        for outcome in outcomes:
            if (ward := self.wards.get(outcome.job.save.run)) and outcome.status != "cancelled":
                (take_reading if outcome.job.kind in READING_KINDS else take_copy)(ward, outcome)
        self.plan()

    def plan(self) -> None:
        for ward in self.wards.values():
            ward.update()
            if ward.just_verified and not self.preview:
                log_verified(ward)
        self.pools = group(self.roster)
        for key, pool in self.pools.items():
            pool.measure(self._used.get(key))
            self._used[key] = pool.space.used_by_runs

    def doomed(self) -> set[tuple[Path, str]]:
        """The run and key of each save that the plan deletes now."""
        plans = [self._pruners[key].possible(pool, pool.plan()) for key, pool in self.pools.items()]
        return {(each.surplus.run, each.surplus.checkpoint.key) for plan in plans for each in plan}

    def take_stock(self) -> None:
        agendas = [self._agenda(ward) for ward in self.wards.values()]
        problems = [*self.roster.problems(), *self.hooks.problems.values()]
        volumes, blocked = [], set()
        for key, pool in self.pools.items():
            pruner, mount = self._pruners[key], self.roster.mount(key[0], pool.path)
            missing = missing_after_pruning(pool, pruner)
            volumes.append(volume_status(pool, mount, pruner, missing, self.last_scan))
            if problem := disk_problem(pool, pruner, missing):
                problems.append(problem)
                blocked.add(key)
                if key not in self._blocked and not self.preview:
                    self.hooks.announce_blocked(self.entries, problem)
        for ward in self.wards.values():
            problems += [*ward.findings, *ward.obstacles.values()]
        self._blocked, self.is_blocked = blocked, any(disk.has_threshold for _, disk in blocked)
        is_ready = self.report.ready or all(each.is_ready for each in agendas)
        runs = sorted((each.status for each in agendas if each.status.states), key=lambda run: run.path)
        self.report = Report(is_ready, tuple(volumes), tuple(runs), tuple(problems))

    def close(self) -> None:
        self.crew.close()
        self.hooks.close()
        for ward in self.wards.values():
            ward.release()

    def _progress(self) -> None:
        self.last_progress = time.monotonic()

    def _scan(self, folders: Collection[Path] | None) -> None:
        if folders is None:
            self.last_scan = time.time()
            self.crew.allow_retries()
        if folders is None or folders:
            self.roster.scan(folders)
            self._used.clear()

    def _agenda(self, ward: Ward) -> Agenda:
        agenda = self._agendas.get(ward)
        if not (agenda and agenda.holds_for(ward, self.last_scan)):
            root = self.roster.root_of(ward.run.path)
            agenda = self._agendas[ward] = Agenda(ward, root, self.settings.ray, self.last_scan)
            if self.hooks.announce(ward):
                self.hint(ward.run.path)
        return agenda

    def _log_plan(self) -> None:
        before, self._logged = self._logged, self.doomed()
        for run, key in sorted(self._logged - before):
            checkpoint = self.wards[run].checkpoints[key]
            log_event(
                "would-delete", run / checkpoint.path, why_surplus(checkpoint, self.wards[run].policy.keep)
            )

    def _apply(self, seconds: float) -> None:
        for ward in self.wards.values():
            if discard_folders(ward, self._agenda(ward).wishes.unwanted):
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
        elif pool.is_known and not plan.deletions and shortfall(pool, plan.missing).bytes:
            for ward in pool.wards:
                if discard_folders(ward, self._agenda(ward).wishes.exports):
                    self.hint(ward.run.path)
                    break

    def _wished_bytes(self, pool: Pool) -> int:
        """Only if they can be had: history must not be spent on an export that will not fit anyway."""
        wished = sum(size for ward in pool.wards for _, size in self._agenda(ward).wishes.jobs)
        return wished if wished and pool.plan(wished).missing.bytes <= 0 else 0

    def _schedule(self) -> None:
        self.crew.assign(
            job
            for pool in self.pools.values()
            for job in jobs_in(pool, [self._agenda(ward) for ward in pool.wards])
            if job.save.changed <= self.not_after and is_worth_it(job, self.last_pass)
        )
