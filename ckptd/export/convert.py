"""One checkpoint's weights into a folder: named for their loader, sharded if large, published last."""

import json
import os
import posixpath
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from ckptd.errors import Damaged, NoRoom, TryAgain, UsageError
from ckptd.export.companions import companion_files, embedded_config, with_dtype
from ckptd.export.publishing import STAGING_PREFIX, publish
from ckptd.export.writer import FLOATS, TensorEntry, entry_bytes, write_safetensors
from ckptd.formats import dtypes
from ckptd.formats.defects import Defect
from ckptd.formats.tensors import AnyTensor, OpaqueTensor
from ckptd.layouts.describe import Described, describe
from ckptd.layouts.layout import layouts
from ckptd.layouts.members import relist
from ckptd.layouts.weights import ASSEMBLED, WeightSet, choose_weights
from ckptd.model.files import Candidate
from ckptd.units import format_size
from ckptd.verify.nonfinite import packed_names
from ckptd.verify.sweep import Progress

SHARD_BYTES = 5_000_000_000
_CASTS = {
    **dict.fromkeys(["float32", "fp32", "f32", "float"], "float32"),
    **dict.fromkeys(["float16", "fp16", "f16", "half"], "float16"),
    **dict.fromkeys(["bfloat16", "bf16"], "bfloat16"),
}
_WRAPPER = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."
)


class ExportRequest(NamedTuple):
    candidate: Candidate
    folder: Path
    key: str | None = None
    dtype: str | None = None
    shard_bytes: int = SHARD_BYTES


def export(request: ExportRequest, progress: Progress = lambda _: None) -> Path:
    """Returns the weights file, or the index of its shards. The caller has verified the checkpoint."""
    candidate, folder = request.candidate, request.folder
    described = describe(candidate, loose=True)
    source = candidate.run / described.description.path
    try:
        weights = choose_weights(
            described.weights, request.key or described.parsed.weights_key, candidate.name.series
        )
        entries = _entries(weights, _cast_target(request.dtype), described.parsed.widened)
        folder.mkdir(parents=True, exist_ok=True)
        needed, free = sum(map(entry_bytes, entries.values())), shutil.disk_usage(folder).free
        if needed > free:
            raise NoRoom(f"{folder} has {format_size(free)} free and the export needs {format_size(needed)}")
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder) as staging:
            files = _write(Path(staging), described, weights, entries, request, progress)
            if relist(candidate).members != candidate.members:
                raise TryAgain(f"{source} changed while it was being exported; try again")
            publish(Path(staging), folder, files)
    except UsageError as error:
        raise UsageError(f"cannot export {source}: {error}") from None
    except Defect as defect:
        raise Damaged(f"cannot export {source}: it {defect}") from None
    return folder / files[-1]


def _cast_target(spelling: str | None) -> dtypes.DType | None:
    if spelling is None:
        return None
    name = _CASTS.get(spelling.strip().lower().removeprefix("torch."))
    if name is None:
        raise UsageError(f"--dtype takes float32, float16 or bfloat16, not {spelling!r}")
    return dtypes.BY_NAME[name]


def _entries(weights: WeightSet, cast: dtypes.DType | None, widened: set[str]) -> dict[str, TensorEntry]:
    tensors = _unwrapped(weights.tensors)
    packed = packed_names(tensors)
    entries = {}
    for stored_as, (name, tensor) in zip(weights.tensors, tensors.items(), strict=True):
        if isinstance(tensor, OpaqueTensor):
            raise UsageError(f"{name} is {tensor.what}")
        if not tensor.dtype.safetensors or (tensor.dtype.safetensors == "F4" and not tensor.shape):
            raise UsageError(f"{name} is {tensor.dtype.name}, which safetensors has no dtype for")
        if name == "__metadata__" or re.search("[\ud800-\udfff]", name):
            raise UsageError(f"safetensors does not allow a tensor to be called {name!r}")
        is_widened = weights.key == ASSEMBLED and stored_as in widened
        target = cast or (dtypes.BY_NAME["float32"] if is_widened else tensor.dtype)
        entries[name] = tensor, target if tensor.dtype.name in FLOATS and name not in packed else tensor.dtype
    return entries


def _unwrapped(tensors: dict[str, AnyTensor]) -> dict[str, AnyTensor]:
    """`module.` goes only if every name has it: otherwise it is some layer's own name."""
    names = [_WRAPPER.sub("", name) for name in tensors]
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return dict(zip(names, tensors.values(), strict=True)) if len(set(names)) == len(names) else tensors


def _write(
    staging: Path,
    described: Described,
    weights: WeightSet,
    entries: dict[str, TensorEntry],
    request: ExportRequest,
    progress: Progress,
) -> list[str]:
    """Returns the names written, with the one that a loader opens first at the end."""
    parsed = described.parsed
    mode = 0o600 | (
        0o666 & min((parsed.path(file).stat().st_mode for file in weights.files), key=lambda m: m & 0o44)
    )
    extras = {name: path.read_bytes() for name, path in companion_files(parsed, weights).items()}
    if "config.json" in extras and (cast := _cast_target(request.dtype)):
        extras["config.json"] = with_dtype(extras["config.json"], cast)
    if "config.json" not in extras and (config := embedded_config(parsed, weights)):
        extras["config.json"] = config

    stems = (stem for layout in layouts() for stem in layout.weight_stems)
    stem = next((stem for stem in stems if posixpath.basename(weights.file).startswith(stem)), "model")
    groups = _shard(entries, request.shard_bytes)
    shards = {f"{stem}-{n:05d}-of-{len(groups):05d}.safetensors": group for n, group in enumerate(groups, 1)}
    if len(groups) == 1:
        shards = {f"{stem}.safetensors": groups[0]}
    for name, group in shards.items():
        write_safetensors(staging / name, group, mode, progress)
    index = {}
    if len(groups) > 1:
        size = sum(map(entry_bytes, entries.values()))
        weight_map = {tensor: name for name, group in shards.items() for tensor in group}
        document = {"metadata": {"total_size": size}, "weight_map": weight_map}
        index[f"{stem}.safetensors.index.json"] = json.dumps(document, indent=2).encode()
    for name, content in (extras | index).items():
        with open(os.open(staging / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    return [*extras, *shards, *index]


def _shard(entries: dict[str, TensorEntry], most: int) -> list[dict[str, TensorEntry]]:
    groups: list[dict[str, TensorEntry]] = [{}]
    size = 0
    for name, entry in entries.items():
        if groups[-1] and size + entry_bytes(entry) > most:
            groups.append({})
            size = 0
        groups[-1][name] = entry
        size += entry_bytes(entry)
    return groups
