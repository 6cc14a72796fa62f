"""The other weights in a save that bear on its model: parts of it that lie apart, and rival versions."""

import posixpath
import re

from ckptd.errors import UsageError
from ckptd.export.floats import FLOATS
from ckptd.formats.tensors import Tensor
from ckptd.layouts.dating import is_long_after
from ckptd.layouts.model_files import MODULE_LIST, component_folders
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.weights import WeightSet


def layers_beside(sets: list[WeightSet], model: WeightSet) -> dict[str, WeightSet]:
    """Return, by key, the sets beside the model that are a single layer, such as its output layer."""

    def is_a_layer(weight_set: WeightSet) -> bool:
        names = [name.removeprefix("0.") for name in weight_set.tensors]
        is_plain = all(isinstance(t, Tensor) and t.dtype.name in FLOATS for t in weight_set.tensors.values())
        return is_plain and "weight" in names and set(names) <= {"weight", "bias"}

    beside = [
        weight_set
        for weight_set in sets
        if weight_set.file == model.file and weight_set.key not in (model.key, *model.parts)
    ]
    if is_a_layer(model):
        return {}
    named = (
        weight_set
        for weight_set in beside
        if re.fullmatch(r"(?!model$)\w{1,60}", weight_set.key) and not weight_set.is_helper
    )
    return {
        weight_set.key: weight_set
        for weight_set in named
        if is_a_layer(weight_set) and "ema" not in weight_set.words
    }


def modules_of(parsed: ParsedCheckpoint, sets: list[WeightSet], model: WeightSet) -> dict[str, WeightSet]:
    """Return, by key, the weights of the modules that a sentence transformer lists beside its model."""
    home = parsed.path(model.file).parent
    if not (home / MODULE_LIST).is_file():
        return {}
    by_folder = {
        parsed.path(weights.file).parent: weights
        for weights in sorted(sets, key=lambda weights: weights.is_safetensors)
        if "/" in weights.key and weights.is_plain_model
    }
    found = (by_folder.get(home / name) for name in component_folders(home))
    return {weights.key: weights for weights in found if weights}


def check_no_later_version(parsed: ParsedCheckpoint, sets: list[WeightSet], model: WeightSet) -> None:
    """Raise UsageError if the same model lies beside it in another file that was written much later."""
    for other in (other for other in sets if other.is_plain_model and other.file != model.file):
        is_beside = posixpath.dirname(other.file) == posixpath.dirname(model.file)
        own, its = parsed.files.get(model.file), parsed.files.get(other.file)
        if (
            is_beside
            and own
            and its
            and is_long_after(its, own.mtime_ns)
            and other.tensors.keys() == model.tensors.keys()
        ):
            raise UsageError(
                f"a loader would take {model.file}, but {other.file} is the same model, written later; "
                "name one of the two with --key"
            )
