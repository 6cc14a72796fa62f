"""The tasks that read checkpoints, which the daemon and the one-shot commands share."""

from collections.abc import Iterator

from ckptd.history.digests import expected_digests
from ckptd.history.provenance import export_metadata
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.files import Candidate
from ckptd.model.findings import State
from ckptd.model.records import VerifyRequest
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.tasks import Export, Probe, Scrub, Task, Verify

# Up to this size, reading every byte costs little more than reading the structure.
SMALL_BYTES = 64 << 20
# Up to this size, planning and recording a reading cost more than the reading does.
TINY_BYTES = 1 << 20
_TINY_AT_ONCE = 100
_LIKELY_KEPT = 3
# The newest checkpoint may have been torn by the very signal that stops the daemon.
_URGENT = 2
# Of the saves that arrive faster than they can be read, only this many wait to be.
_MOST_WAITING = 10


def is_tiny(candidate: Candidate) -> bool:
    return candidate.size <= TINY_BYTES


def request_for(checkpoint: Checkpoint, every_byte: bool = True) -> VerifyRequest:
    manifest = checkpoint.manifest
    is_copy = checkpoint.location is Location.GUARD
    expected = manifest.baseline.digests if is_copy and manifest.baseline else expected_digests(manifest)
    is_accepted = bool(checkpoint.annotation and checkpoint.annotation.accepted)
    return VerifyRequest(checkpoint.candidate, every_byte, expected, despite_missing=is_accepted)


def probe_task(checkpoint: Checkpoint, priority: tuple[float, ...] = (), is_urgent: bool = False) -> Probe:
    request = request_for(checkpoint, every_byte=False)
    return Probe(candidate=checkpoint.candidate, request=request, priority=priority, is_urgent=is_urgent)


def verify_task(checkpoint: Checkpoint, priority: tuple[float, ...] = (), is_urgent: bool = False) -> Verify:
    request = request_for(checkpoint)
    return Verify(candidate=checkpoint.candidate, request=request, priority=priority, is_urgent=is_urgent)


def read_tasks(series: Series, prunes: bool) -> Iterator[Task]:
    """Yield what the daemon must read of a series. The newest of every series come before older ones.

    Probes go ahead of verifying, so that room can be made when checkpoints arrive faster than they are read.
    """
    has_good = any(save.usable for save in series.checkpoints)
    for rank, checkpoint in enumerate(series.available):
        if checkpoint.probed and checkpoint.needs_probing:
            yield probe_task(checkpoint, (1, rank))
        if not checkpoint.needs_verifying:
            continue
        is_urgent, is_old = rank < _URGENT, rank > _LIKELY_KEPT
        # Older ones go series by series, since a run is judged again whenever it has new results.
        # The oldest goes first, since pruning starts there.
        place = (min(rank, _LIKELY_KEPT + 1), -series.checkpoints[0].written, -rank)
        is_large = checkpoint.size > SMALL_BYTES
        # These go first and together, from the series that saved last, so that their run is judged only once.
        if is_tiny(checkpoint.candidate) and rank < _TINY_AT_ONCE:
            yield verify_task(checkpoint, (0, 0, place[1], rank), is_urgent)
            continue
        # If its room is needed, an old checkpoint can go as soon as it is probed.
        if not checkpoint.probed and (is_large or (is_old and prunes and not is_tiny(checkpoint.candidate))):
            yield probe_task(checkpoint, (1, *place), is_urgent)
        if checkpoint.probed or not is_large:
            yield verify_task(checkpoint, (3 if is_old else 2 if has_good else 0, *place), is_urgent)


def awaiting_reading(series: Series, watched_since: float) -> set[str]:
    """Return the keys of the checkpoints that may only be pruned for room, since some bytes are unread.

    Any of them may prove to be the last healthy one, once it, the next one and all before it are read.
    """
    saves = [save for save in series.at(Location.RUN) if not save.has_fixed_name]
    unread = [at for at, save in enumerate(saves) if save.needs_verifying and save.state is State.UNVERIFIED]
    waiting = saves[: unread[-1] + 2] if unread else []
    # Otherwise a run would grow without bound under a quota that cannot be seen.
    overdue = [save for save in waiting if save.written > watched_since][_MOST_WAITING:]
    return {save.key for save in waiting} - {save.key for save in overdue}


def scrub_task(checkpoint: Checkpoint) -> Scrub:
    priority = (checkpoint.manifest.verified_at or 0,)
    return Scrub(candidate=checkpoint.candidate, request=request_for(checkpoint), priority=priority)


def export_task(snapshot: RunSnapshot, checkpoint: Checkpoint) -> Export:
    return Export(
        candidate=checkpoint.candidate,
        state_folder=snapshot.state_folder,
        folder=snapshot.export_folder(checkpoint),
        metadata=export_metadata([checkpoint]),
        bytes_needed=checkpoint.description.export_bytes or 0,
        priority=(5, -checkpoint.written),
    )
