"""Checks, before ckptd exits, that the mirrors hold what they should, whoever was to send it."""

import time
from collections.abc import Iterator
from pathlib import Path

from ckptd.engine.policy_clash import is_mirrored_alike
from ckptd.engine.volume import Volume
from ckptd.errors import CkptdError
from ckptd.mirror.local.link import read_link
from ckptd.mirror.plan.gaps import Gap, gaps_in
from ckptd.mirror.plan.mirror_plan import MirrorPlan, plan_mirror
from ckptd.mirror.remote.records import RunMirror
from ckptd.model.mirror import MirrorPlace, MirrorView
from ckptd.model.problems import ProblemCode
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.tasks import Sync, Upload
from ckptd.planner.plan import Plan
from ckptd.planner.run_plan import RunPlan
from ckptd.store.deletion import pause_files
from ckptd.store.state import StateFolder


class MirrorCheck:
    """One look at the mirrors of a volume. Saves that were written after `cutoff` are left out."""

    def __init__(self, volume: Volume, cutoff: float, is_draining: bool, ends_a_job: bool = False) -> None:
        self._volume, self._cutoff, self._is_draining = volume, cutoff, is_draining
        self._ends_a_job = ends_a_job
        self._failed: dict[str, str] = {}  # by store, so that a dead one is not asked for every run

    def gaps(self, plan: Plan) -> list[Gap]:
        """Return what is lacking. `may_close` is set on those that are worth waiting for."""
        gaps = list(self._unseen(plan))
        for path, run in plan.runs.items():
            if _has_saves(run.snapshot) and (
                place := self._volume.mirror_of(self._volume.catalog.runs[path])
            ):
                gaps += self._of_run(run, place)
        return gaps

    def _unseen(self, plan: Plan) -> Iterator[Gap]:
        """Yield the places that may hold saves of which ckptd knows nothing."""
        roots = [root for root, policy in self._volume.policies.items() if policy.mirror.to]
        for problem in plan.snapshot.problems:
            path = Path(problem.path)
            if not any(map(path.is_relative_to, roots)):
                continue
            if problem.code == ProblemCode.UNRECOGNISED:
                yield Gap(path, "what is unrecognised there may be saves, and is not sent")
            elif problem.code in (ProblemCode.FOLDER_UNREADABLE, ProblemCode.MOUNT_CHANGED):
                yield Gap(path, problem.message)

    def _of_run(self, run: RunPlan, place: MirrorPlace) -> list[Gap]:
        snapshot = run.snapshot
        if snapshot.state_error:
            return [Gap(snapshot.path, f"nothing is sent to {place}, because {snapshot.state_error}")]
        if run.mirror:
            gaps, will_be_sent = self._of_own_run(run, run.mirror), self._has_urgent_work(run)
        else:
            gaps = self._of_others_run(run, place)
            will_be_sent = run.run.role == "follower" and is_mirrored_alike(
                snapshot.state_folder, run.run.policy, place
            )
        if self._is_draining or (self._ends_a_job and run.mirror):
            return [gap._replace(may_close=gap.is_urgent and will_be_sent) for gap in gaps]
        # This daemon has tried all that it can by now, but another owner may still be at work.
        return [gap._replace(may_close=gap.may_close and will_be_sent and not run.mirror) for gap in gaps]

    def _of_own_run(self, run: RunPlan, mirror: MirrorPlan) -> list[Gap]:
        """Go by the listing that the workers have made since finishing began."""
        view = mirror.view
        gaps = list(gaps_in(run.run, mirror, self._cutoff)) if view.listing else []
        if view.listing is None or (view.is_stale and not self._is_draining):
            gaps.append(Gap(run.snapshot.path, f"{view.place} cannot be listed", is_urgent=True))
        return gaps

    def _has_urgent_work(self, run: RunPlan) -> bool:
        """Whether a task that the drain would do is left, since it has failed and waits for its next try."""
        for task in (task for task in run.tasks if task.is_urgent):
            if isinstance(task, Sync):
                return True
            save = run.snapshot.candidates[task.key if isinstance(task, Upload) else task.candidate.key]
            if save.manifest.quiet_since <= self._cutoff:
                return True
        return False

    def _of_others_run(self, run: RunPlan, place: MirrorPlace) -> list[Gap]:
        """List the mirror here, since this daemon's workers leave the run to its owner."""
        if place.root not in self._failed:
            try:
                return self._list_and_compare(run, place)
            except CkptdError as error:
                self._failed[place.root] = str(error)
        return [Gap(run.snapshot.path, self._failed[place.root], is_urgent=True)]

    def _list_and_compare(self, run: RunPlan, place: MirrorPlace) -> list[Gap]:
        snapshot, mirror, now = run.snapshot, RunMirror(place), time.time()
        listing = mirror.listing()
        link = read_link(StateFolder(snapshot.path, snapshot.state_folder), place)
        is_paused = bool(pause_files([snapshot.path]))
        view = MirrorView(place, link, listing, now, since=now, is_paused_here=is_paused)
        plan = plan_mirror(run.run, view, now)
        gaps = list(gaps_in(run.run, plan, self._cutoff))
        for commit, missing in mirror.incomplete_among(listing, plan.to_check):
            gaps.append(Gap(snapshot.path, f"{commit.description.path} is damaged in {place}: {missing}"))
        return gaps


def _has_saves(snapshot: RunSnapshot) -> bool:
    """Whether it has files of its own that hold a model, or may prove to."""
    has_weights = any(save.description.has_weights for save in snapshot.checkpoints.values())
    is_a_run = snapshot.listing.has_state or has_weights or not snapshot.is_probed
    return snapshot.has_own_checkpoints and is_a_run
