"""The states of a checkpoint, and the findings that put it in one."""

from enum import StrEnum, auto

from msgspec import Struct


class State(StrEnum):
    """The verdict on a checkpoint. docs/formats.md defines each."""

    WRITING = auto()
    UNVERIFIED = auto()
    GOOD = auto()
    INCOMPLETE = auto()
    CORRUPT = auto()
    NONFINITE = auto()
    UNREADABLE = auto()


DAMAGED = frozenset({State.INCOMPLETE, State.CORRUPT, State.NONFINITE})


class FindingCode(StrEnum):
    """What kind of thing was found. The values are stored, and appear in the index."""

    CHANGED = "changed"
    CRC = "crc"
    DIGEST = "digest"
    FEWER_FILES = "fewer-files"
    FEWER_TENSORS = "fewer-tensors"
    HOLLOW = "hollow"
    IO_ERROR = "io-error"
    MALFORMED = "malformed"
    MISSING = "missing"
    MIXED = "mixed"
    NODE_CLASH = "node-clash"
    NODE_SHARE = "node-share"
    NONFINITE = "nonfinite"
    NOTE_DAMAGED = "note-damaged"
    OVER_LIMIT = "over-limit"
    PERMISSION = "permission"
    PLACEHOLDER = "placeholder"
    REJECTED = "rejected"
    TRUNCATED = "truncated"
    UNFINISHED = "unfinished"
    UNKNOWN_FORMAT = "unknown-format"
    UNSUPPORTED = "unsupported"
    WORKER_DIED = "worker-died"


# Reading the same files again may go better.
TRANSIENT = frozenset(
    {FindingCode.CHANGED, FindingCode.IO_ERROR, FindingCode.PERMISSION, FindingCode.WORKER_DIED}
)
# It holds less than the last good checkpoint, which may be the series' new way.
SMALLER = frozenset({FindingCode.FEWER_FILES, FindingCode.FEWER_TENSORS})
# Files are absent, and those that are there can still be read.
ABSENT = frozenset({FindingCode.MISSING, FindingCode.NODE_SHARE})
# The checkpoint may be just as its trainer meant it to be.
MAY_BE_INTENDED = SMALLER | {
    FindingCode.HOLLOW,
    FindingCode.MISSING,
    FindingCode.MIXED,
    FindingCode.NONFINITE,
}
# `ckptd accept` can overrule these. With any other, the checkpoint cannot be read to its end.
ACCEPTABLE = MAY_BE_INTENDED | {
    FindingCode.CRC,
    FindingCode.DIGEST,
    FindingCode.NODE_SHARE,
    FindingCode.NOTE_DAMAGED,
    FindingCode.PLACEHOLDER,
}


class Finding(Struct, frozen=True):
    """Something seen in one file of a checkpoint. Without a `state` it is a remark and no verdict."""

    code: str  # a FindingCode, or one that a later version has stored
    file: str
    message: str
    state: State | None = None

    def __str__(self) -> str:
        return f"{self.file}: {self.message}" if self.file else self.message

    @property
    def label(self) -> str:
        """The name under which an acceptance of this finding is stored."""
        return f"{self.code}:{self.file}"
