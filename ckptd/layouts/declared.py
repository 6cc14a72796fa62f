"""Layouts that users declare in the config: a name pattern, the files to expect, and where things are."""

import functools
import re
from collections.abc import Sequence

from ckptd.formats.values import dig, mapping
from ckptd.layouts.layout import Layout
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.saved_scores import scores_in
from ckptd.model.files import CheckpointName, DeclaredLayout, Naming
from ckptd.model.records import CheckpointInfo
from ckptd.model.scores import Metrics
from ckptd.model.structs import replace

_FIELDS = {"{step}": r"(?P<step>\d{1,18})", "{epoch}": r"(?P<epoch>\d{1,18})", "*": ".*?"}


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    parts = re.split(r"(\{step\}|\{epoch\}|\*)", pattern)
    return re.compile("".join(_FIELDS.get(part) or re.escape(part) for part in parts))


def parse_declared(
    entry: str, declared: Sequence[DeclaredLayout]
) -> tuple[CheckpointName, DeclaredLayout] | None:
    for layout in declared:
        if match := _compiled(layout.pattern).fullmatch(entry):
            numbers = {field: int(digits) for field, digits in match.groupdict().items()}
            return CheckpointName(
                layout.name, Naming.STEPPED, numbers.get("step"), numbers.get("epoch")
            ), layout
    return None


def _refine(parsed: ParsedCheckpoint, description: CheckpointInfo) -> CheckpointInfo:
    layout = parsed.candidate.declared
    assert layout
    marker = layout.marker if parsed.candidate.is_folder else None
    if parsed.candidate.is_folder:
        needed = filter(None, (*layout.files, marker))
        parsed.require(*(pattern for pattern in needed if not parsed.find(pattern)))
    parsed.weights_key = layout.weights
    return replace(
        description,
        layout=layout.name,
        is_declared=True,
        metrics=description.metrics | _scores(parsed, layout.scores or ""),
        knows_its_files=bool(layout.files or marker),
        marker=parsed.in_run(marker) if marker else description.marker,
        looks_mixed=parsed.looks_mixed(marker) if marker else description.looks_mixed,
    )


def _scores(parsed: ParsedCheckpoint, place: str) -> Metrics:
    """Return the scores at `place`: a file, a dotted key in a save of one file, or `file:key`."""
    file, _, key = place.partition(":")
    if not parsed.candidate.is_folder and place:
        file, key = next(iter(parsed.files), ""), key or file
    root = parsed.tree(file) if file in parsed.contents else parsed.document(file)
    keys = key.split(".") if key else []
    found = dig(root, *keys)
    return scores_in(mapping(found)) or (scores_in({keys[-1]: found}) if keys else {})


DECLARED = Layout("declared", lambda parsed: parsed.candidate.declared is not None, _refine)
