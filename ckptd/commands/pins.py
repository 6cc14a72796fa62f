"""`ckptd pin` and `ckptd unpin`."""

from pathlib import Path

from ckptd.catalog.run import Run
from ckptd.catalog.snapshot_builder import pin_keys
from ckptd.commands.annotate import the_checkpoint, writing_state
from ckptd.engine.reader import Reader
from ckptd.errors import CkptdError, Damaged, TryAgain, UsageError
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.findings import State
from ckptd.planner.guarding import guard_task
from ckptd.planner.reads import verify_task
from ckptd.resume.target import Target
from ckptd.store import holds, journal
from ckptd.store.deletion import recover

_NOT_SAFE = "is pinned, but a trainer can still overwrite it"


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
    if checkpoint.has_fixed_name and checkpoint.location is Location.RUN:
        _pin_this_version(target, run, checkpoint, reader)
    return checkpoint.full_path


def _pin_this_version(target: Target, run: Run, named: Checkpoint, reader: Reader) -> None:
    """Copy a fixed name, and move its pin to the copy. The trainer may overwrite the name itself."""
    if named.needs_verifying:
        reader.read(run, verify_task(named))
        run.try_flush()
    save = run.snapshot().checkpoints.get(named.key)
    if not (save and save.state is State.GOOD and save.manifest.identity):
        raise Damaged(f"{named.full_path} {_NOT_SAFE}: only a good save is guarded, so copy it elsewhere")
    try:
        reader.perform(guard_task(run.snapshot(), save, is_automatic=True))
        if target.rescan(run) and (copy := _series_of(run, save).current_copies.get(save.key)):
            holds.move_pin(run.state, save.key, copy.key)
    except (CkptdError, OSError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise TryAgain(f"{save.full_path} {_NOT_SAFE}: it cannot be copied ({why})") from None


def unpin(target: Target, reader: Reader) -> bool:
    """Remove the pin. Return False if there was none."""
    run, checkpoint = the_checkpoint(target, reader)
    series = _series_of(run, checkpoint)
    if checkpoint.location is Location.RUN and not checkpoint.is_pinned:
        checkpoint = _pinned_version(series, checkpoint) or checkpoint
    with writing_state(run):
        removed = [holds.unpin(run.state, key) for key in pin_keys(series, checkpoint)]
    was_pinned = any(removed)
    if was_pinned:
        journal.record(run.state, "unpinned", checkpoint.names, "", checkpoint.step)
    return was_pinned


def _pinned_version(series: Series, named: Checkpoint) -> Checkpoint | None:
    """Return what was pinned under this name before it was overwritten. Raises UsageError for several."""
    versions = [save for save in series.at(Location.GUARD) if save.is_pinned and save.names == named.names]
    if len(versions) > 1:
        listed = "".join(f"\n  {save.full_path} (step {save.step_or_epoch})" for save in versions)
        raise UsageError(f"several earlier versions of {named.full_path} are pinned; name one:{listed}")
    return next(iter(versions), None)


def _series_of(run: Run, save: Checkpoint) -> Series:
    name = save.candidate.name.series
    return run.snapshot().series_named(name) or Series(name, ())
