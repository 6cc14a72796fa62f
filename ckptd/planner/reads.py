"""The tasks that read checkpoints, which the daemon and the one-shot commands share."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ckptd.history.digests import expected_digests
from ckptd.history.provenance import export_metadata
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.records import VerifyRequest
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.tasks import Export, Probe, Scrub, Task, Verify

if TYPE_CHECKING:  # `resume` imports this module, and pydantic would slow its start
    from ckptd.config.settings import Keep

# Up to this size, reading every byte costs little more than reading the structure.
SMALL_BYTES = 64 << 20
_LIKELY_KEPT = 3
# The newest checkpoint may have been torn by the very signal that stops the daemon.
_URGENT = 2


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


def read_tasks(series: Series, keep: "Keep") -> Iterator[Task]:
    """Yield what the daemon must read of a series. The newest of every series come before older ones.

    Probes go ahead of verifying, so that pruning goes on when checkpoints arrive faster than they are read.
    """
    has_good = any(each.usable for each in series.checkpoints)
    for rank, checkpoint in enumerate(series.available):
        if checkpoint.probed and checkpoint.needs_probing:
            yield probe_task(checkpoint, (1, rank))
        if not checkpoint.needs_verifying:
            continue
        is_urgent, is_old = rank < _URGENT, rank > _LIKELY_KEPT
        # Older ones go series by series, since a run is judged again whenever it has new results.
        place = (min(rank, _LIKELY_KEPT + 1), -series.checkpoints[0].written, rank)
        is_large = checkpoint.size > SMALL_BYTES
        # An old checkpoint may turn out to be surplus, and then its bytes need never be read.
        may_be_surplus = is_old and keep.prunes and rank >= keep.latest_count
        if not checkpoint.probed and (is_large or may_be_surplus):
            yield probe_task(checkpoint, (1, *place), is_urgent)
        if checkpoint.probed or not is_large:
            yield verify_task(checkpoint, (3 if is_old else 2 if has_good else 0, *place), is_urgent)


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
