"""Checks that an export will not be mixed with another model that lies in its folder."""

import os
from pathlib import Path

from ckptd.errors import UsageError
from ckptd.export.companions import COMPANION
from ckptd.export.publishing import is_weights_file, stale_files
from ckptd.layouts.layout import layouts
from ckptd.layouts.names import SHARD_NUMBER, is_tensor_file, stem_of


def check_existing_files(folder: Path, files: list[str]) -> tuple[list[str], list[str]]:
    """Return the user's files that the export will replace, and the config files that will stay beside it.

    Raises UsageError if the folder holds another model, which a loader would mix with this one.
    """
    theirs = set(os.listdir(folder)) - stale_files(folder)
    staying = sorted(theirs.difference(files))
    configs = [name for name in staying if COMPANION.fullmatch(name)]
    loader_names = {"model", "pytorch_model", *(stem for layout in layouts() for stem in layout.weight_stems)}
    other_weights = [
        name
        for name in staying
        if is_tensor_file(name.removesuffix(".index.json")) and _stem(name) in loader_names
    ]
    replaces_their_weights = any(map(is_weights_file, theirs & set(files)))
    mixed = other_weights
    if not mixed and replaces_their_weights:
        mixed = configs
    if mixed:
        raise UsageError(
            f"{folder} holds files of another model that ckptd did not write ({', '.join(mixed[:5])}); "
            "remove them, or choose another -o"
        )
    return sorted(theirs.intersection(files)), configs


def _stem(name: str) -> str:
    return stem_of(SHARD_NUMBER.sub("", name.removesuffix(".index.json")))
