"""Brings into a run's state folder what people have said about its saves on other machines."""

from contextlib import suppress

from ckptd.catalog.run import Run
from ckptd.catalog.snapshot_builder import pin_keys
from ckptd.formats.small import read_small
from ckptd.history.changes import tensor_times
from ckptd.mirror.plan.comparison import Comparison
from ckptd.mirror.plan.notes import checkpoint_marks, marks_of, series_identifier, with_marks
from ckptd.model.checkpoint import Location
from ckptd.model.mirror import SERIES_PREFIX, Marks, MirrorLink, MirrorListing, MirrorView
from ckptd.model.own_files import PAUSE_FILE
from ckptd.model.records import Annotation, Manifest, series_annotation_key
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.structs import replace
from ckptd.store import holds
from ckptd.store.state import StateFolder

_COPIED_PAUSE = b"This pause is from another machine, and ends when it is lifted there.\n"


def adopt_marks(
    run: Run, snapshot: RunSnapshot, view: MirrorView, comparison: Comparison
) -> tuple[MirrorLink, bool]:
    """Write the marks that have changed in the mirror. Return the new link, and whether any had.

    Raises OSError.
    """
    assert view.listing
    by_identifier = {series_identifier(series.name): series for series in snapshot.series}
    known = {
        identifier: marks
        for identifier, marks in view.link.marks.items()
        if identifier in view.listing.commits or identifier in view.listing.notes
    }
    # These first, since a cutoff is applied to them only while the series' annotation lacks it.
    for key, marks in comparison.unsent_marks.items():
        write_marks(run.state, snapshot.checkpoints[key].manifest, marks)
    has_changed = _note_commits(run, snapshot, view.listing, comparison) or bool(comparison.unsent_marks)
    has_changed |= _lift_copied_pause(run, view.listing)
    for identifier, note in comparison.notes.items():
        if note.marks.paused and not view.is_paused_here:
            with suppress(FileExistsError), (run.path / PAUSE_FILE).open("xb") as file:
                file.write(_COPIED_PAUSE)
            has_changed = True
        if identifier in by_identifier and replace(note.marks, paused=False) != marks_of(
            by_identifier[identifier].annotation
        ):
            key = series_annotation_key(by_identifier[identifier].name)
            run.state.write(with_marks(Annotation(key), note.marks))
            has_changed = True
        elif checkpoint := comparison.on_disk.get(identifier):
            if checkpoint.location is Location.QUARANTINE:
                continue
            if note.marks != checkpoint_marks(checkpoint):
                keys = pin_keys(
                    by_identifier[series_identifier(checkpoint.candidate.name.series)], checkpoint
                )
                version = keys[-1] if checkpoint.has_fixed_name else None
                write_marks(run.state, checkpoint.manifest, note.marks, version)
                for key in () if note.marks.pin else keys:
                    holds.unpin(run.state, key)
                has_changed = True
        if identifier in by_identifier or identifier in comparison.on_disk:
            known[identifier] = view.listing.note_of(identifier).marks
    return replace(view.link, marks={k: v for k, v in known.items() if v != Marks()}), has_changed


def _lift_copied_pause(run: Run, listing: MirrorListing) -> bool:
    """Remove a pause file that came from another machine, once that has lifted it. Return whether it has."""
    notes = [note for identifier, note in listing.notes.items() if identifier.startswith(SERIES_PREFIX)]
    if not notes or any(note.marks.paused for note in notes):
        return False
    with suppress(OSError):
        if read_small(run.path / PAUSE_FILE, len(_COPIED_PAUSE)) == _COPIED_PAUSE:
            (run.path / PAUSE_FILE).unlink()
            return True
    return False


def _note_commits(run: Run, snapshot: RunSnapshot, listing: MirrorListing, comparison: Comparison) -> bool:
    """Record which of a node's shares are committed, and their scores. Return whether any has changed."""
    notes = {save.key: listing.note_of(identifier) for identifier, save in comparison.on_disk.items()}
    sound = {save.key for name, save in comparison.on_disk.items() if not listing.note_of(name).damage}
    has_changed = False
    for save in (save for save in snapshot.checkpoints.values() if save.share):
        manifest = run.cache.manifests.get(save.key)
        if not (manifest and (share := manifest.share) and manifest.members == save.manifest.members):
            continue
        if save.key in sound:
            scores = {} if share.is_main else notes[save.key].metrics
            share = replace(share, commit="present", waits_for=(), scores=scores)
        elif share.commit == "present" and share.whole:
            share = replace(share, commit="gone")
        if share != manifest.share:
            run.state.write(replace(manifest, share=share))
            has_changed = True
    return has_changed


def write_marks(state: StateFolder, manifest: Manifest, marks: Marks, pin_key: str | None = None) -> None:
    """Write the annotation and the pin of the checkpoint that has this manifest."""
    written_ns = max(tensor_times(manifest.members), default=0)
    signature = manifest.signature or (manifest.sighting.signature if manifest.sighting else None)
    state.write(
        with_marks(Annotation(manifest.key, manifest.identity, written_ns, signature=signature), marks)
    )
    if marks.pin:
        with suppress(holds.BeingMoved):
            holds.Hold(state, pin_key or manifest.key, marks.pin, None)
