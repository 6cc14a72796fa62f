"""Looks in one save for signs of whether its weights have been trained at all."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice

import xxhash

from ckptd.formats.tensors import AnyTensor, Tensor, is_empty, item_count, parts_of
from ckptd.formats.values import mapping, number, sequence
from ckptd.formats.window import opened, read_at
from ckptd.layouts.describe import Described
from ckptd.model.health import Sample, Training
from ckptd.verify.nonfinite import scan_floats
from ckptd.verify.weight_statistics import can_be_sampled, shape_of

# What one module adds is a product of these, so it is nothing if any of them is zero.
_FACTOR = re.compile(
    r"lora(_linear_layer|_embedding|_kernel)?[._](a|b|e|up|down)(?![a-z])"
    r"|adapter[._](linear_(in|out)|up|down)"
    r"|(hada|lokr)_w[12](_[ab])?|oft_(r|blocks)|vera_lambda_[bd]|fourierft_spectrum",
    re.IGNORECASE,
)
# A forward pass changes these, with no training.
_STATISTIC = re.compile(r"(running|moving)_(mean|var)|batch_stats|_extra_state")
_END_BYTES = 256
_MOST_WITHOUT_CRC = 5000
_MOST_MOMENTS = 32
_PIECE_BYTES, _MOST_PIECES = 64 << 10, 16

_Weights = Sequence[tuple[str, AnyTensor]]


def training_of(described: Described, sample: Sample | None) -> Training | None:
    """Return None unless it has matrices, and all its weights can be read. Raises a `Defect` or OSError."""
    weights = [
        (f"{index}/{name}", tensor)
        for index, weight_set in enumerate(described.weights)
        for name, tensor in weight_set.tensors.items()
        if not is_empty(tensor)
    ]
    matrices = [tensor for _, tensor in weights if len(shape_of(tensor)) > 1]
    if described.description.is_opaque or not matrices or not all(parts_of(t) for _, t in weights):
        return None
    roles = described.parsed.roles.values()
    # All that is trained may lie beside the model, as a learnt prompt does.
    beside = [
        t for role in roles for tensors in role.loose.values() for t in tensors.values() if shape_of(t)[1:]
    ]
    trained = [t for name, t in weights if item_count(t) > 1 and not _STATISTIC.search(name)]
    moments = (t for role in roles for t in role.moments.values() if item_count(t) > 1)
    has_no_rate = _rates_in(optimizer for role in roles for optimizer in role.optimizers) == {0}
    return Training(
        weights=_hash_of([*trained, *beside], sample.values if sample else b""),
        moments=None if has_no_rate else _hash_of(islice(moments, _MOST_MOMENTS)),
        does_nothing=_zero_adapter(weights) or _zero_model(matrices),
    )


def _rates_in(optimizers: Iterable[object]) -> set[float | None]:
    groups = (group for optimizer in optimizers for group in sequence(mapping(optimizer).get("param_groups")))
    return {number(mapping(group).get("lr")) for group in groups}


def _hash_of(tensors: Iterable[AnyTensor], seed: bytes = b"") -> str | None:
    """Hash each tensor's CRC or, if its format has none, its two ends. New tokens are added at the end."""
    hasher, without_crc = xxhash.xxh3_64(seed), list[Tensor]()
    for part in (part for tensor in tensors for part in parts_of(tensor)):
        if part.record.crc:
            hasher.update(part.record.crc.to_bytes(4, "little"))
        elif part.record.deflated_size is not None or len(without_crc) == _MOST_WITHOUT_CRC:
            return None
        else:
            without_crc.append(part)
    for path, parts in groupby(without_crc, key=lambda part: part.record.path):
        with opened(path) as fd:
            for part in parts:
                start, size = part.record.offset + part.start, min(part.span, _END_BYTES)
                hasher.update(read_at(fd, start, size) + read_at(fd, start + part.span - size, size))
    return hasher.hexdigest()


def _zero_adapter(weights: _Weights) -> str | None:
    modules: dict[str, list[tuple[str, AnyTensor]]] = defaultdict(list)
    for name, tensor in weights:
        if not name.endswith("bias") and (module := _FACTOR.sub("", name)) != name:
            modules[module].append((name, tensor))
    zeros = []
    for factors in modules.values():
        if not (zero := next((name for name, tensor in factors if _is_zero(tensor)), None)):
            return None
        zeros.append(zero.partition("/")[2])
    if not zeros:
        return None
    return f"the adapter does nothing, since each layer has a factor that is all zero, such as {zeros[0]}"


def _zero_model(matrices: Sequence[AnyTensor]) -> str | None:
    return "every weight matrix is all zero" if all(map(_is_zero, matrices)) else None


def _is_zero(tensor: AnyTensor) -> bool:
    return all(
        can_be_sampled(part) and not any(any(scan_floats(piece, part.dtype)) for piece in _pieces_of(part))
        for part in parts_of(tensor)
    )


def _pieces_of(part: Tensor) -> Iterator[memoryview]:
    """Yield all of a small tensor's bytes, and evenly spread pieces of a large one."""
    count = -(-part.span // _PIECE_BYTES)
    with opened(part.record.path) as fd:
        for index in sorted({(count - 1) * at // (_MOST_PIECES - 1) for at in range(_MOST_PIECES) if count}):
            start = index * _PIECE_BYTES
            size = min(_PIECE_BYTES, part.span - start)
            yield memoryview(read_at(fd, part.record.offset + part.start + start, size))
