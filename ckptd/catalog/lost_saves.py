"""The scores of the good saves that a run no longer has."""

from collections.abc import Iterator
from contextlib import suppress

from ckptd.catalog.run import Run
from ckptd.catalog.vanished import vanished_entry
from ckptd.errors import UsageError
from ckptd.model.scores import merge_scores
from ckptd.model.structs import replace
from ckptd.scores.tables import read_score_log
from ckptd.store import journal
from ckptd.store.guard import is_guard_key
from ckptd.store.journal import JournalEntry


def lost_saves(run: Run) -> Iterator[JournalEntry]:
    """Yield a record of each that ckptd has deleted or that has vanished, unless it is back."""
    records, every = run.cache.records, run.snapshot().checkpoints.values()
    missing = (m for key, m in run.cache.manifests.items() if m.missing_since and not is_guard_key(key))
    entries = [
        *journal.read(run.state),
        *(vanished_entry(m, records.annotations.get(m.key)) for m in missing),
    ]
    present = {save.manifest.signature for save in every if save.may_be_usable}
    lost = [record for record in entries if record.series is not None and record.signature not in present]
    # An evaluator may have logged a score since, or the log may not have been named then.
    logged = {}
    with suppress(OSError, UsageError):
        if lost and run.scores.tables.named:
            steps = {record.step for record in lost if record.step is not None}
            logged = read_score_log(run.scores.tables.named, steps, set()).by_step
    for entry in lost:
        yield replace(
            entry, scores=merge_scores(logged.get(-1 if entry.step is None else entry.step, {}), entry.scores)
        )
