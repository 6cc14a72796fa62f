"""How a verdict is put to a person: the evidence, and the next step."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from ckptd.history.health import healthy_before
from ckptd.history.succession import ACCEPTABLE, DECLARABLE, Objection, Refusal, Succession
from ckptd.history.untrained import does_nothing
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.files import PassedOver
from ckptd.model.findings import MAY_BE_INTENDED, Finding, FindingCode, State
from ckptd.model.health import Suspicion
from ckptd.model.scores import Metric
from ckptd.names.reading import pattern_for

_MOST_FINDINGS = 3
_MOST_PASSED_OVER = 20


def describe_findings(checkpoint: Checkpoint) -> str:
    findings = [finding for finding in checkpoint.findings if finding.state]
    parts = [_sentence(finding, checkpoint.path) for finding in findings[:_MOST_FINDINGS]]
    parts += [f"and {len(findings) - _MOST_FINDINGS} more"] if findings[_MOST_FINDINGS:] else []
    parts += [_rejection(checkpoint.rejected)] if checkpoint.rejected else []
    return "; ".join(parts)


def _rejection(reason: str) -> str:
    """Word the reason that `reject` has stored, which is the user's own or one of its two defaults."""
    if re.fullmatch(r"after step -?\d+", reason):
        return f"you rejected all saves {reason}"
    return "you rejected it" if reason == "by hand" else f"you rejected it: {reason}"


def _sentence(finding: Finding, save: str) -> str:
    file = "" if finding.file == save else finding.file.removeprefix(f"{save}/")
    # What makes a checkpoint incomplete is always worded as the rest of a sentence about the file.
    if finding.state is State.INCOMPLETE:
        return f"{file or 'it'} {finding.message}"
    return f"{file}: {finding.message}" if file else finding.message


def next_step(checkpoint: Checkpoint, path: Path) -> str:
    quoted = shlex.quote(str(path))
    codes = {finding.code for finding in checkpoint.findings if finding.state}
    if FindingCode.PERMISSION in codes:
        return "run ckptd as the user who trains"
    if FindingCode.NOTE_DAMAGED in codes:
        return "remove that note, and give its `reject`, `accept` or `score` command again"
    if FindingCode.NODE_CLASH in codes:
        return (
            "have the trainer put the step in each save's name, and the rank in the name of each rank's file"
        )
    if FindingCode.NODE_SHARE in codes and checkpoint.share:
        return "`ckptd exec --nodes` commits and resumes it, and `ckptd restore` fetches the whole save"
    if FindingCode.NODE_SHARE in codes:
        return (
            "it is kept; copy the shares of all nodes into one folder, and train under `ckptd exec --nodes`"
        )
    if checkpoint.state is State.UNREADABLE:
        return (
            "check the storage; it is kept and read again"
            if checkpoint.is_transient
            else "it is kept; move it if it is not a save"
        )
    if codes <= MAY_BE_INTENDED:
        return f"resume skips it; if this is intended, run `ckptd accept {quoted}`"
    return f"resume skips it; restore it from a copy, or run `ckptd reject {quoted}` to clear this problem"


def describe_succession(succession: Succession) -> str:
    return f"{succession.later.names[0]} succeeds it, {succession.proof.value}"


def describe_refusal(save: Checkpoint, refusal: Refusal) -> str:
    """Say why a later save does not take its place, and what a person can do about that."""
    objection = refusal.objection
    why = f"{refusal.later.names[0]} {objection.value.format(refusal.subject)}"
    if objection in ACCEPTABLE:
        return f"{why}; if that is intended, `ckptd accept` that save"
    if objection is Objection.ADDED_FILE:
        return f"{why}; it stays until you move that file away"
    if objection not in DECLARABLE:
        return why
    name = save.candidate.name
    counters = {"{step}": name.number if name.step is None else name.step, "{epoch}": name.epoch}
    pattern = pattern_for(save.names[0], refusal.later.names[0], save.candidate.is_folder, counters)
    entry = f"{{name: {json.dumps(name.series)}, pattern: {json.dumps(pattern, ensure_ascii=False)}}}"
    return f"{why}; if they are one run, set layouts: [{entry}]"


def describe_suspicion(checkpoint: Checkpoint) -> str | None:
    """Say why a good checkpoint is suspect, if it is."""
    if not checkpoint.suspicions:
        return None
    first = checkpoint.suspicions[0]
    since = "" if first.step == (checkpoint.step_or_epoch or 0) else f" since step {first.step}"
    return f"suspect{since}: {first.message}"


def way_back(
    suspicion: Suspicion, series: Series, run: Path, has_other_series: bool, has_mirror: bool = False
) -> str:
    """Return the commands that end a suspicion, one way or the other."""
    target = shlex.quote(str(run)) + (f" --series {shlex.quote(series.name)}" if has_other_series else "")
    accept = f"if this is intended, run `ckptd accept {target}`"
    earlier = healthy_before(suspicion, series.available)
    if suspicion.is_untrained and all(map(does_nothing, earlier)):
        return f"check the learning rate, and that the optimizer has the weights that are saved; {accept}"
    if not earlier and has_mirror:
        reject = f"`ckptd reject {target} --after {suspicion.healthy_step}`"
        return f"to go back to an earlier save in the mirror, stop the trainer and run {reject}; {accept}"
    if not earlier:
        return f"no earlier save is left to go back to (guard keeps one while it is on); {accept}"
    step = next((save for save in earlier if save.resumable), earlier[0]).step_or_epoch
    return f"to go back, stop the trainer and run `ckptd reject {target} --after {step}`; {accept}"


def describe_passed_over(found: Sequence[PassedOver]) -> list[str]:
    """Return a line for each of the first few, and one that counts the rest."""
    lines = [f"passed over {entry.path}: {entry.why}" for entry in found[:_MOST_PASSED_OVER]]
    if rest := found[_MOST_PASSED_OVER:]:
        lines.append(f"passed over {len(rest)} more, which `ckptd ls --json` lists")
    return lines


def describe_direction(metric: Metric) -> str:
    extreme = "highest" if metric.mode == "max" else "lowest"
    return f"{metric} takes the {extreme} {metric.name} for the best, so you may mean {metric.opposite}"
