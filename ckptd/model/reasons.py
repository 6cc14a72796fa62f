"""The reasons for which a checkpoint is kept."""

from enum import Enum
from typing import NamedTuple


class Why(Enum):
    """The rule or safeguard behind a reason. The value names it where reasons are added up."""

    RESUME_POINT = "resume point"
    NEWEST_GOOD = "newest good save"
    TRAINERS_BEST = "the trainer's best"
    PARTNER = "written together with a save that is kept"
    LATEST = "latest"
    BEST = "best"
    EVERY_STEPS = "every_steps"
    EVERY = "every"
    WITHIN = "within"
    SPREAD = "spread"
    UNSCORED = "waiting for its score"
    SCORES_MAY_COME = "stays while saves before it may still be scored"
    SCORE_UNREADABLE = "its score cannot be read"
    NO_KEEP_RULE = "no keep rule is set"
    HELD = "pinned or held"
    POINTED_AT = "a link or pointer names it"
    FIXED_NAME = "fixed name"
    LINK = "a symlink, which is never deleted"
    GUARD_COPY = "guard copy"
    RESTORED = "restored less than a day ago"
    UNTESTED_LAYOUT = "needs prune_untested"
    READ_ONLY = "ckptd may only read this run"
    MAY_BE_NO_CHECKPOINT = "may not be a save"
    NOT_SUCCEEDED = "no later save is shown to take its place"
    NOT_READ = "not read yet"
    UNREADABLE = "could not be read"
    UNSETTLED = "changed too recently"
    DAMAGE_EVIDENCE = "recent, so kept as evidence"
    LAST_HEALTHY = "the last save before a suspect one; stays until `ckptd accept`"
    LAST_FULL = "the last save with all files and tensors; stays until `ckptd accept`"
    SUPERSEDED = "superseded by a later save with the same or a lower number; stays until training passes it"
    CANNOT_ARCHIVE = "accepted with damaged bytes, so it cannot be archived"
    NO_GOOD_CHECKPOINT = "no good save of this series lies in the run"
    UNCOMMITTED = "stays until a later save of all nodes is committed"
    SCORES_UNKNOWN = "the best is unknown, since scores are missing"

    def reason(self, text: str | None = None) -> "Reason":
        """Return a reason of this kind, worded as `text` or else as the kind's own name."""
        return Reason(self, text or self.value)


class Reason(NamedTuple):
    """One reason to keep a checkpoint. Logic reads `code`; people and the index get `text`."""

    code: Why
    text: str
    pointer: str | None = None  # the link or file that names the checkpoint, relative to its run


class Held(NamedTuple):
    """A hold on a checkpoint: a pin, or a lease that ends by itself."""

    reason: str
    is_pin: bool = False


MAY_BE_A_SHARE = Why.UNREADABLE.reason("may be one node's share of a save")
