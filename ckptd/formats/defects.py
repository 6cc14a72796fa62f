"""What can be wrong with a file. Only bytes that were read can condemn it."""

from pathlib import Path

from ckptd.model.findings import Finding, FindingCode, State


class Defect(Exception):
    code: FindingCode
    state: State
    # Set where one file's table of contents led to a defect in another.
    path: Path | None = None

    def finding(self, file: str) -> Finding:
        return Finding(self.code, file, str(self), self.state)


class Truncated(Defect):
    code, state = FindingCode.TRUNCATED, State.INCOMPLETE


class Missing(Defect):
    code, state = FindingCode.MISSING, State.INCOMPLETE


class Malformed(Defect):
    code, state = FindingCode.MALFORMED, State.CORRUPT


class Unsupported(Defect):
    code, state = FindingCode.UNSUPPORTED, State.UNREADABLE


class UnknownFormat(Unsupported):
    code = FindingCode.UNKNOWN_FORMAT


class OverLimit(Unsupported):
    code = FindingCode.OVER_LIMIT


def io_finding(file: str, error: OSError) -> Finding:
    if isinstance(error, PermissionError):
        return Finding(FindingCode.PERMISSION, file, "this user may not read it", State.UNREADABLE)
    if isinstance(error, FileNotFoundError):
        return Finding(FindingCode.CHANGED, file, "vanished while it was being read", State.UNREADABLE)
    return Finding(FindingCode.IO_ERROR, file, f"cannot be read: {error.strerror or error}", State.UNREADABLE)
