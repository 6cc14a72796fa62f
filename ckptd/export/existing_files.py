"""Checks that an export will not be mixed with another model that lies in its folder."""

import os
from pathlib import Path

from ckptd.errors import UsageError
from ckptd.export.publishing import is_weights_file, stale_files
from ckptd.layouts.layout import layouts
from ckptd.layouts.model_files import loader_files
from ckptd.names.kinds import is_tensor_file
from ckptd.names.parser import model_of, stem_of


def check_existing_files(folder: Path, files: list[str]) -> tuple[list[str], list[str]]:
    """Return the user's files that the export will replace, and the config files that will stay beside it.

    Raises UsageError if the folder holds another model, which a loader would mix with this one.
    """
    for_a_loader = loader_files(folder)
    present = {
        *os.listdir(folder),
        *for_a_loader,
        *(name for name in files if os.path.lexists(folder / name)),
    }
    theirs = present - stale_files(folder)
    staying = sorted(theirs.difference(files))
    configs = [name for name in staying if name in for_a_loader]
    loader_names = {"model", "pytorch_model", *(stem for layout in layouts() for stem in layout.weight_stems)}
    other_weights = [
        name for name in staying if is_tensor_file(model_of(name)) and stem_of(model_of(name)) in loader_names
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
