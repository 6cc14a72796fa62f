"""The problems that ckptd reports in its status, its log and `doctor`."""

from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum
from pathlib import PurePath

from msgspec import Struct

from ckptd.model.findings import State


class ProblemCode(StrEnum):
    """Every kind of problem. A checkpoint that is damaged or unreadable has its state as the code."""

    ARCHIVE_FAILED = "archive-failed"
    BACKLOG = "backlog"
    CANNOT_OWN = "cannot-own"
    CANNOT_WRITE = "cannot-write"
    CLEANUP_FAILED = "cleanup-failed"
    DELETE_FAILED = "delete-failed"
    DISK_BLOCKED = "disk-blocked"
    EXPORT_FAILED = "export-failed"
    FOLDER_UNREADABLE = "folder-unreadable"
    GUARD_FAILED = "guard-failed"
    HOOK_FAILED = "hook-failed"
    HOOK_MISSING = "hook-missing"
    INTERNAL_ERROR = "internal-error"
    LOCKS_UNRELIABLE = "locks-unreliable"
    METRIC_DIRECTION = "metric-direction"
    METRIC_MISSING = "metric-missing"
    MIRROR_BEHIND = "mirror-behind"
    MIRROR_UNREACHABLE = "mirror-unreachable"
    MOUNT_CHANGED = "mount-changed"
    NO_EVENTS = "no-events"
    NO_GOOD_SAVE = "no-good-save"
    NOT_WRITABLE = "not-writable"
    NOTE_DAMAGED = "note-damaged"
    ORDER_UNCLEAR = "order-unclear"
    POLICY_CLASH = "policy-clash"
    RELOAD_REJECTED = "reload-rejected"
    REPORT_FAILED = "report-failed"
    ROLLBACK = "rollback"
    ROOT_MISSING = "root-missing"
    ROTATION_COMPETES = "rotation-competes"
    RULES_FAULTY = "rules-faulty"
    RUN_LOCKED = "run-locked"
    SCORES_UNREADABLE = "scores-unreadable"
    SPACE_NOT_RETURNED = "space-not-returned"
    STALLED = "stalled"
    STATE_UNUSABLE = "state-unusable"
    SUSPECT = "suspect"
    TRACKER_STALE = "tracker-stale"
    TRAINER_FAILED = "trainer-failed"
    UNRECOGNISED = "unrecognised"
    VOLUME_STUCK = "volume-stuck"


# First what stops all work or will fail the next save, then what puts a run at risk. The rest can wait.
_URGENCY: dict[str, int] = {
    code: rank
    for rank, code in enumerate(
        (
            ProblemCode.INTERNAL_ERROR,
            ProblemCode.VOLUME_STUCK,
            ProblemCode.MOUNT_CHANGED,
            ProblemCode.ROOT_MISSING,
            ProblemCode.DISK_BLOCKED,
            ProblemCode.SPACE_NOT_RETURNED,
            ProblemCode.BACKLOG,
            ProblemCode.MIRROR_UNREACHABLE,
            ProblemCode.NO_GOOD_SAVE,
            State.NONFINITE,
            ProblemCode.SUSPECT,
            ProblemCode.STALLED,
            State.CORRUPT,
            ProblemCode.MIRROR_BEHIND,
            ProblemCode.GUARD_FAILED,
            ProblemCode.RULES_FAULTY,
        )
    )
}


class Problem(Struct, frozen=True):
    """Something that needs a person."""

    code: str  # a ProblemCode or a State. It is text in the schema, since later releases add codes.
    path: str
    message: str
    fix: str


def by_run(problems: Iterable[Problem], runs: Iterable[str]) -> dict[str, list[Problem]]:
    """Group problems by the run that they lie in. Any other goes by its own path."""
    known, groups = set(runs), defaultdict(list)
    for problem in problems:
        above = (problem.path, *map(str, PurePath(problem.path).parents))
        groups[next(filter(known.__contains__, above), problem.path)].append(problem)
    return dict(groups)


def most_urgent_first(problems: Iterable[Problem]) -> list[Problem]:
    return sorted(problems, key=lambda problem: _URGENCY.get(problem.code, len(_URGENCY)))
