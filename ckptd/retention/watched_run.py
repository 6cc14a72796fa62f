"""A run's snapshot, with the policy that applies to it and the daemon's role in it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

from ckptd.config.settings import Watch
from ckptd.model.mirror import MirrorView
from ckptd.model.scores import Metric, score_words
from ckptd.model.snapshot import RunSnapshot

Role = Literal["owner", "follower", "observer"]


class WatchedRun(Struct, frozen=True):
    """A run with its policy. An owner reads, writes and deletes; an observer only reads; a follower waits."""

    snapshot: RunSnapshot
    policy: Watch
    root: Path  # the watched folder that it lies in
    role: Role
    # Of several configured metrics, those that no watched run has.
    absent_metrics: tuple[Metric, ...] = ()
    awaits_other_runs: bool = False  # a checkpoint that is still unread may have them
    mirror: MirrorView | None = None
    watched_since: float = math.inf


class RunGroup(NamedTuple):
    """The runs under one watched folder that have the same policy."""

    root: Path
    policy: Watch
    runs: Sequence[tuple[RunSnapshot, Role]]


def watched_runs(
    groups: Iterable[RunGroup], mirrors: Mapping[Path, MirrorView], watched_since: float
) -> Iterator[WatchedRun]:
    """Yield the runs, each with what it must know of the others that have the same metrics configured."""
    by_metrics: dict[tuple[Metric, ...], list[RunGroup]] = defaultdict(list)
    for group in groups:
        by_metrics[group.policy.keep.metric].append(group)
    for metrics, alike in by_metrics.items():
        snapshots = [snapshot for group in alike for snapshot, _ in group.runs] if len(metrics) > 1 else []
        names = {score_words(name) for snapshot in snapshots for name in snapshot.score_names}
        absent = tuple(metric for metric in metrics if snapshots and score_words(metric.name) not in names)
        awaits = bool(absent) and not all(snapshot.is_probed for snapshot in snapshots)
        for root, policy, runs in alike:
            for snapshot, role in runs:
                mirror = mirrors.get(snapshot.path)
                yield WatchedRun(snapshot, policy, root, role, absent, awaits, mirror, watched_since)
