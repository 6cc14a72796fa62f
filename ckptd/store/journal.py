"""A capped log of what happened to a run's saves, so that `why` can answer after one is gone."""

import os
import time

from msgspec import Struct

from ckptd.formats import limits
from ckptd.formats.small import read_small
from ckptd.history.ranking import likeliest_first
from ckptd.model.scores import Metrics
from ckptd.model.structs import replace
from ckptd.rights import rights_of
from ckptd.store import documents
from ckptd.store.documents import unshare
from ckptd.store.state import StateFolder

_CAP_BYTES = 2 << 20
_MOST_SCORES = 32
_CURRENT, _PREVIOUS = "journal.jsonl", "journal.1.jsonl"


class JournalEntry(Struct, frozen=True):
    """One thing that happened to the checkpoint whose entries are `names`."""

    time: float
    event: str
    names: tuple[str, ...]
    reason: str = ""
    step: int | None = None
    bytes: int = 0
    identity: str | None = None
    signature: str | None = None
    # Of a save that was good when it went, so that whoever asks for the best can be told of it:
    series: str | None = None
    scores: Metrics = {}

    def of_a_good_save(self, series: str, scores: Metrics) -> "JournalEntry":
        names = sorted(scores, key=likeliest_first)[:_MOST_SCORES]
        return replace(self, series=series, scores={name: scores[name] for name in names})


def append(state: StateFolder, entry: JournalEntry) -> bool:
    """Add an entry to the journal. Return False if it cannot be written."""
    try:
        with rights_of(state.run):
            _append(state, entry)
    except OSError:
        return False
    return True


def _append(state: StateFolder, entry: JournalEntry) -> None:
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
    unshare(state.path / _CURRENT)
    with open(os.open(state.path / _CURRENT, flags, 0o666), "r+b", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        # A full disk may have cut the last line short.
        start = b"\n" if size and os.pread(file.fileno(), 1, size - 1) != b"\n" else b""
        file.write(start + documents.encode(entry))
    if size > _CAP_BYTES:
        os.replace(state.path / _CURRENT, state.path / _PREVIOUS)


def record(
    state: StateFolder, event: str, names: tuple[str, ...], reason: str, step: int | None = None
) -> None:
    append(state, JournalEntry(time.time(), event, names, reason, step))


def read(state: StateFolder) -> list[JournalEntry]:
    entries = []
    for name in (_PREVIOUS, _CURRENT):
        try:
            lines = read_small(state.path / name, limits.JOURNAL_BYTES).splitlines()
        except OSError:
            continue
        for line in lines:
            try:
                entries.append(documents.decode(line, JournalEntry))
            except (ValueError, documents.NewerSchema):
                continue
    return entries
