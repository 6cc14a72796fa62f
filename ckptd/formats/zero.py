"""Reassembles DeepSpeed ZeRO weights as lists of byte ranges in the ranks' flat master copies."""

import math
from collections.abc import Sequence
from typing import Any

from ckptd.formats.dtypes import BY_NAME
from ckptd.formats.tensors import AnyTensor, OpaqueTensor, Shape, ShardedTensor, Tensor
from ckptd.formats.torch_pickle import checked_shape
from ckptd.formats.values import count, dig, mapping, sequence
from ckptd.model.structs import replace


class _Flat:
    """Treats several one-dimensional tensors as one long one."""

    def __init__(self, parts: Sequence[Any]) -> None:
        if not all(isinstance(part, Tensor) and len(part.shape) == 1 for part in parts):
            raise ValueError("a partition is not a flat tensor")
        self._parts: Sequence[Tensor] = parts
        self.length = sum(part.shape[0] for part in parts)

    def cut(self, start: int, length: int) -> list[Tensor]:
        """Return the pieces that hold `length` items from item `start` on."""
        pieces = []
        for part in self._parts:
            low, high = max(start, 0), min(start + length, part.shape[0])
            if low < high:
                skipped = low * part.stride[0] * part.dtype.size
                pieces.append(replace(part, shape=(high - low,), start=part.start + skipped))
            start -= part.shape[0]
        return pieces


def merge_zero(models: list[object], optimizers: list[object]) -> tuple[dict[str, AnyTensor], set[str]]:
    """Return the whole weights, and the names of the buffers, which DeepSpeed casts to float32.

    `models` and `optimizers` hold the parsed files in the order of their ranks.
    """
    root, states = (
        mapping(models[0]),
        [mapping(dig(optimizer, "optimizer_state_dict")) for optimizer in optimizers],
    )
    module = mapping(root.get("module"))
    names = [name for name in sequence(root.get("buffer_names")) if type(name) is str]
    buffers = {name: module[name] for name in names if isinstance(module.get(name), Tensor)}
    try:
        groups = [_shapes(group) for group in sequence(root["param_shapes"])]
        frozen = _shapes(root.get("frozen_param_shapes"))
        fragments = [mapping(dig(model, "frozen_param_fragments")) for model in models]
        if "fp32_flat_groups" in states[0]:
            weights = _stage_3(groups, states)
            for name, shape in frozen.items():
                weights[name] = _joined(
                    shape, _Flat([fragment[name] for fragment in fragments]).cut(0, math.prod(shape))
                )
        else:
            # Stage 1 lists no frozen parameters, but its `module` holds them whole.
            stored = {name: value for name, value in (module | fragments[0]).items() if type(name) is str}
            weights = {name: tensor for name, tensor in stored.items() if isinstance(tensor, Tensor)}
            weights |= _stages_1_and_2(groups, states)
        merged: dict[str, AnyTensor] = buffers | weights
        for alias, source in mapping(root.get("shared_params")).items():
            if type(alias) is str and source in merged:
                merged[alias] = merged[source]
    except (KeyError, IndexError, TypeError, ValueError) as error:
        # The files may still be sound, so this only prevents the export and does not count as damage.
        parts = tuple(tensor for tensor in module.values() if isinstance(tensor, Tensor))
        return {"the model": OpaqueTensor(f"in ZeRO partitions that do not add up ({error})", parts)}, set()
    return merged, set(buffers)


def share_of_a_rank(model: object, ranks: int) -> int:
    """Return how many items each rank holds under stage 3, with its padding."""
    return sum(_divide_rounding_up(size, ranks) for size in _sizes(model))


def without_padding(model: object, optimizer: object, rank: int, ranks: int) -> dict[Tensor, ShardedTensor]:
    """Map each flat tensor of a stage 3 rank that has padding to the pieces of it that hold values.

    Each parameter is padded to a multiple of the ranks, and before DeepSpeed 0.20 nothing wrote to that
    padding. The result is empty if the tensors do not add up to the parameters.
    """
    flats = sequence(dig(optimizer, "optimizer_state_dict", "fp32_flat_groups"))
    states = mapping(dig(optimizer, "optimizer_state_dict", "optimizer_state_dict", "state"))
    if not all(isinstance(flat, Tensor) and len(flat.shape) == 1 for flat in flats):
        return {}
    if sum(flat.shape[0] for flat in flats) != share_of_a_rank(model, ranks):
        return {}
    sizes, found = iter(_sizes(model)), {}
    for index, flat in enumerate(flats):
        spans, start, offset = [], 0, 0
        while offset < flat.shape[0]:
            size = next(sizes, None)
            if size is None:
                return {}
            share = _divide_rounding_up(size, ranks)
            used = min(max(size - rank * share, 0), share)
            if used < share:
                spans.append((start, offset + used))
                start = offset + share
            offset += share
        if offset != flat.shape[0]:
            return {}
        if not spans:
            continue
        for tensor in (flat, *mapping(states.get(index)).values()):
            if isinstance(tensor, Tensor) and tensor.shape == flat.shape:
                found[tensor] = _only(tensor, [*spans, (start, offset)])
    return found


def _only(flat: Tensor, spans: list[tuple[int, int]]) -> ShardedTensor:
    pieces = tuple(
        ((start,), piece) for start, end in spans for piece in _Flat([flat]).cut(start, end - start)
    )
    return ShardedTensor(flat.dtype, flat.shape, flat.shape, pieces)


def _sizes(model: object) -> list[int]:
    """Return the number of items of each trained parameter, in the order in which they are flattened."""
    shapes = (shape for group in sequence(dig(model, "param_shapes")) for shape in mapping(group).values())
    return [math.prod(checked_shape(shape)) for shape in shapes if type(shape) is tuple]


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def _shapes(group: object) -> dict[str, Shape]:
    return {str.__str__(name): checked_shape(shape) for name, shape in mapping(group).items()}


def _stages_1_and_2(groups: list[dict[str, Shape]], states: list[dict[Any, Any]]) -> dict[str, AnyTensor]:
    weights: dict[str, AnyTensor] = {}
    paddings, alignment = sequence(states[0].get("param_alignment_paddings")), 2 * len(states)
    for index, shapes in enumerate(groups):
        flat, offset = _Flat([state["single_partition_of_fp32_groups"][index] for state in states]), 0
        gaps = sequence(paddings[index]) if paddings else [0] * len(shapes)
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            weights[name] = _joined(shape, flat.cut(offset, math.prod(shape)))
            offset += math.prod(shape) + (count(gap) or 0)
        if _divide_rounding_up(offset, alignment) != _divide_rounding_up(flat.length, alignment):
            raise ValueError(f"{offset} of {flat.length} items are used")
    return weights


def _stage_3(groups: list[dict[str, Shape]], states: list[dict[Any, Any]]) -> dict[str, AnyTensor]:
    weights: dict[str, AnyTensor] = {}
    flats, offset = [_Flat(sequence(state["fp32_flat_groups"])) for state in states], 0
    for name, shape in (pair for shapes in groups for pair in shapes.items()):
        share = _divide_rounding_up(math.prod(shape), len(flats))
        padded = _Flat([piece for flat in flats for piece in flat.cut(offset, share)])
        weights[name] = _joined(shape, padded.cut(0, math.prod(shape)))
        offset += share
    if any(flat.length != offset for flat in flats):
        raise ValueError(f"{offset} of {flats[0].length} items are used")
    return weights


def _joined(shape: Shape, pieces: list[Tensor]) -> ShardedTensor:
    placed, length = [], 0
    for piece in pieces:
        placed.append(((length,), piece))
        length += piece.shape[0]
    dtypes = {piece.dtype for piece in pieces} or {BY_NAME["float32"]}
    if length != math.prod(shape) or len(dtypes) > 1:
        raise ValueError("a parameter reaches past its partitions")
    return ShardedTensor(dtypes.pop(), shape, (length,), tuple(placed))
