"""The daemon's plan, made once, for `ls`, `why`, `doctor`, `retire` and `run --once --dry-run`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ckptd.catalog.index import stored_reasons
from ckptd.commands.mirror_preview import list_mirrors
from ckptd.config.settings import Settings
from ckptd.engine.reader import Reader
from ckptd.engine.volume import Volume
from ckptd.history.commits import identifier_of
from ckptd.history.wording import describe_findings, describe_suspicion
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.problems import ProblemCode
from ckptd.model.status import Report
from ckptd.planner.attempts import Attempts
from ckptd.planner.mirror_plan import MirrorPlan
from ckptd.planner.plan import Plan, make_plan
from ckptd.planner.report import build_report
from ckptd.planner.run_plan import RunPlan
from ckptd.retention.forecast import once_guarded, once_settled
from ckptd.retention.keep_set import why_surplus
from ckptd.retention.mirror_keep_set import mirror_policy


@dataclass(frozen=True)
class Planned:
    """What the plan does with one checkpoint, and why."""

    checkpoint: Checkpoint
    plan: Literal["keep", "surplus", "delete"]
    keep: tuple[str, ...]
    why: str


@dataclass(frozen=True)
class Preview:
    """A plan, with its report and, by run and key, a line for each checkpoint."""

    volume: Volume
    plan: Plan
    report: Report
    planned: dict[Path, dict[str, Planned]]
    runs: dict[Path, RunPlan]  # with those that are only in a mirror
    in_mirror: dict[Path, dict[str, Planned]]  # by run, and by the key of each commit's checkpoint

    @property
    def is_mirror_unreachable(self) -> bool:
        return any(each.code == ProblemCode.MIRROR_UNREACHABLE for each in self.report.problems)


def preview(settings: Settings, reader: Reader, quick: bool, inherit: bool = True) -> Preview:
    """Plan as the runs' owner would once their checkpoints had settled. `quick` only probes them."""
    volume = Volume(settings.watch, settings, inherit)
    volume.scan()
    settled = []
    for found in volume.catalog.runs.values():
        snapshot = reader.probe(found) if quick else reader.verify(found)
        policy = volume.policy_of(found)
        series = tuple(once_guarded(once_settled(each), policy, time.time()) for each in snapshot.series)
        settled.append(replace(snapshot, series=series))
    mirrors = list_mirrors(volume)
    as_owner = volume.snapshot(((each, "owner") for each in settled), mirrors=mirrors.views)
    plan = make_plan(as_owner, Attempts(), (), time.time())
    deleted = {each.checkpoint for each in plan.deletions}
    paused = {folder for disk in plan.snapshot.disks for folder in disk.paused}
    planned = {}
    for path, run in sorted(plan.runs.items()):
        # Given no rules of its own, a listing shows those by which the daemon last planned.
        shows_index = inherit and not run.run.policy.keep.prunes
        indexed = stored_reasons(run.snapshot) if shows_index else {}
        if checkpoints := run.snapshot.checkpoints:
            planned[path] = {
                key: _planned(run, each, indexed.get(key), each in deleted, path in paused)
                for key, each in checkpoints.items()
            }
    runs, report = dict(sorted((plan.runs | mirrors.only_mirrored).items())), build_report(plan)
    elsewhere = (problem for run in mirrors.only_mirrored.values() for problem in run.problems)
    # A path that is still to be restored is not missing.
    restorable = {str(run.run.root) for run in mirrors.only_mirrored.values()}
    own = (p for p in report.problems if not (p.code == ProblemCode.ROOT_MISSING and p.path in restorable))
    report = replace(report, problems=(*own, *mirrors.problems, *elsewhere))
    in_mirror = {
        path: {
            each.key: _planned_in_mirror(run, run.mirror, each, path in paused)
            for series in run.mirror.comparison.stored
            for each in series.checkpoints
        }
        for path, run in runs.items()
        if run.mirror
    }
    return Preview(volume, plan, report, planned, runs, in_mirror)


def _planned_in_mirror(run: RunPlan, mirror: MirrorPlan, stored: Checkpoint, is_paused: bool) -> Planned:
    reasons = tuple(reason.text for reason in mirror.reasons[stored.key])
    remarks = [describe_findings(stored), describe_suspicion(stored), *reasons]
    if reasons:
        return Planned(stored, "keep", reasons, "; ".join(filter(None, remarks)))
    remarks.append(why_surplus(stored, mirror_policy(run.run.policy).keep))
    is_deleted = not is_paused and any(each.identifier == identifier_of(stored) for each in mirror.deletions)
    return Planned(stored, "delete" if is_deleted else "surplus", (), "; ".join(filter(None, remarks)))


def _planned(
    run: RunPlan, checkpoint: Checkpoint, indexed: Sequence[str] | None, is_deleted: bool, is_paused: bool
) -> Planned:
    reasons = [reason.text for reason in run.reasons[checkpoint.key]]
    if indexed is not None:
        reasons = list(dict.fromkeys([*indexed, *checkpoint.holds]))
    remarks = [
        describe_findings(checkpoint),
        describe_suspicion(checkpoint),
        "in quarantine" if checkpoint.location is Location.QUARANTINE else "",
    ]
    if reasons:
        return Planned(checkpoint, "keep", tuple(reasons), "; ".join(filter(None, [*remarks, *reasons])))
    remarks.append(why_surplus(checkpoint, run.run.policy.keep))
    if is_paused or run.run.policy.prune == "never":
        remarks.append("pruning is off")
    elif not is_deleted and run.mirror and checkpoint.key in run.mirror.awaited:
        remarks.append("stays until the mirror has it, unless room is needed")
    elif not is_deleted and checkpoint.key in run.awaiting_reading:
        remarks.append("stays until the saves around it are verified, unless room is needed")
    elif not is_deleted and indexed is None:
        remarks.append("stays until room is needed")
    return Planned(checkpoint, "delete" if is_deleted else "surplus", (), "; ".join(filter(None, remarks)))
