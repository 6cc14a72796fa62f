"""A run's snapshot, with the policy that applies to it and the daemon's role in it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ckptd.config.settings import Watch
from ckptd.model.mirror import MirrorView
from ckptd.model.scores import Metric, score_words
from ckptd.model.snapshot import RunSnapshot

Role = Literal["owner", "follower", "observer"]


@dataclass(frozen=True)
class WatchedRun:
    """A run with its policy. An owner reads, writes and deletes; an observer only reads; a follower waits."""

    snapshot: RunSnapshot
    policy: Watch
    root: Path  # the watched folder that it lies in
    role: Role
    # Of several configured metrics, those that no run under `root` has.
    absent_metrics: tuple[Metric, ...] = ()
    awaits_other_runs: bool = False  # a checkpoint that is still unread may have them
    mirror: MirrorView | None = None
    watched_since: float = math.inf


def watched_runs(
    root: Path,
    policy: Watch,
    runs: Sequence[tuple[RunSnapshot, Role]],
    mirrors: Mapping[Path, MirrorView] = {},
    watched_since: float = math.inf,
) -> list[WatchedRun]:
    """Return the runs under one watched folder, each with what it must know of the others."""
    absent: tuple[Metric, ...] = ()
    if len(policy.keep.metric) > 1:
        names = {score_words(name) for snapshot, _ in runs for name in snapshot.score_names}
        absent = tuple(metric for metric in policy.keep.metric if score_words(metric.name) not in names)
    awaits = bool(absent) and not all(snapshot.is_probed for snapshot, _ in runs)
    return [
        WatchedRun(snapshot, policy, root, role, absent, awaits, mirrors.get(snapshot.path), watched_since)
        for snapshot, role in runs
    ]
