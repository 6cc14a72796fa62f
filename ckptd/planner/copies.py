"""Which copies a run should have: cached exports and archived weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ckptd.history.provenance import export_metadata
from ckptd.history.ranking import best
from ckptd.history.selection import newest_good
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.findings import State
from ckptd.model.reasons import Reason
from ckptd.model.snapshot import Trashed
from ckptd.model.tasks import Archive, Export, Receipt
from ckptd.planner.reads import export_task, is_tiny, request_for
from ckptd.retention.watched_run import WatchedRun


class Discard(NamedTuple):
    """A folder of ckptd's own that holds no checkpoint, and is to be removed."""

    run: Path
    folder: Path
    bytes: int = 0
    key: str | None = None  # the checkpoint whose holds cover it
    trashed: Trashed | None = None  # the save in it, if it lies in the trash
    pushed: tuple[int, int] | None = None  # by a new save: its sequence, and the credit that is left


class ExportPlan(NamedTuple):
    """What to do with a run's export cache."""

    tasks: list[Export]
    unwanted: list[Discard]
    # Exports that are wanted, but give way before any save does.
    expendable: list[Discard]


def archive_task(run: WatchedRun, checkpoint: Checkpoint) -> Archive | None:
    """Return the task, or None while the checkpoint is not verified."""
    to, identity = run.policy.archive.to, checkpoint.manifest.identity
    if not (to and identity and checkpoint.usable):
        return None
    return Archive(
        candidate=checkpoint.candidate,
        request=request_for(checkpoint),
        state_folder=run.snapshot.state_folder,
        to=to,
        folder=to / run.root.name / run.snapshot.path.relative_to(run.root),
        receipt=receipt_for(checkpoint, str(checkpoint.full_path)),
        metadata=export_metadata([checkpoint]),
        priority=(4, checkpoint.written),
    )


def receipt_for(verified: Checkpoint, source: str) -> Receipt:
    baseline = verified.manifest.baseline
    assert baseline
    return Receipt(source, baseline.identity, verified.step, verified.metrics, baseline.digests)


def plan_exports(run: WatchedRun, reasons: Mapping[str, list[Reason]]) -> ExportPlan:
    snapshot, exports_all = run.snapshot, run.policy.export == "all"
    plan, unclaimed = ExportPlan([], [], []), dict(snapshot.exports)
    for series in snapshot.series:
        wanted, premature = _wanted_exports(run, series, reasons)
        for checkpoint in series.available:
            if checkpoint not in wanted and not unclaimed:
                continue
            folder = snapshot.export_folder(checkpoint)
            cached = unclaimed.pop(folder, None)
            if checkpoint in wanted and checkpoint not in premature and not (cached and cached.weights):
                plan.tasks.append(export_task(snapshot, checkpoint))
            elif cached and folder not in snapshot.exports_in_use and all(h.is_pin for h in checkpoint.holds):
                is_wanted = (
                    checkpoint in wanted or checkpoint.is_pinned or (exports_all and checkpoint.usable)
                )
                discard = Discard(snapshot.path, folder, cached.bytes, checkpoint.key)
                (plan.expendable if is_wanted else plan.unwanted).append(discard)
    for folder in sorted(unclaimed.keys() - snapshot.exports_in_use):
        plan.unwanted.append(Discard(snapshot.path, folder, unclaimed[folder].bytes))
    return plan


def _wanted_exports(
    run: WatchedRun, series: Series, reasons: Mapping[str, list[Reason]]
) -> tuple[set[Checkpoint], set[Checkpoint]]:
    """Return the checkpoints that should have an export, and those of them for which it is too early."""
    if run.policy.export == "none" or series.is_final:
        return set(), set()
    newest = newest_good(series)
    wanted = set(filter(None, (newest, best(series, run.snapshot.options.metrics))))
    premature: set[Checkpoint] = set()
    if run.policy.export == "all":
        wanted |= {save for save in series.checkpoints if save.usable and reasons[save.key]}
    elif any(save.state is State.UNVERIFIED for save in series.checkpoints):
        # While others wait to be verified, the best so far is seldom the best.
        # Nor is the newest worth it if a tiny later one is about to take its place.
        latest = series.checkpoints[0]
        is_unread = latest.state is State.UNVERIFIED and latest.needs_verifying
        is_soon_replaced = is_unread and is_tiny(latest.candidate)
        premature = {save for save in wanted if is_soon_replaced or save is not newest}
    return {
        c for c in wanted if not c.description.safetensors and c.description.export_bytes is not None
    }, premature
