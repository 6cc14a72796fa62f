"""Describes a checkpoint as a commit, shows a commit as a checkpoint, and tells whether two are the same."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from ckptd.layouts.dating import dating_members
from ckptd.layouts.inventory import as_mirrored
from ckptd.mirror.plan.notes import marks_of, with_marks
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import Candidate, Member, Naming, hashed_id
from ckptd.model.findings import Finding, FindingCode, State
from ckptd.model.mirror import (
    Commit,
    Marks,
    MirrorListing,
    MirrorView,
    Note,
    Order,
    Recognised,
    StateLocation,
    StoredFile,
)
from ckptd.model.own_files import UNPUBLISHED_STATE_FOLDER
from ckptd.model.position import UNKNOWN, Position
from ckptd.model.reasons import Held, Why
from ckptd.model.records import READER_VERSION, Annotation, Baseline, Cutoff, VerifyResult
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.structs import replace
from ckptd.names.kinds import is_temporary

_KEY_PREFIX = "mirror/"
_SEQUENCE_BITS = 32


def key_of(identifier: str) -> str:
    return _KEY_PREFIX + identifier


def identifier_of(stored: Checkpoint) -> str:
    return stored.key.removeprefix(_KEY_PREFIX)


def sequence_at(order: Order) -> int:
    """Return one number that sorts as the order does."""
    return (order.generation << _SEQUENCE_BITS) + order.sequence


def files_of(checkpoint: Checkpoint) -> tuple[StoredFile, ...]:
    """Return its files under the names that they have in the run. Those not yet verified have no digest."""
    manifest = checkpoint.manifest
    digests = manifest.baseline.digests if manifest.baseline and manifest.identity else {}
    return tuple(
        StoredFile(checkpoint.candidate.original_name(name), size, mtime_ns, digests.get(name, ""))
        for name, size, mtime_ns, _ in as_mirrored(checkpoint.candidate).members
        if not is_temporary(name)
    )


def members_of(files: Iterable[StoredFile]) -> tuple[Member, ...]:
    return tuple(Member(file.name, file.size, file.mtime_ns, 0) for file in files)


def is_same_save(checkpoint: Checkpoint, commit: Commit) -> bool:
    """Whether a checkpoint and a commit that share a name are one save. Either may lack a file."""
    manifest = checkpoint.manifest
    if manifest.identity:
        return manifest.identity == commit.identity
    if checkpoint.share:  # the other nodes' files may be any
        return False
    if manifest.signature and manifest.signature == commit.signature:
        return True
    own, stored = (dating_members(members_of(files)) for files in (files_of(checkpoint), commit.files))
    return sorted(own) == sorted(stored)


def has_all_of(commit: Commit, checkpoint: Checkpoint) -> bool:
    """Whether a commit of the same save has all its files. A log that grows inside it does not count."""
    stored = {file.name: file for file in commit.files}
    return all(
        file.name in stored
        and file.size == stored[file.name].size
        and file.digest in ("", stored[file.name].digest)
        for file in files_of(checkpoint)
        if "/events.out.tfevents" not in file.name
    )


def recognition_of(checkpoint: Checkpoint) -> Recognised:
    name = checkpoint.candidate.name.with_finite_scores()
    return Recognised(name, checkpoint.step, checkpoint.epoch, checkpoint.position or None)


def commit_for(
    checkpoint: Checkpoint, snapshot: RunSnapshot, view: MirrorView, order: Order, note: Note
) -> Commit:
    """Return the commit that a verified checkpoint is to get."""
    manifest, files = checkpoint.manifest, files_of(checkpoint)
    assert manifest.identity
    # The lists of files are found again when the save is read, and would double the commit's size.
    description = replace(
        checkpoint.description,
        path=checkpoint.original_path,
        weight_files=(),
        moment_files=(),
        other_parsed_files=(),
        usual_files=(),
        marker=None,
        safetensors=None,
    )
    series = snapshot.series_named(checkpoint.candidate.name.series)
    health = manifest.health and replace(manifest.health, sample=None)
    return Commit(
        identifier=_identifier(checkpoint, files, view),
        writer=view.link.writer,
        order=order,
        name=recognition_of(checkpoint).name,
        entries=checkpoint.names,
        files=files,
        identity=manifest.identity,
        signature=manifest.signature,
        description=description,
        step=checkpoint.step,
        epoch=checkpoint.epoch,
        position=checkpoint.position or None,
        written=checkpoint.written,
        manifest=replace(
            manifest,
            key=checkpoint.names[0],
            members=(),
            reading=None,
            baseline=None,
            sighting=None,
            health=health,
            share=None,
        ),
        note=note,
        state_location=_state_location(snapshot),
        options=snapshot.options,
        facts=snapshot.listing.facts,
        run=str(snapshot.path),
        launch=snapshot.launch.stored,
        cutoffs_known=max(
            (cutoff.time for cutoff in marks_of(series.annotation if series else None).cutoffs), default=0.0
        ),
    )


def _identifier(checkpoint: Checkpoint, files: tuple[StoredFile, ...], view: MirrorView) -> str:
    """Return a name that no other writer and no other bytes get, and that a second attempt gets again."""
    assert view.listing
    names = _identifiers(view.link.writer, checkpoint.step_or_epoch, files)
    known = view.listing.commits, view.listing.notes, view.listing.damaged
    return next(name for name in names if not any(name in taken for taken in known))


def _identifiers(writer: str, step: int | None, files: tuple[StoredFile, ...]) -> Iterator[str]:
    contents = repr([writer, *sorted((file.name, file.digest) for file in files)])
    return (f"{step or 0:09d}-{hashed_id(f'{n}{contents}')}" for n in itertools.count())


def earlier_copies(commit: Commit, listing: MirrorListing) -> int:
    """Return how many records the mirror has from earlier uploads of the same files by the same writer."""
    names = _identifiers(commit.writer, commit.epoch if commit.step is None else commit.step, commit.files)
    taken = itertools.takewhile(lambda name: name in listing.commits or name in listing.damaged, names)
    return sum(1 for _ in taken)


def _state_location(snapshot: RunSnapshot) -> StateLocation:
    if not snapshot.state_folder.is_relative_to(snapshot.path):
        return "beside"
    return "unpublished" if snapshot.state_folder.name == UNPUBLISHED_STATE_FOLDER else "inside"


def after_cutoffs(marks: Marks, cutoffs: Iterable[Cutoff], save: Commit | Checkpoint) -> Marks:
    """Return its marks with each `reject --after` and `accept --after` that came later than they did."""
    name = save.name if isinstance(save, Commit) else save.candidate.name
    step, known = (
        save.epoch if save.step is None else save.step,
        save.cutoffs_known if isinstance(save, Commit) else 0.0,
    )
    for rejection in sorted(cutoffs, key=lambda cutoff: cutoff.time):
        is_beyond = step is not None and step > rejection.after
        if name.naming is Naming.FIXED and save.step is None and rejection.fixed_after is not None:
            is_beyond = save.written > rejection.fixed_after
        if is_beyond and max(save.written, marks.judged_at, known) < rejection.time:
            marks = replace(marks, rejected=rejection.reason, judged_at=rejection.time)
    return marks


def checkpoint_for(run: Path, commit: Commit, note: Note, is_note_damaged: bool) -> Checkpoint:
    """Return a commit as a checkpoint of `run` that lies in the mirror."""
    key, members = key_of(commit.identifier), members_of(commit.files)
    is_folder = any(file.name not in commit.entries for file in commit.files)
    findings: tuple[Finding, ...] = ()
    if note.damage:
        findings = (Finding(FindingCode.DIGEST, "", f"in the mirror, {note.damage}", State.CORRUPT),)
    elif is_note_damaged:
        message = "its note in the mirror cannot be read, and may hold a rejection"
        findings = (Finding(FindingCode.NOTE_DAMAGED, "", message, State.UNREADABLE),)
    # A commit cannot be read again, so what it records has to do.
    reading = VerifyResult(
        commit.description, verified_at=commit.committed, signature=commit.signature, version=READER_VERSION
    )
    baseline = Baseline(members, {}, commit.identity, commit.manifest.place)
    return Checkpoint(
        candidate=Candidate(run, key, commit.name, commit.entries, is_folder, members, commit.committed),
        manifest=replace(commit.manifest, key=key, members=members, reading=reading, baseline=baseline),
        description=commit.description,
        state=next((finding.state for finding in findings if finding.state), State.GOOD),
        location=Location.MIRROR,
        step=commit.step,
        epoch=commit.epoch,
        metrics=note.metrics | note.marks.scores,
        findings=findings,
        written=commit.written,
        sequence=sequence_at(commit.order),
        position=Position(commit.position or UNKNOWN),
        ever_whole=True,
        annotation=with_marks(Annotation(key), note.marks),
        suspicions=note.suspicions,
        holds=(Held(note.marks.pin, is_pin=True),) if note.marks.pin else (),
        protections=(
            *map(Why.MAY_BE_NO_CHECKPOINT.reason, note.doubts),
            *map(Why.POINTED_AT.reason, note.named_by),
        ),
    )
