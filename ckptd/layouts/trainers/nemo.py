"""Recognises NeMo: Lightning checkpoints with the score in the name, and an `-unfinished` marker file."""

import re

from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.trainers.lightning import refine_lightning
from ckptd.layouts.trainers.megatron import check_distributed
from ckptd.model.files import Candidate
from ckptd.model.findings import FindingCode
from ckptd.model.records import CheckpointInfo
from ckptd.model.structs import replace

_NAME = re.compile(r"(.+--\w+=[^=]+-(?:epoch|step)=\d+.*?)(-EMA)?(\.ckpt|-unfinished)?")
_RANK_FOLDER = re.compile(r"mp_rank_\d+|tp_rank_\d+_pp_rank_\d+|fsdp_shard_\d+")


def _usual_spelling(entry: str, is_folder: bool) -> str | None:
    """Give a checkpoint, its EMA file and its marker one name."""
    match = _NAME.fullmatch(entry) if "--" in entry else None
    # A file must have the suffix, and a folder must not.
    return f"{match[1]}.ckpt" if match and bool(match[3]) != is_folder else None


def _has_nemo_name(candidate: Candidate) -> bool:
    return _usual_spelling(candidate.entries[0], candidate.is_folder) is not None


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    # A rank's folder looks like a run of its own, but its saves are of no use without those of the others.
    is_one_file = not parsed.candidate.is_folder and not _RANK_FOLDER.fullmatch(parsed.candidate.run.name)
    description = replace(description, tested=is_one_file)
    if markers := [entry for entry in parsed.candidate.entries if entry.endswith("-unfinished")]:
        parsed.findings.clear()
        parsed.report(FindingCode.UNFINISHED, markers[0], "says that this save is being written or removed")
        return description
    if parsed.candidate.is_folder:
        check_distributed(parsed)
        return description
    if len(parsed.contents) > 1:
        for file in [file for file in parsed.contents if file.endswith("-EMA.ckpt")]:
            # Move it to the end, so that it is not taken for the main file.
            parsed.contents[file] = parsed.contents.pop(file)
            roles = parsed.roles[file]
            roles.weights = {f"ema.{key}": tensors for key, tensors in roles.weights.items()}
    # The EMA file is written later, so only the last good checkpoint can show that it is missing.
    return replace(refine_lightning(parsed, description), knows_its_files=False)


LAYOUT = Layout(
    "nemo",
    lambda parsed: _has_nemo_name(parsed.candidate),
    _refine,
    usual_spelling=_usual_spelling,
    needs_state_outside=_has_nemo_name,
)
