"""Exports one checkpoint's weights to a folder, under the names that their loader expects."""

import json
import os
import posixpath
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from ckptd.errors import Damaged, NoRoom, TryAgain, UsageError
from ckptd.export.companions import COMPANION, companion_files, embedded_config, with_dtype
from ckptd.export.publishing import STAGING_PREFIX, is_entry_point, is_weights_file, publish, stale_files
from ckptd.export.writer import FLOATS, TensorEntry, entry_bytes, write_safetensors
from ckptd.formats import dtypes
from ckptd.formats.defects import Defect
from ckptd.formats.tensors import AnyTensor, OpaqueTensor, Tensor
from ckptd.layouts.describe import describe
from ckptd.layouts.layout import layouts
from ckptd.layouts.members import relist
from ckptd.layouts.names import SHARD_NUMBER, is_tensor_file, stem_of
from ckptd.layouts.parsed import ParsedCheckpoint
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
    """What to export and where to. `key` chooses the weights, and `dtype` casts them."""

    candidate: Candidate
    folder: Path
    key: str | None = None
    dtype: str | None = None
    shard_bytes: int = SHARD_BYTES
    with_pieces: bool = False  # also write the layers that the trainer has saved apart from the model


class Exported(NamedTuple):
    """A finished export, with what its caller should tell the user."""

    path: Path  # the weights file, or the index of its shards
    weights: WeightSet
    other_sets: list[str]  # the keys of the weights that were not chosen
    pieces: list[str]  # the files of layers that were saved apart
    replaced: list[str]  # files that were overwritten though no export had written them
    foreign: list[str]  # config and tokenizer files that lie beside it and are no part of it


def export(request: ExportRequest, progress: Progress = lambda _: None) -> Exported:
    """Write a checkpoint's weights, config and tokenizer into a folder. The caller has verified it."""
    candidate, folder = request.candidate, request.folder
    described = describe(candidate, loose=True)
    parsed, source = described.parsed, candidate.run / described.description.path
    try:
        if described.description.is_opaque and not described.weights:
            raise UsageError("its weights are in a format that ckptd can check, but cannot convert")
        weights = choose_weights(described.weights, request.key or parsed.weights_key, candidate.name.series)
        entries = _entries(weights, _cast_target(request.dtype), parsed.widened)
        shards, small_files = _plan_files(parsed, weights, entries, request)
        pieces = _pieces(described.weights, weights) if request.with_pieces else {}
        shards |= {file: _entries(each, _cast_target(request.dtype), set()) for file, each in pieces.items()}
        # The file that a loader opens first comes last.
        files = sorted([*small_files, *shards], key=lambda file: is_entry_point(file) and file not in pieces)
        folder.mkdir(parents=True, exist_ok=True)
        replaced, foreign = _check_existing_files(folder, files)
        needed, free = sum(map(entry_bytes, entries.values())), shutil.disk_usage(folder).free
        if needed > free:
            raise NoRoom(f"{folder} has {format_size(free)} free and the export needs {format_size(needed)}")
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder) as staging:
            _write(Path(staging), shards, small_files, _file_mode(parsed, weights), progress)
            if relist(candidate).members != candidate.members:
                raise TryAgain(f"{source} changed while it was being exported; try again")
            publish(Path(staging), folder, files)
    except UsageError as error:
        raise UsageError(f"cannot export {source}: {error}") from None
    except Defect as defect:
        raise Damaged(f"cannot export {source}: it {defect}") from None
    keys = dict.fromkeys(
        each.key for each in described.weights if not any(each is p for p in pieces.values())
    )
    # It may have been joined from the sets below its key.
    is_joined = not any(each is weights for each in described.weights)
    others = [
        key for key in keys if key != weights.key and not (is_joined and key.startswith(f"{weights.key}."))
    ]
    return Exported(folder / files[-1], weights, others, list(pieces), replaced, foreign)


def _pieces(sets: list[WeightSet], model: WeightSet) -> dict[str, WeightSet]:
    """Return, by file name, the sets beside the model that are a single layer, such as its output layer."""

    def is_a_layer(each: WeightSet) -> bool:
        names = [name.removeprefix("0.") for name in each.tensors]
        is_plain = all(isinstance(t, Tensor) and t.dtype.name in FLOATS for t in each.tensors.values())
        return is_plain and "weight" in names and set(names) <= {"weight", "bias"}

    beside = [each for each in sets if each.file == model.file and each.key != model.key]
    if is_a_layer(model):
        return {}
    named = (each for each in beside if re.fullmatch(r"(?!model$)\w{1,60}", each.key) and not each.is_helper)
    return {f"{each.key}.safetensors": each for each in named if is_a_layer(each) and "ema" not in each.words}


def _check_existing_files(folder: Path, files: list[str]) -> tuple[list[str], list[str]]:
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


def _cast_target(spelling: str | None) -> dtypes.DType | None:
    if spelling is None:
        return None
    name = _CASTS.get(spelling.strip().lower().removeprefix("torch."))
    if name is None:
        raise UsageError(f"--dtype takes float32, float16 or bfloat16, not {spelling!r}")
    return dtypes.BY_NAME[name]


def _entries(weights: WeightSet, cast: dtypes.DType | None, widened: set[str]) -> dict[str, TensorEntry]:
    """Return each tensor under its exported name, with the dtype to write it in."""
    tensors = _unwrapped(weights.tensors)
    if not tensors:
        raise UsageError(f"{weights.key} holds no tensors")
    packed = packed_names(tensors)
    entries = {}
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


def _unwrapped(tensors: dict[str, AnyTensor]) -> dict[str, AnyTensor]:
    """Remove the prefixes that wrappers such as DDP add to names, unless two names would then clash.

    `module.` is removed only if every name starts with it. Otherwise it is a layer's own name.
    """
    names = [_WRAPPER.sub("", name) for name in tensors]
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    if len(set(names)) < len(names):
        return tensors
    return dict(zip(names, tensors.values(), strict=True))


def _plan_files(
    parsed: ParsedCheckpoint, weights: WeightSet, entries: dict[str, TensorEntry], request: ExportRequest
) -> tuple[dict[str, dict[str, TensorEntry]], dict[str, bytes]]:
    """Return, by file name, the tensors of each weights file and the content of each other file."""
    small_files = {name: path.read_bytes() for name, path in companion_files(parsed, weights).items()}
    if "config.json" in small_files and (cast := _cast_target(request.dtype)):
        small_files["config.json"] = with_dtype(small_files["config.json"], cast)
    if "config.json" not in small_files and (config := embedded_config(parsed, weights)):
        small_files["config.json"] = config
    stems = (stem for layout in layouts() for stem in layout.weight_stems)
    stem = next((stem for stem in stems if posixpath.basename(weights.file).startswith(stem)), "model")
    groups = _shard(entries, request.shard_bytes)
    if len(groups) == 1:
        return {f"{stem}.safetensors": groups[0]}, small_files
    shards = {f"{stem}-{n:05d}-of-{len(groups):05d}.safetensors": group for n, group in enumerate(groups, 1)}
    weight_map = {tensor: name for name, group in shards.items() for tensor in group}
    index = {"metadata": {"total_size": sum(map(entry_bytes, entries.values()))}, "weight_map": weight_map}
    return shards, small_files | {f"{stem}.safetensors.index.json": json.dumps(index, indent=2).encode()}


def _file_mode(parsed: ParsedCheckpoint, weights: WeightSet) -> int:
    """Return permissions that let no one read the export who cannot read its source."""
    modes = (parsed.path(file).stat().st_mode for file in weights.files)
    return 0o600 | (0o666 & min(modes, key=lambda mode: mode & 0o44))


def _write(
    staging: Path,
    shards: dict[str, dict[str, TensorEntry]],
    small_files: dict[str, bytes],
    mode: int,
    progress: Progress,
) -> None:
    for name, group in shards.items():
        write_safetensors(staging / name, group, mode, progress)
    for name, content in small_files.items():
        with open(os.open(staging / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())


def _shard(entries: dict[str, TensorEntry], most: int) -> list[dict[str, TensorEntry]]:
    """Split the entries, in order, into groups of at most `most` bytes. A larger tensor goes alone."""
    groups: list[dict[str, TensorEntry]] = [{}]
    size = 0
    for name, entry in entries.items():
        if groups[-1] and size + entry_bytes(entry) > most:
            groups.append({})
            size = 0
        groups[-1][name] = entry
        size += entry_bytes(entry)
    return groups
