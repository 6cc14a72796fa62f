"""The saves that ckptd has deleted lately, from the runs' journals."""

import heapq
from collections.abc import Iterator, Sequence

from ckptd.history.ranking import guessed_metric
from ckptd.model.snapshot import RunSnapshot
from ckptd.report.contents import Deleted
from ckptd.report.runs import metric_of
from ckptd.store import journal
from ckptd.store.state import StateFolder

RECENT_DAYS, MOST_DELETIONS = 30, 100


def recent_deletions(snapshots: Sequence[RunSnapshot], now: float) -> list[Deleted]:
    """Return the latest deletions, the last first."""
    since = now - RECENT_DAYS * 86400
    found = (deleted for snapshot in snapshots for deleted in _deleted_in(snapshot, since))
    return heapq.nlargest(MOST_DELETIONS, found, key=lambda deleted: deleted.time)


def _deleted_in(snapshot: RunSnapshot, since: float) -> Iterator[Deleted]:
    entries: list[journal.JournalEntry] = []
    for entry in journal.read(StateFolder(snapshot.path, snapshot.state_folder)):
        if entry.event == "deleted" and entry.time >= since and entry.names:
            entries.append(entry)
        elif entry.event == "undeleted":
            entries = [old for old in entries if (old.names, old.step) != (entry.names, entry.step)]
    if not entries:
        return
    trash, own_metric = {(save.names, save.step) for save in snapshot.trash}, metric_of(snapshot)
    for entry in entries[-MOST_DELETIONS:]:
        metric = own_metric or guessed_metric(entry.scores)
        score = metric.score(entry.scores) if metric else None
        yield Deleted(
            time=entry.time,
            run=snapshot.path,
            name=entry.names[0],
            bytes=entry.bytes,
            metric=str(metric) if metric and score is not None else None,
            score=score,
            reason=entry.reason,
            in_trash=(entry.names, entry.step) in trash,
        )
