"""The problems that ckptd reports in its status, its log and `doctor`."""

from dataclasses import dataclass
from enum import StrEnum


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


@dataclass(frozen=True, slots=True)
class Problem:
    """Something that needs a person."""

    code: str  # a ProblemCode or a State. It is text in the schema, since later releases add codes.
    path: str
    message: str
    fix: str
