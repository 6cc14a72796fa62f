"""The daemon's plan, made once, for `ls`, `why`, `doctor`, `retire` and `run --once --dry-run`."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct

from ckptd.config.settings import Settings
from ckptd.engine.reader import Reader
from ckptd.engine.volume import Volume
from ckptd.history.wording import describe_findings, describe_suspicion
from ckptd.mirror.plan.commits import identifier_of
from ckptd.mirror.plan.keep_set import mirror_policy
from ckptd.mirror.plan.mirror_plan import MirrorPlan
from ckptd.mirror.restore.preview import list_mirrors
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.findings import State
from ckptd.model.problems import ProblemCode
from ckptd.model.status import Report
from ckptd.model.structs import replace
from ckptd.planner.attempts import Attempts
from ckptd.planner.inputs import VolumeSnapshot
from ckptd.planner.plan import Plan, make_plan
from ckptd.planner.report import build_report
from ckptd.planner.run_plan import RunPlan, plan_run
from ckptd.retention.forecast import once_guarded, once_settled
from ckptd.retention.keep_set import why_surplus
from ckptd.retention.space import Deletion
from ckptd.retention.watched_run import WatchedRun

# What a run's state folder may fill in: nothing, how the run was last read, or the keep rules too.
Inherit = Literal["nothing", "options", "rules"]


class Planned(Struct, frozen=True):
    """What the plan does with one checkpoint, and why."""

    checkpoint: Checkpoint
    plan: Literal["keep", "surplus", "delete"]
    keep: tuple[str, ...]
    why: str
    to_trash: bool = False


class Preview(Struct, frozen=True):
    """A plan, with its report and, by run and key, a line for each checkpoint."""

    volume: Volume
    plan: Plan
    report: Report
    planned: dict[Path, dict[str, Planned]]
    runs: dict[Path, RunPlan]  # with those that are only in a mirror
    in_mirror: dict[Path, dict[str, Planned]]  # by run, and by the key of each commit's checkpoint
    by_daemons_rules: frozenset[Path]  # the runs that were planned by the rules in their state folders

    @property
    def is_mirror_unreachable(self) -> bool:
        return any(problem.code == ProblemCode.MIRROR_UNREACHABLE for problem in self.report.problems)


def preview(
    settings: Settings,
    reader: Reader,
    quick: bool,
    inherit: Inherit = "options",
    only: Sequence[Path] = (),
    assume_good: bool = False,
) -> Preview:
    """Plan as the runs' owner would once their checkpoints had settled. `quick` only probes them.

    With `only`, the runs outside those folders are probed and planned, but not shown. With `assume_good`,
    an unverified checkpoint counts as good, which is only for estimates.
    """

    def is_shown(path: Path) -> bool:
        return not only or any(map(path.is_relative_to, only))

    volume = Volume(settings.watch, settings, inherit != "nothing")
    volume.scan()
    settled, stored = [], {}
    for found in volume.catalog.runs.values():
        snapshot = reader.verify(found) if is_shown(found.path) and not quick else reader.probe(found)
        policy = volume.policy_of(found)
        if inherit == "rules" and (rules := found.state.last_rules()):
            policy = policy.with_rules(rules, found.options.metrics).with_folder_rules(found.rules)
            policy = stored[found.path] = policy.model_copy(update={"scores": found.options.scores})
        guarded = tuple(once_guarded(once_settled(series), policy, time.time()) for series in snapshot.series)
        settled.append(replace(snapshot, series=guarded))
    mirrors = list_mirrors(volume)
    as_owner = volume.snapshot(((run, "owner") for run in settled), mirrors=mirrors.views)
    as_owner = _with_runs(
        as_owner, lambda run: replace(run, policy=stored.get(run.snapshot.path, run.policy))
    )
    plan = make_plan(as_owner, Attempts(), (), time.time())
    report = build_report(plan)  # of what is known, whatever is assumed below
    if assume_good:
        plan = make_plan(_with_runs(plan.snapshot, _as_if_verified), Attempts(), (), time.time(), plan)
    deleted = {deletion.checkpoint: deletion for deletion in plan.deletions}
    paused = {folder: file for disk in plan.snapshot.disks for folder, file in disk.paused.items()}
    planned = {
        path: {
            key: _planned(run, save, deleted.get(save), paused.get(path), path in stored)
            for key, save in run.snapshot.checkpoints.items()
        }
        for path, run in sorted(plan.runs.items())
        if run.snapshot.checkpoints and is_shown(path)
    }
    runs = {path: run for path, run in sorted((plan.runs | mirrors.only_mirrored).items()) if is_shown(path)}
    elsewhere = (problem for run in mirrors.only_mirrored.values() for problem in run.problems)
    # A path that is still to be restored is not missing.
    restorable = {str(run.run.root) for run in mirrors.only_mirrored.values()}
    own = (p for p in report.problems if not (p.code == ProblemCode.ROOT_MISSING and p.path in restorable))
    problems = (
        problem
        for problem in (*own, *mirrors.problems, *elsewhere)
        if is_shown(Path(problem.path)) or any(path.is_relative_to(problem.path) for path in only)
    )
    report = replace(report, problems=tuple(problems))
    unknown = tuple(entry for entry in plan.snapshot.passed_over if is_shown(entry.path))
    plan = replace(plan, snapshot=replace(plan.snapshot, passed_over=unknown))
    in_mirror = {
        path: {
            save.key: _planned_in_mirror(run, run.mirror, save, path in paused)
            for series in run.mirror.comparison.stored
            for save in series.checkpoints
        }
        for path, run in runs.items()
        if run.mirror
    }
    return Preview(volume, plan, report, planned, runs, in_mirror, frozenset(stored))


def with_keep_rules(plan: RunPlan, **rules: object) -> RunPlan:
    """Plan a run again as its owner would with these settings of `keep`, whatever else sets them."""
    policy = plan.run.policy
    policy = policy.model_copy(update={"keep": policy.keep.model_copy(update=rules), "prune": "always"})
    return plan_run(replace(plan.run, policy=policy, mirror=None), plan.planned_at)


def what_to_inherit(settings: Settings, has_config: bool) -> Inherit:
    """Given rules, a listing shows what `run` would do with just those. Otherwise it shows the daemon's."""
    has_rules = any(entry.keep.prunes or entry.mirror.keep.prunes for entry in settings.watch)
    return "nothing" if has_rules or has_config else "rules"


def _as_if_verified(run: WatchedRun) -> WatchedRun:
    if not any(save.state is State.UNVERIFIED for save in run.snapshot.checkpoints.values()):
        return run
    every = tuple(once_settled(series, and_verified=True) for series in run.snapshot.series)
    return replace(run, snapshot=replace(run.snapshot, series=every))


def _with_runs(snapshot: VolumeSnapshot, changed: Callable[[WatchedRun], WatchedRun]) -> VolumeSnapshot:
    disks = (replace(disk, runs=tuple(map(changed, disk.runs))) for disk in snapshot.disks)
    return replace(snapshot, disks=tuple(disks))


def _planned_in_mirror(run: RunPlan, mirror: MirrorPlan, stored: Checkpoint, is_paused: bool) -> Planned:
    reasons = tuple(reason.text for reason in mirror.reasons[stored.key])
    remarks = [describe_findings(stored), describe_suspicion(stored), *reasons]
    if reasons:
        return Planned(stored, "keep", reasons, "; ".join(filter(None, remarks)))
    remarks.append(why_surplus(stored, mirror_policy(run.run.policy).keep))
    is_deleted = not is_paused and any(
        deletion.identifier == identifier_of(stored) for deletion in mirror.deletions
    )
    return Planned(stored, "delete" if is_deleted else "surplus", (), "; ".join(filter(None, remarks)))


def _planned(
    run: RunPlan,
    checkpoint: Checkpoint,
    deletion: Deletion | None,
    paused_by: Path | None,
    is_by_daemons_rules: bool,
) -> Planned:
    reasons = [reason.text for reason in run.reasons[checkpoint.key]]
    remarks = [
        describe_findings(checkpoint),
        describe_suspicion(checkpoint),
        "in quarantine" if checkpoint.location is Location.QUARANTINE else "",
        "only its guard copy is left" if checkpoint.location is Location.GUARD and reasons else "",
    ]
    if reasons:
        return Planned(checkpoint, "keep", tuple(reasons), "; ".join(filter(None, [*remarks, *reasons])))
    remarks.append(why_surplus(checkpoint, run.run.policy.keep))
    if deletion:
        why = "; ".join(filter(None, remarks))
        return Planned(checkpoint, "delete", (), why, deletion.surplus.to_trash)
    if paused_by:
        remarks.append(f"deletion is paused by {paused_by}")
    elif run.run.policy.prune == "never" and not is_by_daemons_rules:
        remarks.append("pruning is off")
    elif run.mirror and checkpoint.key in run.mirror.awaited:
        remarks.append("stays until the mirror has it, unless room is needed")
    elif checkpoint.key in run.awaiting_reading:
        remarks.append("stays until the saves around it are verified, unless room is needed")
    elif not is_by_daemons_rules:
        remarks.append("stays until room is needed")
    return Planned(checkpoint, "surplus", (), "; ".join(filter(None, remarks)))
