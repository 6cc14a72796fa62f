"""What can be wrong with a file. Only bytes that were read can condemn it."""

from pathlib import Path

from ckptd.model import Finding, State


class Defect(Exception):
    code: str
    state: State
    # Set where one file's table of contents led to a defect in another.
    path: Path | None = None

    def finding(self, file: str) -> Finding:
        return Finding(self.code, file, str(self), self.state)


class Truncated(Defect):
    code, state = "truncated", State.INCOMPLETE


class Missing(Defect):
    code, state = "missing", State.INCOMPLETE


class Malformed(Defect):
    code, state = "malformed", State.CORRUPT


class Unsupported(Defect):
    code, state = "unsupported", State.UNREADABLE


class UnknownFormat(Unsupported):
    code = "unknown-format"


class OverLimit(Unsupported):
    code = "over-limit"


def io_finding(file: str, error: OSError) -> Finding:
    if isinstance(error, PermissionError):
        return Finding("permission", file, "this user may not read it", State.UNREADABLE)
    if isinstance(error, FileNotFoundError):
        return Finding("changed", file, "vanished while it was being read", State.UNREADABLE)
    return Finding("io-error", file, f"cannot be read: {error.strerror or error}", State.UNREADABLE)
