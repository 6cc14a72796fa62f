"""The mirrors of a volume's runs, and which of their uploads go on while the daemon ends."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ckptd.catalog.run import Run
from ckptd.mirror.local.mirrored_run import MirroredRun
from ckptd.model.mirror import MirrorPlace, MirrorView
from ckptd.model.nodes import NodeMarker
from ckptd.model.structs import replace
from ckptd.model.tasks import MirrorTask, Task, TaskId, TaskResult, Upload
from ckptd.planner.attempts import Attempts, mirror_id
from ckptd.planner.plan import Plan

# An upload is taken to fit if it would, were the link this much slower than it has been.
_MARGIN = 1.2


class Mirrors:
    """Has a `MirroredRun` for each owned run that has a mirror."""

    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self._runs: dict[Path, tuple[Run, MirroredRun]] = {}
        self._abandoned: set[TaskId] = set()
        self.ends_at = math.inf  # on the monotonic clock, after SIGTERM

    def views(
        self,
        places: Mapping[Run, MirrorPlace],
        running: Collection[TaskId],
        markers: Mapping[Path, NodeMarker],
    ) -> dict[Path, MirrorView]:
        """Follow exactly these runs, and return their views. `markers` go by the watched paths."""
        known, self._runs = self._runs, {}
        for run, place in places.items():
            is_known = run.path in known and known[run.path][0] is run
            self._runs[run.path] = (
                known[run.path] if is_known else (run, MirroredRun(run, place, self._attempts))
            )
        self._abandoned &= set(running)
        return {
            path: mirrored.refresh(
                running,
                self.ends_at < math.inf,
                next((m for root, m in markers.items() if path.is_relative_to(root)), None),
            )
            for path, (_, mirrored) in self._runs.items()
        }

    def take_result(self, task: MirrorTask, result: TaskResult) -> None:
        if task.run in self._runs:
            self._runs[task.run][1].take_result(task, result)

    def adopt(self, plan: Plan) -> set[Path]:
        """Take in what the plan shows of each mirror, and return the runs that must be planned again."""
        changed = set()
        for path, (_, mirrored) in self._runs.items():
            if mirrored.give_up_endless_uploads(plan.runs[path]) | mirrored.adopt(plan.runs[path]):
                changed.add(path)
        return changed

    def try_again(self, plan: Plan) -> None:
        """List each mirror once more before the daemon exits, and end the pauses after failures."""
        for path in self._runs.keys() & plan.runs.keys():
            self._runs[path][1].list_again()
            mirror = plan.runs[path].mirror
            for task_id in (mirror_id(path), *(task.id for task in (mirror.tasks if mirror else ()))):
                self._attempts.forget(task_id)

    def mark_stale(self) -> None:
        for _, mirrored in self._runs.values():
            mirrored.view = replace(mirrored.view, is_stale=True)

    def note_assigned(self, tasks: Sequence[Task], running: Collection[TaskId]) -> None:
        uploads = defaultdict(list)
        for task in (upload for upload in tasks if isinstance(upload, Upload)):
            uploads[task.run].append(task)
        for path, (_, mirrored) in self._runs.items():
            mirrored.note_assigned(uploads[path], running)

    def abandon(self, run: Path, key: str, running: Collection[TaskId]) -> None:
        """Give up the upload of a checkpoint that is deleted for room, which its open files would keep."""
        uploads = (self._runs[run][1].upload_with(task_id) for task_id in running if run in self._runs)
        self._abandoned |= {
            upload.id for upload in uploads if upload and key in (upload.key, upload.candidate.key)
        }

    def goes_on(self, upload: TaskId, plan: Plan) -> bool:
        """Whether an upload that is under way should be finished. Otherwise a slow link would finish none."""
        if upload.run not in self._runs or upload in self._abandoned:
            return False
        mirrored = self._runs[upload.run][1]
        if self.ends_at == math.inf or not (task := mirrored.upload_with(upload)):
            return True
        tasks = (task for task in plan.runs[upload.run].tasks if isinstance(task, Upload) and task.is_urgent)
        newest = min(tasks, key=lambda upload: upload.priority, default=None)
        if newest is None or newest.id == upload or not task.is_ahead:
            return task.is_ahead
        room = (self.ends_at - time.monotonic()) * (mirrored.bytes_per_s or 0)
        return _MARGIN * newest.commit.size > room
