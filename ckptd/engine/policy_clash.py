"""How two daemons that watch one run find out that their policies differ."""

import functools
import os
from contextlib import suppress
from pathlib import Path

from ckptd.config.settings import Watch
from ckptd.model.mirror import MirrorPlace
from ckptd.model.problems import Problem, ProblemCode
from ckptd.store.locks import Lock, LockBusy, signature_in
from ckptd.units import printable

OWNER_LOCK = "owner.lock"
_FOLLOWER_LOCK = "clash.lock"


class PolicyClash:
    """Compares two daemons' policies. The owner signs its lock, and a follower that differs signs one too."""

    def __init__(self, run: Path, policy: Watch, mirror: MirrorPlace | None) -> None:
        self._run, self.signature = run, _signature(policy, mirror)
        self._objection: Lock | None = None

    def with_owner(self, state_folder: Path) -> Problem | None:
        problem = self._compare(state_folder / OWNER_LOCK, "owns this run")
        if problem and not self._objection:
            with suppress(OSError):
                self._objection = Lock(state_folder / _FOLLOWER_LOCK)
                self._objection.sign(self.signature)
        return problem

    def with_follower(self, state_folder: Path) -> Problem | None:
        self.withdraw()
        path = state_folder / _FOLLOWER_LOCK
        if not os.path.lexists(path):
            return None
        try:
            with Lock(path):
                path.unlink()
        except LockBusy:
            return self._compare(path, "watches this run and waits to own it")
        except OSError:
            pass
        return None

    def withdraw(self) -> None:
        if self._objection:
            self._objection.release()
        self._objection = None

    def _compare(self, lock: Path, what_it_does: str) -> Problem | None:
        ours, theirs = set(self.signature.splitlines()), set(signature_in(lock).splitlines())
        # Another version may have settings that this one lacks.
        names = {line.partition("=")[0] for line in ours}
        if not (differing := sorted(line for line in theirs - ours if line.partition("=")[0] in names)):
            return None
        message = f"another ckptd {what_it_does}, with other settings: {', '.join(differing)}"
        fix = "give both the same settings, or stop one; only the owner's are in force"
        return Problem(ProblemCode.POLICY_CLASH, str(self._run), message, fix)


def is_mirrored_alike(state_folder: Path, policy: Watch, mirror: MirrorPlace) -> bool:
    """Whether the run's owner sends the same saves to the same mirror as this policy would."""
    ours = {line for line in _signature(policy, mirror).splitlines() if line.startswith("mirror.")}
    return ours <= set(signature_in(state_folder / OWNER_LOCK).splitlines())


@functools.lru_cache(maxsize=64)
def _signature(policy: Watch, mirror: MirrorPlace | None) -> str:
    """Return the settings that decide what is deleted and mirrored, one on each line."""
    sections = {"keep": policy.keep, "disk": policy.disk, "archive": policy.archive}
    sections["mirror.keep"] = policy.mirror.keep
    settings = {f"{section}.{name}": value for section, fields in sections.items() for name, value in fields}
    settings |= {
        "keep.metric": ",".join(map(str, policy.keep.metric)),
        "mirror.keep.metric": ",".join(map(str, policy.mirror.keep.metric)),
        "mirror.to": mirror,
        "prune": policy.prune,
        "guard": policy.guard,
        "trash": policy.trash,
    }
    return "".join(
        f"{name}={printable('unset' if value in (None, '') else value)}\n" for name, value in settings.items()
    )
