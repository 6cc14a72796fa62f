"""`ckptd inspect`: what a checkpoint holds."""

from collections.abc import Iterator
from dataclasses import replace

from ckptd.commands.one_checkpoint import Opened, open_checkpoint, reading_values
from ckptd.engine.reader import Reader
from ckptd.formats.roles import tensors_by_path
from ckptd.formats.tensors import AnyTensor, OpaqueTensor, byte_count, parts_of
from ckptd.history.wording import describe_findings
from ckptd.layouts.weights import weight_sets
from ckptd.resume.results import Inspection, TensorInfo
from ckptd.resume.target import Target


def inspect_checkpoint(target: Target, reader: Reader, stats: bool) -> Inspection:
    opened = open_checkpoint(target, reader)
    save, found = opened.checkpoint, list(_tensors(opened))
    problem = describe_findings(save) or None
    if save.description.is_opaque and not (problem or found):
        problem = "its tensors are in a format that ckptd can check, but cannot list"
    return Inspection(
        path=save.full_path,
        layout=save.description.layout,
        state=str(save.state),
        step=save.step,
        epoch=save.epoch,
        resumable=save.resumable,
        metrics=dict(save.metrics),
        bytes=save.size,
        problem=problem,
        tensors=tuple(_with_statistics(opened, found, reader) if stats else (info for info, _ in found)),
    )


def _tensors(opened: Opened) -> Iterator[tuple[TensorInfo, AnyTensor]]:
    parsed = opened.described.parsed
    models = {(weights.key, weights.file) for weights in opened.described.weights}
    has_others = any(roles.loose for roles in parsed.roles.values())
    sets = weight_sets(parsed, loose=True) if has_others else opened.described.weights
    listed = {tensor for weights in sets for tensor in weights.tensors.values()}
    listed |= {part for tensor in listed if isinstance(tensor, OpaqueTensor) for part in tensor.parts}
    for weight_set in sets:
        role = (
            "other"
            if (weight_set.key, weight_set.file) not in models
            else "ema"
            if "ema" in weight_set.words
            else "weights"
        )
        yield from (
            _listed(name, tensor, role, weight_set.key) for name, tensor in weight_set.tensors.items()
        )
    for file, roles in parsed.roles.items():
        key = file if len(parsed.files) > 1 else "optimizer"
        yield from (_listed(name, tensor, "optimizer", key) for name, tensor in roles.moments.items())
        listed.update(roles.moments.values())
    for file, contents in parsed.contents.items():
        rest = (
            pair
            for pair in tensors_by_path(contents.tree).items()
            if listed.isdisjoint([pair[1], *parts_of(pair[1])])
        )
        key = file if len(parsed.files) > 1 else "other"
        yield from (_listed(name, tensor, "other", key) for name, tensor in rest)


def _listed(name: str, tensor: AnyTensor, role: str, key: str) -> tuple[TensorInfo, AnyTensor]:
    if isinstance(tensor, OpaqueTensor):
        parts = parts_of(tensor)
        shape, dtype = (parts[0].shape, parts[0].dtype.name) if len(parts) == 1 else (None, None)
        return TensorInfo(name, shape, dtype, sum(map(byte_count, parts)), role, key), tensor
    return TensorInfo(name, tensor.shape, tensor.dtype.name, byte_count(tensor), role, key), tensor


def _with_statistics(
    opened: Opened, found: list[tuple[TensorInfo, AnyTensor]], reader: Reader
) -> list[TensorInfo]:
    # Imported here, since NumPy would double the time of a plain listing.
    from ckptd.export.statistics import statistics_of
    from ckptd.formats.arrays import TensorReader

    size = sum(info.bytes for info, _ in found)
    with (
        reading_values(opened),
        TensorReader() as tensors,
        reader.progress_bar(opened.checkpoint.path, size) as show,
    ):
        return [
            info
            if isinstance(tensor, OpaqueTensor)
            else replace(info, **statistics_of(tensor, tensors, show)._asdict())
            for info, tensor in found
        ]
