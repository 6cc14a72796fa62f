"""What the mirror should say about a save, given what the disk and the mirror each say now."""

import posixpath
from collections.abc import Iterator

from msgspec.structs import fields

from ckptd.history.selection import last_full_checkpoints, resume_point
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import Candidate, Listing, hashed_id
from ckptd.model.mirror import SERIES_PREFIX, Marks, Note, Pointer
from ckptd.model.reasons import Why
from ckptd.model.records import Annotation
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.structs import replace
from ckptd.names.kinds import is_named_best, is_named_latest
from ckptd.names.reading import pointer_names

_NO_MARKS = Marks()
_IN_AN_ANNOTATION = [field.name for field in fields(Marks) if field.name not in ("pin", "paused")]


def series_identifier(series: str) -> str:
    return SERIES_PREFIX + hashed_id(series)


def marks_of(annotation: Annotation | None, pin: str | None = None) -> Marks:
    if not (said := annotation):
        return Marks(pin=pin) if pin else _NO_MARKS
    return Marks(pin=pin, **{name: getattr(said, name) for name in _IN_AN_ANNOTATION})


def checkpoint_marks(checkpoint: Checkpoint) -> Marks:
    return marks_of(checkpoint.annotation, checkpoint.pin)


def with_marks(annotation: Annotation, marks: Marks) -> Annotation:
    return replace(annotation, **{name: getattr(marks, name) for name in _IN_AN_ANNOTATION})


def merge_marks(own: Marks, before: Marks | None, stored: Marks) -> Marks:
    """Take each field from the disk if it has changed there since `before`, and otherwise from the mirror."""
    before = before or _NO_MARKS
    if own == before:
        return stored
    names = (field.name for field in fields(Marks) if getattr(own, field.name) != getattr(before, field.name))
    merged = replace(stored, **{name: getattr(own, name) for name in names})
    if own.judged_at != stored.judged_at:  # the later of a rejection and an acceptance stands
        later = max(own, stored, key=lambda marks: marks.judged_at)
        merged = replace(merged, rejected=later.rejected, judged_at=later.judged_at)
    cutoffs = sorted({*own.cutoffs, *stored.cutoffs}, key=lambda cutoff: cutoff.time)
    return replace(merged, cutoffs=tuple(cutoffs), scores=stored.scores | merged.scores)


def _with_own_marks(note: Note, own: Marks, before: Marks) -> Note:
    """Merge the disk's marks into a note. One that was lost and written anew has taken nothing back."""
    was_unpinned = note.was_unpinned or bool(before.pin and not own.pin)
    if before.pin and not (note.marks.pin or was_unpinned):
        before = replace(before, pin=None)
    if before.judged_at and not note.marks.judged_at:
        before = replace(before, rejected=None, judged_at=0.0)
    marks = merge_marks(own, before, note.marks)
    return replace(note, marks=marks, was_unpinned=was_unpinned and not marks.pin)


class NoteTaker:
    """Gives the notes of the checkpoints in one snapshot."""

    def __init__(self, snapshot: RunSnapshot) -> None:
        self._pointers = list(_pointers_in(snapshot.listing))
        self._latest = _latest_keys(snapshot) if self._pointers else set()
        self._last_full = {save.key for series in snapshot.series for save in last_full_checkpoints(series)}

    def note_of(
        self,
        checkpoint: Checkpoint,
        before: Marks | None = None,
        stored: Note | None = None,
        is_own: bool = True,
    ) -> Note:
        """Return its note. What the disk does not know stays as it is in the `stored` one.

        Unless the commit `is_own`, the links that once named it may only have been lost with their disk.
        """
        note = _with_own_marks(stored or Note(), checkpoint_marks(checkpoint), before or _NO_MARKS)
        if not checkpoint.usable:
            return note
        doubts = [reason.text for reason in checkpoint.protections if reason.code is Why.MAY_BE_NO_CHECKPOINT]
        if checkpoint.key in self._last_full:
            doubts.append(Why.LAST_FULL.value)
        pointers = dict(self._pointers_to(checkpoint))
        # Whatever points at the latest save moves on with each one, and that save stays anyway.
        named_by = (reason for reason in checkpoint.protections if reason.code is Why.POINTED_AT)
        moving = {name for name, pointer in pointers.items() if _names_the_latest(name, pointer)}
        lasting = (reason.text for reason in named_by if reason.pointer not in moving)
        return replace(
            note,
            metrics=note.metrics | checkpoint.metrics,
            suspicions=checkpoint.suspicions,
            pointers={k: v for k, v in note.pointers.items() if not is_named_best(k) or "/" in k} | pointers,
            doubts=note.doubts if checkpoint.origin else tuple(doubts),
            named_by=tuple(dict.fromkeys([*(() if is_own else note.named_by), *lasting])),
        )

    def _may_move(self, name: str, pointer: Pointer, named: Candidate) -> bool:
        is_at_the_latest = named.key in self._latest and not is_named_best(name)
        return is_at_the_latest or _names_the_latest(name, pointer)

    def _pointers_to(self, checkpoint: Checkpoint) -> Iterator[tuple[str, Pointer]]:
        """Yield the pointers that name it, and those that would if it were the latest save."""
        own = checkpoint.candidate
        for name, pointer, named in self._pointers:
            if named.key == own.key:
                yield name, pointer
            elif self._may_move(name, pointer, named) and named.name.series == own.name.series:
                text = _turned(pointer.text, named, own, checkpoint.names)
                if text and named.name.naming is own.name.naming:
                    yield name, replace(pointer, text=text)


def _latest_keys(snapshot: RunSnapshot) -> set[str]:
    """Return the keys of each series' resume point and of the save that it wrote last."""
    latest = ((resume_point(series), *series.at(Location.RUN)[:1]) for series in snapshot.series)
    return {save.key for saves in latest for save in saves if save}


def _names_the_latest(name: str, pointer: Pointer) -> bool:
    """Whether it moves on with each save. A link with another name may be a person's way to keep one."""
    return not is_named_best(name) and (is_named_latest(name) or not pointer.is_link)


def _pointers_in(listing: Listing) -> Iterator[tuple[str, Pointer, Candidate]]:
    """Yield the run's pointer files and symlinks, each with the checkpoint that it names."""
    found = {name: Pointer(text) for name, text in listing.pointers.items() if text}
    for link, target in listing.links:
        folder, name = posixpath.split(link)
        if (
            folder == str(listing.path)
            and target.startswith(f"{folder}/")
            and name not in listing.pointer_texts
        ):
            found[name] = Pointer(target.removeprefix(f"{folder}/"), is_link=True)
    for name, pointer in found.items():
        named = next(
            (candidate for candidate in listing.candidates if pointer_names(pointer.text, candidate)), None
        )
        if not named or name.startswith("."):
            continue
        if pointer.text.startswith("/"):
            parts = pointer.text.split("/")
            start = max((at for at, part in enumerate(parts) if part in named.entries), default=-1)
            pointer = Pointer("/".join(parts[start:]), is_absolute=True)
        yield name, pointer, named


def _turned(text: str, named: Candidate, own: Candidate, entries: tuple[str, ...]) -> str | None:
    """Return a pointer's text with `own` in the place of `named`, or None if that is unclear."""
    if text.isdecimal():
        numbers = ((named.name.step, own.name.step), (named.name.number, own.name.number))
        pairs = (*numbers, (named.name.epoch, own.name.epoch))
        return next((str(new) for old, new in pairs if old == int(text) and new is not None), None)
    # Names that differ only in their numbers sort alike, so the entries pair up.
    names: dict[str, str] = {}
    numbered = (sorted(filter(_has_a_number, names)) for names in (named.entries, entries))
    for old, new in zip(*numbered, strict=False):
        names |= {posixpath.splitext(old)[0]: posixpath.splitext(new)[0], old: new}
    turned = "/".join(names.get(part, part) for part in text.split("/"))
    return turned if turned != text else None


def _has_a_number(entry: str) -> bool:
    return any(map(str.isdigit, entry))
