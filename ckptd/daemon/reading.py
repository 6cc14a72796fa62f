"""Which saves of a run need reading, and what becomes of the result."""

from collections.abc import Iterator

from ckptd.daemon.crew import Job, Outcome, lane_for
from ckptd.daemon.log import log_event
from ckptd.daemon.ward import Ward
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import Candidate
from ckptd.model.findings import FindingCode, State
from ckptd.model.records import CheckpointInfo, VerifyResult, unreadable
from ckptd.units import format_size

_LIKELY_KEPT = 3
# The newest save may have been torn by the very signal that stops the daemon.
_URGENT = 2
READING_KINDS = ("probe", "verify", "scrub")


def reading_jobs(ward: Ward, ray: str | None, started: float) -> Iterator[Job]:
    """The newest save of every series comes before the second newest of any."""
    for series in ward.series if ward.role != "follower" else ():
        for rank, checkpoint in enumerate(
            each for each in series.checkpoints if each.location is not Location.QUARANTINE
        ):
            save = ward.run.candidates[checkpoint.key]
            reading = ward.run.memory.manifests[checkpoint.key].reading
            order, is_urgent = (rank, -checkpoint.written), rank < _URGENT
            lane = lane_for(save.size)
            # An old save may turn out to be surplus, and then its bytes need never be read.
            if reading is None and (lane == "long" or (rank > _LIKELY_KEPT and ward.policy.keep.prunes)):
                request = ward.run.request(save.key, every_byte=False)
                yield Job("probe", save, "quick", (request,), (0, *order), is_urgent=is_urgent)
            elif reading is None or _needs_every_byte(checkpoint, reading):
                lateness = 0 if reading is None or rank <= _LIKELY_KEPT else 0.5
                arguments = ward.run.request(save.key), ray
                yield Job("verify", save, lane, arguments, (lateness, *order), is_urgent=is_urgent)
            elif _is_due_for_scrub(ward, checkpoint, reading, started):
                yield Job("scrub", save, "scrub", (ward.run.request(save.key),), (reading.verified_at or 0,))


def _needs_every_byte(checkpoint: Checkpoint, reading: VerifyResult) -> bool:
    is_unread = checkpoint.state is State.UNVERIFIED and reading.verified_at is None
    return is_unread or checkpoint.is_temporarily_unreadable


def _is_due_for_scrub(ward: Ward, checkpoint: Checkpoint, reading: VerifyResult, started: float) -> bool:
    is_keeper = checkpoint.usable and bool(ward.reasons[checkpoint.key]) and ward.role == "owner"
    return (
        is_keeper
        and bool(ward.policy.scrub)
        and (reading.verified_at or 0) + (ward.policy.scrub or 0) < started
    )


def take_reading(ward: Ward, outcome: Outcome) -> None:
    save = outcome.job.save
    reading = outcome.value if outcome.status == "done" else _failed(ward, save, outcome.value)
    if ward.run.apply_result(save, reading) and outcome.job.kind == "verify" and reading.verified_at:
        ward.just_verified.add(save.key)


def log_verified(ward: Ward) -> None:
    """Bad verdicts reach the log as problems."""
    for key in sorted(
        ward.just_verified & ward.checkpoints.keys(), key=lambda key: ward.checkpoints[key].written
    ):
        checkpoint = ward.checkpoints[key]
        if checkpoint.state is State.GOOD:
            message = f"{format_size(checkpoint.size)}; checked: {', '.join(checkpoint.checks)}"
            log_event(
                "good", ward.run.path / checkpoint.path, message, step=checkpoint.step, bytes=checkpoint.size
            )
    ward.just_verified.clear()


def _failed(ward: Ward, save: Candidate, reason: str) -> VerifyResult:
    manifest = ward.run.memory.manifests.get(save.key)
    known = (
        manifest.reading.description
        if manifest and manifest.reading
        else CheckpointInfo("unknown", save.entries[0])
    )
    return unreadable(known, FindingCode.WORKER_DIED, f"cannot be read: {reason}")
