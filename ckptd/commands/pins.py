"""`ckptd pin` and `ckptd unpin`."""

from pathlib import Path

from ckptd.catalog.snapshot_builder import hold_keys
from ckptd.commands.annotate import (
    the_checkpoint,
    writing_state,
)
from ckptd.commands.target import Target
from ckptd.engine.reader import Reader
from ckptd.errors import TryAgain
from ckptd.store import holds, journal
from ckptd.store.deletion import recover


def pin(target: Target, reader: Reader, reason: str | None) -> Path:
    run, checkpoint = the_checkpoint(target, reader)
    with writing_state(run):
        recover(run.state)
        was_pinned = holds.is_pinned(run.state, checkpoint.key)
        try:
            holds.Hold(run.state, checkpoint.key, f"pinned: {reason}" if reason else "pinned", None)
            is_there = target.rescan(run) and checkpoint.key in run.snapshot().candidates
        except holds.BeingMoved:
            is_there = False
        if not is_there and not was_pinned:
            holds.unpin(run.state, checkpoint.key)
            raise TryAgain(f"{target.path} was being deleted or moved, and is not pinned")
    journal.record(run.state, "pinned", checkpoint.names, reason or "", checkpoint.step)
    return checkpoint.full_path


def unpin(target: Target, reader: Reader) -> bool:
    """Remove the pin. Return False if there was none."""
    run, checkpoint = the_checkpoint(target, reader)
    with writing_state(run):
        removed = [holds.unpin(run.state, key) for key in hold_keys(checkpoint.candidate, checkpoint.origin)]
    was_pinned = any(removed)
    if was_pinned:
        journal.record(run.state, "unpinned", checkpoint.names, "", checkpoint.step)
    return was_pinned
