"""Accounts for all that a checkpoint holds besides its optimizer, so that the checkpoint itself can go."""

import re
from functools import partial

from msgspec import Struct

from ckptd.errors import UsageError
from ckptd.export.configs import as_json
from ckptd.export.entries import check_exportable, stored_tensors
from ckptd.formats import limits
from ckptd.formats.roles import join, tensors_by_path
from ckptd.formats.tensors import AnyTensor, OpaqueTensor, Tensor, byte_count, parts_of
from ckptd.formats.values import tensors_under
from ckptd.formats.window import opened, window_on
from ckptd.layouts.describe import Described
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.weights import WeightSet, are_one_model, are_slices, preferred_weights, weight_sets
from ckptd.units import format_list

OTHER_TENSORS = "other-tensors"
# A key such as `flow_opt` is enough to check its tensors as moments, but not to give them up.
_SURELY_OPTIMIZER = re.compile(r"optim|exp_avg|moment|opt_state|adam|(^|\.)state\.\d", re.IGNORECASE)


class Inventory(Struct, frozen=True):
    """What must outlast a checkpoint."""

    sets: list[WeightSet]  # the model first
    copied_files: list[str]  # those that hold neither weights nor optimizer state
    extracts: dict[str, bytes]  # by file name, what the other files hold that is no tensor
    size: int  # of the weights and the copied files


def full_inventory(described: Described) -> Inventory:
    """Raises UsageError if some weights cannot be exported, or a `Defect` or OSError."""
    parsed = described.parsed
    if described.description.is_opaque or any(
        content.has_opaque_weights for content in parsed.contents.values()
    ):
        raise UsageError("they are in a format that ckptd can check, but cannot convert")
    every = weight_sets(parsed, loose=True)
    sets = _model_first(described, every)
    exported = {part for weights in every for tensor in weights.tensors.values() for part in parts_of(tensor)}
    others: dict[str, AnyTensor] = {}
    converted, extracts = set(), dict[str, bytes]()
    for file, contents in parsed.contents.items():
        moments = parsed.roles[file].moments.items()
        given_up = {
            p for name, t in moments if _SURELY_OPTIMIZER.search(f"{file}.{name}") for p in parts_of(t)
        }
        parts = tensors_under(contents.tree, [limits.PATHS])
        if exported.isdisjoint(parts) and not given_up:
            continue
        converted |= {parsed.path(file), *(record.path for record in contents.records)}
        prefix = file if len(parsed.contents) > 1 else ""
        rest = [part for part in parts if part not in exported and part not in given_up and part.span]
        others |= {join(prefix, name): tensor for name, tensor in _named(contents.tree, rest).items()}
        extracts |= _extracts(parsed, file)
    if others:
        sets.append(WeightSet(OTHER_TENSORS, sets[0].file, sets[0].files, others))
    for weight_set in sets:
        check_exportable(weight_set)
        if weight_set.not_tensors:
            raise UsageError(f"safetensors cannot hold {format_list(weight_set.not_tensors, 3)}")
    copied = [file for file in parsed.files if parsed.path(file) not in converted]
    size = sum(byte_count(tensor) for weights in sets for tensor in stored_tensors(weights).values())
    return Inventory(sets, copied, extracts, size + sum(parsed.files[file].size for file in copied))


def _model_first(described: Described, every: list[WeightSet]) -> list[WeightSet]:
    parsed = described.parsed
    try:
        preferred = preferred_weights(described.weights, parsed.weights_key, parsed.candidate.name.series)
    except UsageError:
        if not described.weights:
            raise
        preferred = None
    model = preferred or described.weights[0]  # all are exported anyway
    held = {part for tensor in model.tensors.values() for part in parts_of(tensor)}
    models = {(weight_set.key, weight_set.file) for weight_set in described.weights}

    def is_in_the_model(weight_set: WeightSet) -> bool:
        is_part = weight_set.key in model.parts and (weight_set.key, weight_set.file) in models
        is_part = is_part and all(held.issuperset(parts_of(tensor)) for tensor in weight_set.tensors.values())
        is_same = (weight_set.key, weight_set.file) == (model.key, model.file)
        # DCP's writer for Hugging Face leaves the slices beside the model that it has joined from them.
        is_slice = (
            are_slices(parsed, list(weight_set.files)) and weight_set.tensors.keys() <= model.tensors.keys()
        )
        return (
            is_part
            or is_same
            or is_slice
            or (are_one_model(model.key, weight_set.key) and (weight_set.key, weight_set.file) in models)
        )

    return [model, *(weight_set for weight_set in every if not is_in_the_model(weight_set))]


def _named(tree: object, parts: list[Tensor]) -> dict[str, AnyTensor]:
    """Return the tensors that these are parts of, by their paths. One without a path gets a number."""
    left, named = dict.fromkeys(parts), {}
    for name, tensor in tensors_by_path(tree).items() if parts else ():
        if not isinstance(tensor, OpaqueTensor) and any(part in left for part in parts_of(tensor)):
            named[name or "tensor"] = tensor
            for part in parts_of(tensor):
                left.pop(part, None)
    return {**named, **{f"unnamed.{number}": part for number, part in enumerate(left)}}


def _extracts(parsed: ParsedCheckpoint, file: str) -> dict[str, bytes]:
    """Return a file's other values as JSON and, since that cannot hold them all, its pickle as it is."""
    contents = parsed.contents[file]
    if contents.format == "safetensors":  # an export leaves out the entries that look like secrets
        has_entries = contents.metadata.keys() - {"format"}
        return {f"{file}.json": as_json(dict(contents.metadata))} if has_entries else {}
    found = {f"{file}.json": as_json(contents.tree)}
    for record in (
        record for record in contents.records if record.name == "data.pkl" and contents.format == "torch-zip"
    ):
        with opened(record.path) as fd:
            window = window_on(fd, record)
            found[f"{file}.data.pkl"] = b"".join(iter(partial(window.read, 1 << 20), b""))
    return found
