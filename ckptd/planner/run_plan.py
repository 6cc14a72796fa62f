"""The plan for one run: what to keep and why, what is surplus, and what to read and copy."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property

from msgspec import Struct

from ckptd.history.late_scores import passes_others_at
from ckptd.history.selection import is_resume_point_known
from ckptd.history.succession import Succession
from ckptd.mirror.plan.mirror_plan import MirrorPlan, plan_mirror
from ckptd.mirror.plan.report import behind_at, mirror_problems, mirror_status
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.findings import State
from ckptd.model.problems import Problem
from ckptd.model.reasons import Reason, Why
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.status import RunStatus
from ckptd.model.structs import replace
from ckptd.model.tasks import Export, Task, TaskId
from ckptd.planner.attempts import lock_id, mirror_id
from ckptd.planner.copies import (
    Discard,
    ExportPlan,
    archive_task,
    plan_exports,
)
from ckptd.planner.guarding import guard_tasks, spare_copies, surplus_copies, unfinished_copies
from ckptd.planner.inputs import RunTotals
from ckptd.planner.problems import run_problems
from ckptd.planner.reads import awaiting_reading, probe_task, read_tasks, scrub_task
from ckptd.planner.run_status import run_status
from ckptd.planner.stalls import last_save, stalls_at
from ckptd.planner.trash import mark_for_trash, plan_trash
from ckptd.retention.forecast import lasting_growth, once_settled
from ckptd.retention.guard_copies import guarded_until, keep_duplicates, worth_guarding
from ckptd.retention.keep_set import kept_successors, reasons_to_keep, to_archive
from ckptd.retention.missing_scores import why_best_is_unknown
from ckptd.retention.node_shares import keep_shares, with_uncommitted_unsettled
from ckptd.retention.partners import needed_by_partners
from ckptd.retention.rules import add_reasons
from ckptd.retention.safeguards import RESTORED_KEPT_S, recorded_best
from ckptd.retention.space import SaveRate, Surplus, save_rate
from ckptd.retention.unscored_saves import awaiting_scores
from ckptd.retention.watched_run import WatchedRun


class RunPlan(Struct, frozen=True, eq=False, dict=True):
    """The plan for one run. It holds until `run` changes, and at most until `valid_until`."""

    run: WatchedRun
    planned_at: float
    valid_until: float
    changes_at: float  # like `valid_until`, but leaving scrubs aside
    scrub_at: float  # when the first scrub is due, or was
    reasons: dict[str, list[Reason]]  # by key; a checkpoint that has none is surplus
    surplus: tuple[Surplus, ...]
    spare_copies: tuple[Surplus, ...]  # guard copies that give way before a save would fail
    tasks: tuple[Task, ...]
    unwanted: tuple[Discard, ...]
    expendable: tuple[Discard, ...]
    trash: tuple[Discard, ...]  # what may stay in it unless room is short
    rates: dict[str, SaveRate]  # by series
    problems: tuple[Problem, ...]
    mirror: MirrorPlan | None = None

    @property
    def snapshot(self) -> RunSnapshot:
        return self.run.snapshot

    @property
    def keep_texts(self) -> dict[str, list[str]]:
        return {key: [reason.text for reason in reasons] for key, reasons in self.reasons.items()}

    @cached_property
    def successors(self) -> dict[str, Succession]:
        """By key, the kept checkpoint that takes the place of each surplus one."""
        every = (kept_successors(series, self.reasons) for series in self.snapshot.as_whole.series)
        return {key: succession for found in every for key, succession in found.items()}

    @cached_property
    def awaiting_reading(self) -> frozenset[str]:
        """The keys of the checkpoints that are only pruned for room, since some around them are unread."""
        every = self.snapshot.series
        return frozenset(key for series in every for key in awaiting_reading(series, self.run.watched_since))

    @cached_property
    def work(self) -> frozenset[TaskId]:
        """The ids of all its tasks, possible deletions and expendable exports."""
        # A finished export is included so that its attempt is remembered if it is dropped.
        sources = (self.snapshot.checkpoints[discard.key] for discard in self.expendable if discard.key)
        exports = [TaskId.of(Export.kind, save.candidate) for save in sources]
        deletions = [surplus.deletion_id for surplus in (*self.surplus, *self.spare_copies)]
        lock = (
            [lock_id(self.snapshot.path)]
            if deletions or self.unwanted or self.expendable or self.trash
            else []
        )
        mirror = [mirror_id(self.snapshot.path)] if self.mirror and self.mirror.tasks else []
        return frozenset((*(task.id for task in self.tasks), *deletions, *exports, *lock, *mirror))

    @cached_property
    def soon_deleted(self) -> list[Checkpoint]:
        """Those of `soon_surplus` that the policy lets go."""
        is_pruned = self.run.policy.prune != "never"
        return [save for save in self.soon_surplus if is_pruned or save.location is Location.GUARD]

    @cached_property
    def soon_surplus(self) -> list[Checkpoint]:
        """The checkpoints that are kept only until they or others have been read and have settled."""
        policy, every = self.run.policy, self.snapshot.checkpoints.values()
        is_decided = all(save.settled and save.state is not State.UNVERIFIED for save in every)
        has_copies = any(save.location is Location.GUARD for save in every)
        if is_decided or not (has_copies or policy.keep.prunes):
            return []
        settled = [once_settled(series, and_verified=True) for series in self.snapshot.as_whole.series]
        reasons = _reasons(self.run, settled, self.planned_at)
        return [save for save in every if self.reasons[save.key] and not (save.probed and reasons[save.key])]

    @cached_property
    def status(self) -> RunStatus:
        status = run_status(self.run, self.rates, self.planned_at)
        return replace(status, mirror=mirror_status(self.run, self.mirror)) if self.mirror else status

    @cached_property
    def totals(self) -> RunTotals:
        snapshot = self.snapshot
        growth = sum(
            lasting_growth(series, rate, self.run.policy)
            for series in snapshot.series
            if (rate := self.rates.get(series.name)) and rate.live_until > self.planned_at
        )
        return RunTotals(
            path=snapshot.path,
            launch=snapshot.launch,
            status=self.status,
            rates=tuple(self.rates.values()),
            growth=growth,
            reclaimable=sum(surplus.checkpoint.candidate.footprint.bytes for surplus in self.surplus),
            trash=tuple(trashed.bytes for trashed in snapshot.trash),
            last_save=last_save(snapshot),
        )

    @cached_property
    def stalls_at(self) -> float:
        return stalls_at(self.run)

    @cached_property
    def is_ready(self) -> bool:
        """Whether its index can be trusted to name the resume point."""
        return self.run.role == "follower" or all(map(is_resume_point_known, self.snapshot.series))


def plan_run(run: WatchedRun, now: float) -> RunPlan:
    snapshot = run.snapshot
    whole = replace(run, snapshot=snapshot.as_whole)
    reasons = _reasons(whole, whole.snapshot.series, now)
    mirror = plan_mirror(run, run.mirror, now) if run.mirror and not snapshot.state_error else None
    awaited = mirror.awaited if mirror else frozenset()
    surplus: list[Surplus] = []
    for series in snapshot.series:
        surplus += mark_for_trash(run, series, list(_surplus(run, series, reasons, awaited)), reasons)
    emptied, trash = plan_trash(run, now) if run.role == "owner" and not snapshot.state_error else ([], [])
    rates = {series.name: rate for series in snapshot.series if (rate := save_rate(series))}
    # The times at which the plan changes though the run does not.
    changes = [rate.live_until for rate in rates.values()]
    changes += [guarded_until(series, run.policy) for series in snapshot.series]
    changes += [c.restored_at + RESTORED_KEPT_S for c in snapshot.checkpoints.values() if c.restored_at]
    changes += [trashed.deleted_at + run.policy.trash for trashed in snapshot.trash]
    if run.policy.wants_best:
        waiting = (c for key, c in snapshot.checkpoints.items() if reasons[key] and c.scored_at)
        changes += [passes_others_at(snapshot, save) for save in waiting]
    tasks: list[Task] = []
    scrubs: dict[Checkpoint, float] = {}
    exports, problems = ExportPlan([], [], []), list(run_problems(whole, reasons, now))
    if mirror:
        tasks += mirror.tasks
        problems += mirror_problems(whole, mirror, now)
        changes += filter(None, (mirror.valid_until, behind_at(mirror)))
    if run.role != "follower":
        tasks += [task for series in snapshot.series for task in read_tasks(series, run.policy.keep.prunes)]
        # The newest of these may hold a model after all.
        newest = (series.checkpoints[0] for series in snapshot.other_series)
        tasks += [probe_task(save, (6,)) for save in newest if not save.probed]
    if run.role == "owner" and not snapshot.state_error:
        scrubs = _scrub_times(run, reasons)
        exports = plan_exports(run, reasons)
        tasks += [scrub_task(checkpoint) for checkpoint, due in scrubs.items() if due < now]
        for series in whole.snapshot.series:
            wanted = worth_guarding(series, whole.snapshot.partners_of(series), run.policy, reasons, now)
            tasks += guard_tasks(run, series, [save for save in wanted if not save.share])
        tasks += filter(
            None, (archive_task(run, spare.checkpoint) for spare in surplus if spare.needs_archive)
        )
        tasks += exports.tasks
        exports.unwanted.extend(unfinished_copies(run, tasks))
    return RunPlan(
        run=run,
        planned_at=now,
        valid_until=min((when for when in (*changes, *scrubs.values()) if when >= now), default=math.inf),
        changes_at=min((when for when in changes if when >= now), default=math.inf),
        scrub_at=min(scrubs.values(), default=math.inf),
        reasons=reasons,
        surplus=tuple(surplus),
        spare_copies=tuple(
            spare for series in snapshot.series for spare in spare_copies(run, series, reasons)
        ),
        tasks=tuple(tasks),
        unwanted=(*emptied, *exports.unwanted),
        expendable=tuple(exports.expendable),
        trash=tuple(trash),
        rates=rates,
        problems=tuple(problems),
        mirror=mirror,
    )


def surplus_on_disk(run: WatchedRun, now: float) -> list[Checkpoint]:
    """Return the saves that `plan_run` gives up once any mirror has them, and plan nothing else."""
    whole = replace(run, snapshot=run.snapshot.as_whole)
    reasons = _reasons(whole, whole.snapshot.series, now)
    every = run.snapshot.series
    return [spare.checkpoint for series in every for spare in _surplus(run, series, reasons, frozenset())]


def _reasons(run: WatchedRun, every: Sequence[Series], now: float) -> dict[str, list[Reason]]:
    snapshot, reasons = run.snapshot, dict[str, list[Reason]]()
    every = list(map(with_uncommitted_unsettled, every))
    for series in every:
        # With two Lightning callbacks, a checkpoint of one series names the best of the other.
        others = (other for other in every if other is not series and _records_a_best(other))
        scores_unknown = bool(snapshot.score_error or why_best_is_unknown(run, series))
        reasons |= reasons_to_keep(
            series, run.policy, now, scores_unknown, recorded_best(others), snapshot.has_logs
        )
        add_reasons(reasons, awaiting_scores(run, series, now))
        add_reasons(reasons, keep_shares(series))
    needed: list[tuple[Checkpoint, Reason]] = []
    for series in every:
        needed += needed_by_partners(series, snapshot.partners_of(series, every), reasons)
    add_reasons(reasons, needed)
    for series in (series for series in every if series.duplicates):
        wanted = worth_guarding(series, snapshot.partners_of(series, every), run.policy, reasons, now)
        for copy, reason in keep_duplicates(series, wanted, run.policy, now):
            reasons[copy.key].append(reason)
    return reasons


def _records_a_best(series: Series) -> bool:
    return any(save.description.own_best for save in series.checkpoints)


def _surplus(
    run: WatchedRun, series: Series, reasons: Mapping[str, list[Reason]], awaited: Collection[str]
) -> Iterator[Surplus]:
    """Yield what nothing keeps: guard copies first, since they may be links to the rest, then the oldest."""
    policy = run.policy
    yield from surplus_copies(run, series, reasons, awaited)
    if policy.prune == "never":
        return
    archived = to_archive(series, policy)
    waits = policy.disk.has_threshold and policy.prune != "always"
    # Deleting a save before its copy would free nothing.
    copies = series.current_copies if policy.guard else {}
    waiting = {key for key, copy in copies.items() if Why.GUARD_COPY.reason() in reasons[copy.key]}
    waiting |= awaiting_reading(series, run.watched_since)
    for checkpoint in reversed(series.at(Location.RUN, Location.QUARANTINE)):
        if waits and not (checkpoint.probed or checkpoint.share) and checkpoint.location is Location.RUN:
            return  # the oldest history must go first, and a probe is quick
        if not reasons[checkpoint.key]:
            awaits_mirror = checkpoint.key in awaited
            waits_for_need = waits or awaits_mirror or checkpoint.key in waiting
            yield Surplus(checkpoint, waits_for_need, checkpoint.key in archived, awaits_mirror)


def _scrub_times(run: WatchedRun, reasons: Mapping[str, list[Reason]]) -> dict[Checkpoint, float]:
    if not (period := run.policy.scrub):
        return {}
    kept = (save for save in run.snapshot.checkpoints.values() if save.usable and reasons[save.key])
    return {save: (save.manifest.verified_at or 0) + period for save in kept}
