"""Decides whether a daemon that has nothing left to do should still wait for its mirrors."""

import math
import time
from collections.abc import Sequence

from ckptd.config.settings import Settings, Watch
from ckptd.engine.volume import Volume
from ckptd.events import log_event
from ckptd.mirror.plan.gaps import Gap
from ckptd.planner.plan import Plan
from ckptd.units import format_duration

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 5.0
# A job that has ended holds its GPUs for as long as it waits.
_OUTAGE_S = 60.0
# How fast a run's owner is expected at least to verify and upload.
_OWNERS_BYTES_PER_S = 5_000_000


class MirrorWait:
    """Keeps what the mirrors of one volume lack. Until a check shows otherwise, that may be anything."""

    def __init__(self, entries: Sequence[Watch], settings: Settings) -> None:
        message = "ckptd ended before it had checked {}; `ckptd ls --mirror` shows what is there"
        self.gaps = [
            Gap(entry.path, message.format(entry.mirror_place)) for entry in entries if entry.mirror.to
        ]
        self._has_mirror, self._settings = bool(self.gaps), settings
        self._cutoff = math.inf  # saves that are written later are left for next time
        self._pause, self._gives_up_at = _FIRST_PAUSE_S, math.inf
        self._has_logged = False
        self.ends_a_job = False  # the disk may go with it, so a short outage is waited out

    def begin(self, plan: Plan, when: float) -> None:
        """Note when finishing began. Only the first call counts."""
        if self._cutoff == math.inf:
            self._cutoff = when + max((run.snapshot.settle for run in plan.runs.values()), default=0)

    def check(self, volume: Volume, plan: Plan, is_draining: bool) -> float | None:
        """Bring `gaps` up to date. Return the pause before the next try, or None if there is to be none."""
        if not self._has_mirror:
            return None
        # Imported here, so that a daemon without a mirror does not load the stores' clients.
        from ckptd.mirror.drain.check import MirrorCheck

        self.gaps = MirrorCheck(volume, self._cutoff, is_draining, self.ends_a_job).gaps(plan)
        if not (awaited := [gap for gap in self.gaps if gap.may_close]):
            return None
        # The drain has a deadline of its own.
        is_own = all(plan.runs[gap.path].mirror for gap in awaited)
        patience = self._settings.drain_s
        if not is_draining:
            patience = min(patience, _OUTAGE_S if is_own else self._time_for_the_owner(awaited))
        self._gives_up_at = min(self._gives_up_at, time.monotonic() + patience)
        if not is_draining and time.monotonic() >= self._gives_up_at:
            return None
        if not self._has_logged:
            self._has_logged = True
            if is_draining:
                how = "a second signal ends that"
            else:
                how = "it is tried again" if is_own else "the run's owner is to send it"
            message = f"up to {format_duration(patience)}, because {awaited[0].message}; {how}"
            log_event("waiting", awaited[0].path, message)
        pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE_S)
        return pause

    def _time_for_the_owner(self, awaited: Sequence[Gap]) -> float:
        """Return how long another daemon may need to notice the saves, see them settle and send them."""
        settling = max(0.0, self._cutoff - time.time())
        sending = sum(gap.bytes for gap in awaited) / _OWNERS_BYTES_PER_S
        return self._settings.rescan + settling + sending + _LONGEST_PAUSE_S
