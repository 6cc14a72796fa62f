"""The work that follows from a run's plan, and which of it may start now."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from ckptd.daemon.crew import Job
from ckptd.daemon.pools import Pool
from ckptd.daemon.reading import reading_jobs
from ckptd.daemon.run_status import knows_its_resume_points, run_status
from ckptd.daemon.ward import Ward
from ckptd.daemon.wishes import wishes_of

LastPass = Literal["everything", "no-scrubbing", "newest-only"]

# Scrubs fall due, and failed jobs may be retried, with no change on disk.
_LASTS_S = 300.0


class Agenda:
    """Worked out once for each revision of a ward's plan, so that an unchanged run costs nothing."""

    def __init__(self, ward: Ward, root: Path, ray: str | None, scanned_at: float) -> None:
        self._revision = ward.revision
        self._lasts_until = scanned_at + min(_LASTS_S, ward.policy.scrub or math.inf)
        self.reads = list(reading_jobs(ward, ray, scanned_at))
        self.wishes = wishes_of(ward, root)
        self.status = run_status(ward)
        self.is_ready = knows_its_resume_points(ward)

    def holds_for(self, ward: Ward, scanned_at: float) -> bool:
        return ward.revision == self._revision and scanned_at <= self._lasts_until


def jobs_in(pool: Pool, agendas: Sequence[Agenda]) -> Iterator[Job]:
    """A copy that does not fit may not start. It is listed all the same, so that one under way goes on."""
    spare = -pool.needed().bytes
    for agenda in agendas:
        yield from agenda.reads
        for job, size in agenda.wishes.jobs:
            # A guarded copy may become the last good save, so it may dip below the threshold.
            room = pool.space.free - pool.reserve.bytes if job.kind == "guard" else spare
            fits = not size or size <= room
            yield job if fits else replace(job, may_start=False)
            spare -= size if fits else 0


def is_worth_it(job: Job, last_pass: LastPass | None) -> bool:
    if last_pass == "newest-only":
        return job.is_urgent
    return job.kind != "scrub" or last_pass != "no-scrubbing"
