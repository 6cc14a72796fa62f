"""NeMo: Lightning saves with the score in the name, and an `-unfinished` file beside one in progress."""

import re
from dataclasses import replace

from ckptd.layouts.layout import Layout
from ckptd.layouts.names import Parsed, parse_name
from ckptd.layouts.save import Save
from ckptd.layouts.trainers.lightning import refine_lightning
from ckptd.layouts.trainers.megatron import check_distributed
from ckptd.model import Candidate, Description

_NAME = re.compile(r"(.+--\w+=[^=]+-(?:epoch|step)=\d+.*?)(-EMA)?(\.ckpt|-unfinished)?")


def _parse_name(entry: str, is_folder: bool) -> Parsed | None:
    """A save, its EMA twin and its marker share one key."""
    match = _NAME.fullmatch(entry) if "--" in entry else None
    if not match or is_folder == bool(match[3]):
        return None
    parsed = parse_name(match[1], True)
    return parsed._replace(key=match[1]) if parsed else None


def _is_nemos(candidate: Candidate) -> bool:
    return _parse_name(candidate.entries[0], candidate.is_folder) is not None


def _refine(save: Save, description: Description) -> Description:
    if markers := [entry for entry in save.candidate.entries if entry.endswith("-unfinished")]:
        save.findings.clear()
        save.report("unfinished", markers[0], "says that this save is being written or removed")
        return description
    if save.candidate.is_folder:
        if save.find("__*.distcp"):
            check_distributed(save)
        return description
    twins = [file for file in save.contents if file.endswith("-EMA.ckpt")]
    for file in twins if len(save.contents) > 1 else ():
        save.contents[file] = save.contents.pop(file)  # last, so that it is not taken for the main file
        save.roles[file].weights = {f"ema.{key}": each for key, each in save.roles[file].weights.items()}
    # Its twin comes later, so only the last good save can say whether one is lacking.
    return replace(refine_lightning(save, description), knows_its_files=False)


LAYOUT = Layout(
    "nemo",
    lambda save: _is_nemos(save.candidate),
    _refine,
    tested=False,
    precedence=15,
    parse_name=_parse_name,
    wants_no_neighbours=_is_nemos,
)
