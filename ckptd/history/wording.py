"""How a verdict is put to a person: the evidence, and the next step."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ckptd.model.checkpoint import Checkpoint
from ckptd.model.files import PassedOver
from ckptd.model.findings import MAY_BE_INTENDED, Finding, FindingCode, State

_MOST_FINDINGS = 3
_MOST_PASSED_OVER = 20


def describe_findings(checkpoint: Checkpoint) -> str:
    findings = [finding for finding in checkpoint.findings if finding.state]
    parts = [_sentence(finding, checkpoint.path) for finding in findings[:_MOST_FINDINGS]]
    parts += [f"and {len(findings) - _MOST_FINDINGS} more"] if findings[_MOST_FINDINGS:] else []
    parts += [f"rejected: {checkpoint.rejected}"] if checkpoint.rejected else []
    return "; ".join(parts)


def _sentence(finding: Finding, save: str) -> str:
    file = "" if finding.file == save else finding.file.removeprefix(f"{save}/")
    # What makes a checkpoint incomplete is always worded as the rest of a sentence about the file.
    joint = " " if finding.state is State.INCOMPLETE else ": "
    return f"{file}{joint}{finding.message}" if file else finding.message


def next_step(checkpoint: Checkpoint, path: Path) -> str:
    quoted = shlex.quote(str(path))
    codes = {finding.code for finding in checkpoint.findings if finding.state}
    if FindingCode.PERMISSION in codes:
        return "run ckptd as the user who trains"
    if FindingCode.NOTE_DAMAGED in codes:
        return "remove that note, and give its `reject`, `accept` or `score` command again"
    if FindingCode.NODE_SHARE in codes:
        return "it is kept; save to a volume that all nodes share, or copy their shares into one folder"
    if checkpoint.state is State.UNREADABLE:
        return (
            "check the storage; it is kept and read again"
            if checkpoint.is_transient
            else "it is kept; move it if it is no save"
        )
    if codes <= MAY_BE_INTENDED:
        return f"resume skips it; if it is as it should be, run `ckptd accept {quoted}`"
    return f"resume skips it; restore it from a copy, or run `ckptd reject {quoted}` to close this"


def describe_passed_over(found: Sequence[PassedOver]) -> list[str]:
    """Return a line for each of the first few, and one that counts the rest."""
    lines = [f"passed over {each.path}: {each.why}" for each in found[:_MOST_PASSED_OVER]]
    if rest := found[_MOST_PASSED_OVER:]:
        lines.append(f"passed over {len(rest)} more, which `ckptd ls --json` lists")
    return lines
