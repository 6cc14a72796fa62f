"""Exports one checkpoint's weights to a folder, under the names that their loader expects."""

import json
import os
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from ckptd.discover.members import relist
from ckptd.errors import Damaged, NoRoom, TryAgain, UsageError
from ckptd.export.average import Mean, mean_of
from ckptd.export.companions import Companions, companions_of, header_entries
from ckptd.export.copier import Copier
from ckptd.export.entries import Entries, cast_target, entries_of
from ckptd.export.existing_files import check_existing_files
from ckptd.export.left_out import left_out_of
from ckptd.export.pieces import check_no_later_version, layers_beside, modules_of
from ckptd.export.publishing import STAGING_PREFIX, is_entry_point, publish, stale_files
from ckptd.export.writer import SafetensorsFile, entry_bytes
from ckptd.formats.defects import Defect
from ckptd.formats.tensors import parts_of
from ckptd.layouts.access import access_for_copy, create_file
from ckptd.layouts.dating import dating_members
from ckptd.layouts.describe import Described, describe
from ckptd.layouts.layout import layouts
from ckptd.layouts.parsed import ParsedCheckpoint
from ckptd.layouts.weights import WeightSet, choose_weights
from ckptd.model.access import Access
from ckptd.model.files import Candidate
from ckptd.units import format_size
from ckptd.verify.executor import Executor
from ckptd.verify.sweep import Progress

SHARD_BYTES = 5_000_000_000


class ExportRequest(NamedTuple):
    """What to export and where to. `key` chooses the weights, and `dtype` casts them."""

    candidate: Candidate
    folder: Path
    key: str | None = None
    dtype: str | None = None
    shard_bytes: int = SHARD_BYTES
    with_pieces: bool = False  # also write the layers that the trainer has saved apart from the model
    metadata: Mapping[str, str] = {}
    strip_prefix: str | None = None
    averaged_with: tuple[Candidate, ...] = ()  # earlier checkpoints
    weights: WeightSet | None = None  # in place of `key`
    lists_left_out: bool = False


class Exported(NamedTuple):
    """A finished export, with what its caller should tell the user."""

    path: Path  # the weights file, or the index of its shards
    weights: WeightSet
    other_sets: list[str]  # the keys of the weights that were not chosen
    pieces: list[str]  # the files of layers that were saved apart
    replaced: list[str]  # files that were overwritten though no export had written them
    foreign: list[str]  # config and tokenizer files that lie beside it and are no part of it
    replaced_an_export: bool
    withheld: list[str]  # header entries, settings and files that may be secret
    left_out: list[str]  # all else of the save; only if that was asked for
    files: list[str]
    copies: dict[str, Path]  # the sources of those that are exact copies


def export(
    request: ExportRequest,
    progress: Progress = lambda _: None,
    verify: Callable[[Executor], None] | None = None,
    described: Described | None = None,
) -> Exported:
    """Write a checkpoint's weights, config and tokenizer into a folder.

    The caller has verified it, or does so in `verify`, with an executor that also copies the weights.
    Nothing is published if that raises.
    """
    candidate, folder = request.candidate, request.folder
    described = described or describe(candidate, loose=True)
    parsed, source = described.parsed, candidate.run / described.description.path
    try:
        weights, entries, pieces = _contents(described, request)
        if request.averaged_with:
            entries, pieces = _averaged(entries, pieces, request)
        header, secret = _header(parsed, weights, request)
        companions = companions_of(parsed, weights, cast_target(request.dtype))
        shards, index = _plan_shards(weights, entries, request.shard_bytes)
        small_files = companions.contents | index
        shards |= {_file_of_piece(key): piece for key, piece in pieces.items()}
        piece_files = list(map(_file_of_piece, pieces))
        sets = [weights, *(found for found in described.weights if found.key in pieces)]
        # The file that a loader opens first comes last.
        files = sorted(
            [*small_files, *shards], key=lambda file: is_entry_point(file) and file not in piece_files
        )
        folder.mkdir(parents=True, exist_ok=True)
        replaced, foreign = check_existing_files(folder, files)
        had_an_export = bool(stale_files(folder))
        needed, free = sum(map(entry_bytes, entries.values())), shutil.disk_usage(folder).free
        if needed > free:
            raise NoRoom(f"{folder} has {format_size(free)} free and the export needs {format_size(needed)}")
        access = _access_by_file(parsed, sets, companions, files, request)
        sources = list(companions.sources.values())
        left_out = left_out_of(parsed, sets, sources, companions.config_key) if request.lists_left_out else []
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder) as staging:
            _write(Path(staging), shards, small_files, header, access, progress, verify)
            if any(relist(save).members != save.members for save in (candidate, *request.averaged_with)):
                raise TryAgain(f"{source} changed while it was being exported; try again")
            publish(Path(staging), folder, files)
    except UsageError as error:
        raise UsageError(f"cannot export {source}: {error}") from None
    except Defect as defect:
        raise Damaged(f"cannot export {source}: it {defect}") from None
    keys = dict.fromkeys(weight_set.key for weight_set in described.weights if weight_set.key not in pieces)
    others = [key for key in keys if key != weights.key and key not in weights.parts]
    return Exported(
        path=folder / files[-1],
        weights=weights,
        other_sets=others,
        pieces=piece_files,
        replaced=replaced,
        foreign=foreign,
        replaced_an_export=had_an_export,
        withheld=[*secret, *companions.withheld],
        left_out=[name for name in left_out if name not in others and name not in weights.not_tensors],
        files=files,
        copies={name: path for name, path in companions.sources.items() if name not in companions.changed},
    )


def _contents(described: Described, request: ExportRequest) -> tuple[WeightSet, Entries, dict[str, Entries]]:
    """Return the chosen weights, their entries, and by key those of the layers that were saved apart."""
    parsed, cast = described.parsed, cast_target(request.dtype)
    if described.description.is_opaque and not described.weights:
        raise UsageError("its weights are in a format that ckptd can check, but cannot convert")
    key = request.key or parsed.weights_key
    weights = request.weights or choose_weights(described.weights, key, parsed.candidate.name.series)
    if not (key or request.weights):
        check_no_later_version(parsed, described.weights, weights)
    pieces = layers_beside(described.weights, weights) if request.with_pieces else {}
    pieces |= modules_of(parsed, described.weights, weights)
    entries = entries_of(weights, cast, parsed.widened, request.strip_prefix)
    return weights, entries, {key: entries_of(weight_set, cast, set()) for key, weight_set in pieces.items()}


def _header(
    parsed: ParsedCheckpoint, weights: WeightSet, request: ExportRequest
) -> tuple[dict[str, str], list[str]]:
    """Return the export's header metadata, and the entries left out. A mean takes what its saves share."""
    entries, secret = header_entries(parsed, weights)
    for candidate in request.averaged_with if entries else ():
        other = describe(candidate, loose=True)
        own, _ = header_entries(other.parsed, _contents(other, request)[0])
        entries = {name: value for name, value in entries.items() if own.get(name) == value}
    return {**entries, **request.metadata}, secret


def _averaged(
    entries: Entries, pieces: dict[str, Entries], request: ExportRequest
) -> tuple[Entries, dict[str, Entries]]:
    """Return the entries with the mean over all the request's checkpoints in place of the newest's values."""
    saves = [(request.candidate.entries[0], {"": entries, **pieces})]
    for candidate in request.averaged_with:
        _, own, apart = _contents(describe(candidate, loose=True), request)
        saves.append((candidate.entries[0], {"": own, **apart}))
    result = {}
    for key, newest in saves[0][1].items():
        stored = [
            (
                name,
                {n: tensor for n, (tensor, _) in save.get(key, {}).items() if not isinstance(tensor, Mean)},
            )
            for name, save in saves
        ]
        result[key] = {name: (mean, newest[name][1]) for name, mean in mean_of(stored).items()}
    return result.pop(""), result


def _file_of_piece(key: str) -> str:
    """Return where it goes. A module in a subfolder gets the name that its loader looks for."""
    return f"{key.split('/')[-2]}/model.safetensors" if "/" in key else f"{key}.safetensors"


def _plan_shards(
    weights: WeightSet, entries: Entries, shard_bytes: int
) -> tuple[dict[str, Entries], dict[str, bytes]]:
    """Return, by file name, the tensors of each weights file, and the content of their index if any."""
    stems = (stem for layout in layouts() for stem in layout.weight_stems)
    stem = next((stem for stem in stems if posixpath.basename(weights.file).startswith(stem)), "model")
    groups = _shard(entries, shard_bytes)
    if len(groups) == 1:
        return {f"{stem}.safetensors": groups[0]}, {}
    shards = {f"{stem}-{n:05d}-of-{len(groups):05d}.safetensors": group for n, group in enumerate(groups, 1)}
    weight_map = {tensor: name for name, group in shards.items() for tensor in group}
    index = {"metadata": {"total_size": sum(map(entry_bytes, entries.values()))}, "weight_map": weight_map}
    return shards, {f"{stem}.safetensors.index.json": json.dumps(index, indent=2).encode()}


def _access_by_file(
    parsed: ParsedCheckpoint,
    sets: list[WeightSet],
    companions: Companions,
    files: list[str],
    request: ExportRequest,
) -> dict[str, Access]:
    """Return for each file an access that lets no one read it who cannot read what it is made from."""
    sources = [parsed.path(file) for weights in sets for file in weights.files]
    sources += {
        part.record.path for weights in sets for t in weights.tensors.values() for part in parts_of(t)
    }
    for save in request.averaged_with:
        sources += [save.run / member.name for member in dating_members(save.members)]
    copy = request.folder / files[-1]
    own = {name: access_for_copy([source], copy) for name, source in companions.sources.items()}
    return dict.fromkeys(files, access_for_copy(sources, copy)) | own


def _write(
    staging: Path,
    shards: dict[str, Entries],
    small_files: dict[str, bytes],
    metadata: Mapping[str, str],
    access: Mapping[str, Access],
    progress: Progress,
    verify: Callable[[Executor], None] | None,
) -> None:
    for name in access:
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        files = [
            stack.enter_context(SafetensorsFile(staging / name, group, metadata, access[name]))
            for name, group in shards.items()
        ]
        copier = Copier()
        if verify:
            for output in files:
                output.offer_to(copier)
            verify(copier.execute)
        for output in files:
            output.finish(copier.has_copied_all(), progress)
    for name, content in small_files.items():
        with create_file(staging / name, access[name]) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())


def _shard(entries: Entries, most: int) -> list[Entries]:
    """Split the entries, in order, into groups of at most `most` bytes. A larger tensor goes alone."""
    groups: list[Entries] = [{}]
    size = 0
    for name, entry in entries.items():
        if groups[-1] and size + entry_bytes(entry) > most:
            groups.append({})
            size = 0
        groups[-1][name] = entry
        size += entry_bytes(entry)
    return groups
