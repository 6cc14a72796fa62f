"""Defines what can be wrong with a file. A failure to read it never counts as damage."""

from pathlib import Path

from ckptd.model.findings import Finding, FindingCode, State


class Defect(Exception):
    """A fault that was found in a file's bytes. The message continues a sentence about the file."""

    code: FindingCode
    state: State
    # Set where one file's table of contents led to a defect in another.
    path: Path | None = None

    def finding(self, file: str) -> Finding:
        return Finding(self.code, file, str(self), self.state)


class Truncated(Defect):
    """The file ends early, or its writer stopped before it had written everything."""

    code, state = FindingCode.TRUNCATED, State.INCOMPLETE


class Missing(Defect):
    """A file or a piece that the metadata lists is absent, or is from another save."""

    code, state = FindingCode.MISSING, State.INCOMPLETE


class Malformed(Defect):
    """The file's bytes break the rules of its format."""

    code, state = FindingCode.MALFORMED, State.CORRUPT


class Unsupported(Defect):
    """The file may be sound, but it uses something that ckptd cannot read."""

    code, state = FindingCode.UNSUPPORTED, State.UNREADABLE


class UnknownFormat(Unsupported):
    """The file is in none of the formats that ckptd knows."""

    code = FindingCode.UNKNOWN_FORMAT


class OverLimit(Unsupported):
    """The file exceeds one of the bounds in `ckptd.formats.limits`."""

    code = FindingCode.OVER_LIMIT


def io_finding(file: str, error: OSError) -> Finding:
    """Return the finding for a file that could not be read."""
    if isinstance(error, PermissionError):
        return Finding(FindingCode.PERMISSION, file, "this user may not read it", State.UNREADABLE)
    if isinstance(error, FileNotFoundError):
        return Finding(FindingCode.CHANGED, file, "vanished while it was being read", State.UNREADABLE)
    return Finding(FindingCode.IO_ERROR, file, f"cannot be read: {error.strerror or error}", State.UNREADABLE)
