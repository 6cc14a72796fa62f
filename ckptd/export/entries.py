"""Gives each tensor the name and the dtype under which an export holds it."""

import re

from ckptd.errors import UsageError
from ckptd.export.average import Stored
from ckptd.export.floats import FLOATS
from ckptd.export.names import exported_names, unwrapped
from ckptd.export.writer import TensorEntry
from ckptd.formats import dtypes
from ckptd.formats.tensors import OpaqueTensor
from ckptd.layouts.weights import ASSEMBLED, WeightSet
from ckptd.verify.nonfinite import packed_names

Entries = dict[str, TensorEntry]

_CASTS = {
    **dict.fromkeys(["float32", "fp32", "f32", "float"], "float32"),
    **dict.fromkeys(["float16", "fp16", "f16", "half"], "float16"),
    **dict.fromkeys(["bfloat16", "bf16"], "bfloat16"),
}


def check_exportable(weights: WeightSet) -> None:
    """Raise UsageError if safetensors cannot hold these weights."""
    entries_of(weights, None, set())


def stored_tensors(weights: WeightSet) -> dict[str, Stored]:
    """Return the tensors under the names that an export gives them. Raises UsageError."""
    tensors = {}
    for name, tensor in unwrapped(weights.tensors).items():
        if isinstance(tensor, OpaqueTensor):
            raise UsageError(f"{name} is {tensor.what}")
        tensors[name] = tensor
    return tensors


def cast_target(spelling: str | None) -> dtypes.DType | None:
    if spelling is None:
        return None
    name = _CASTS.get(spelling.strip().lower().removeprefix("torch."))
    if name is None:
        raise UsageError(f"--dtype takes float32, float16 or bfloat16, not {spelling!r}")
    return dtypes.BY_NAME[name]


def entries_of(
    weights: WeightSet, cast: dtypes.DType | None, widened: set[str], prefix: str | None = None
) -> Entries:
    """Return each tensor under its exported name, with the dtype to write it in."""
    if not weights.tensors:
        raise UsageError(f"{weights.key} holds no tensors")
    tensors = exported_names(weights.tensors, prefix)
    packed = packed_names(tensors)
    entries: Entries = {}
    for stored_as, (name, tensor) in zip(weights.tensors, tensors.items(), strict=True):
        if isinstance(tensor, OpaqueTensor):
            raise UsageError(f"{name} is {tensor.what}")
        if not tensor.dtype.safetensors or (tensor.dtype.safetensors == "F4" and not tensor.shape):
            raise UsageError(f"{name} is {tensor.dtype.name}, which safetensors has no dtype for")
        if name == "__metadata__" or re.search("[\ud800-\udfff]", name):
            raise UsageError(f"safetensors does not allow a tensor to be called {name!r}")
        if tensor.dtype.name not in FLOATS or name in packed:
            target = tensor.dtype
        elif cast:
            target = cast
        elif weights.key == ASSEMBLED and stored_as in widened:
            target = dtypes.BY_NAME["float32"]
        else:
            target = tensor.dtype
        entries[name] = tensor, target
    return entries
