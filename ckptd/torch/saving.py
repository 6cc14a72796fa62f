"""Writes a checkpoint into a hidden folder, syncs it, and then renames it to its final name."""

import dataclasses
import itertools
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.tensor import DTensor

from ckptd.errors import NoRoom, UsageError
from ckptd.layouts.trainers.ckptd_torch import (
    CONFIG,
    EMA,
    OPTIMIZER,
    RECORD,
    SHARDED,
    STATE,
    WEIGHTS,
    rank_file,
)
from ckptd.resume.target import StrPath, resolved
from ckptd.store import documents
from ckptd.store.locks import OUT_OF_SPACE
from ckptd.torch import ranks, rng, sharded
from ckptd.units import format_size
from ckptd.verify.executor import in_threads
from ckptd.verify.sweep import sweep

_STAGING = ".ckptd.saving"
_SMALL_FILES_BYTES = 64 << 10


class Stateful(Protocol):
    """An object whose state can be saved and loaded, such as a scheduler or a sampler."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


Weights = torch.nn.Module | Mapping[str, torch.Tensor]
Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None


def listed(optimizer: Optimizers) -> list[torch.optim.Optimizer]:
    """Return the `optimizer` argument as a list."""
    if optimizer is None:
        return []
    return list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]


def save(
    run: StrPath,
    step: int,
    *,
    model: torch.nn.Module,
    optimizer: Optimizers = None,
    ema: Weights | None = None,
    scheduler: Stateful | None = None,
    scaler: Stateful | None = None,
    sampler: Stateful | None = None,
    config: Any = None,
    metrics: Mapping[str, Any] | None = None,
    extra: Any = None,
    epoch: int | None = None,
) -> Path:
    """Save under `run`, whole or not at all, and return the new folder. Every rank must call it.

    `sampler`, `extra` and the random generators are saved for each rank, and the rest once.
    """
    if int(step) != step or step < 0:
        raise UsageError(f"step must be a whole number from 0 up, not {step!r}")
    folder, optimizers = resolved(run), listed(optimizer)
    staging = folder / _STAGING
    own = {"rng": rng.capture(), "sampler": _state_of(sampler), "extra": extra}
    scores = ranks.on_rank_zero(lambda: {name: _score(value) for name, value in (metrics or {}).items()})
    needed = sum(tensor.numel() * tensor.element_size() for tensor in _tensors(model, ema, optimizers))
    ranks.on_rank_zero(lambda: _prepare(staging, needed + _SMALL_FILES_BYTES * ranks.world_size()))
    try:
        weights = {
            name: _gathered(source) for name, source in ((WEIGHTS, model), (EMA, ema)) if source is not None
        }
        # Asking torch for the state of an optimizer that has never stepped would step it.
        is_sharded = sharded.is_sharded(model) and any(optimizer.state for optimizer in optimizers)
        if is_sharded:
            sharded.save_optimizers(staging / SHARDED, model, optimizers)

        def write_own_files() -> dict[str, str]:
            files = [
                _pickle(staging / rank_file(ranks.rank()), own),
                *staging.glob(f"{SHARDED}/__{ranks.rank()}_*"),
            ]
            if ranks.rank() == 0:
                others = {name: _write_weights(staging / name, tensors) for name, tensors in weights.items()}
                shared = {
                    "scheduler": _state_of(scheduler),
                    "scaler": _state_of(scaler),
                    "not_tensors": others,
                }
                files += [*(staging / name for name in weights), _pickle(staging / STATE, shared)]
                files += staging.glob(f"{SHARDED}/.metadata")
                if optimizers and not is_sharded:
                    states = {"optimizer": [optimizer.state_dict() for optimizer in optimizers]}
                    files.append(_pickle(staging / OPTIMIZER, states))
                if config is not None:
                    (staging / CONFIG).write_text(json.dumps(config, indent=2, default=_jsonable))
                    files.append(staging / CONFIG)
            return _synced_digests(staging, files)

        with _full_disk_as_no_room(staging):
            digests = {
                name: digest
                for of_rank in ranks.on_every_rank(write_own_files)
                for name, digest in of_rank.items()
            }
            record = {
                "step": int(step),
                "epoch": epoch,
                "metrics": scores,
                "ranks": ranks.world_size(),
                "digests": digests,
            }
            return ranks.on_rank_zero(lambda: _publish(staging, int(step), record))
    except BaseException:
        if ranks.rank() == 0:
            shutil.rmtree(staging, ignore_errors=True)
        raise


def _score(value: Any) -> float | None:
    return None if value is None or not math.isfinite(number := float(value)) else number


def _state_of(part: Stateful | None) -> Any:
    if part is None:
        return None
    if not hasattr(part, "state_dict"):
        raise UsageError(f"{type(part).__name__} has no state_dict(); save what it needs through `extra`")
    return part.state_dict()


def _tensors(
    model: torch.nn.Module, ema: Weights | None, optimizers: list[torch.optim.Optimizer]
) -> list[torch.Tensor]:
    groups = [
        source.state_dict() if isinstance(source, torch.nn.Module) else source or {}
        for source in (model, ema)
    ]
    groups += [state for optimizer in optimizers for state in optimizer.state.values()]
    return [value for group in groups for value in group.values() if isinstance(value, torch.Tensor)]


def _prepare(staging: Path, needed: int) -> None:
    """Create an empty staging folder. Raises NoRoom if fewer than `needed` bytes are free."""
    with _full_disk_as_no_room(staging):
        staging.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(staging, ignore_errors=True)  # left by a save that was killed
        if (free := shutil.disk_usage(staging.parent).free) < needed:
            raise NoRoom(
                f"{staging.parent} has {format_size(free)} free and this save needs {format_size(needed)}"
            )
        staging.mkdir()


@contextmanager
def _full_disk_as_no_room(staging: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        if any(os.strerror(code) in str(error) for code in OUT_OF_SPACE):
            raise NoRoom(f"{staging.parent} ran out of room during the save: {error}") from error
        raise


def _gathered(weights: Weights) -> dict[str, Any]:
    """Return whole tensors on rank 0, under the names that the model has without its wrappers."""
    if not isinstance(weights, torch.nn.Module):
        return {name: (t.full_tensor() if isinstance(t, DTensor) else t).cpu() for name, t in weights.items()}
    is_sharded = sharded.is_sharded(weights)
    return get_model_state_dict(
        weights, options=StateDictOptions(full_state_dict=is_sharded, cpu_offload=is_sharded)
    )


def _write_weights(path: Path, state: dict[str, Any]) -> dict[str, Any]:
    """Write the tensors of `state` as safetensors, and return its other entries.

    Tied weights are written under both names, so that any loader finds them.
    """
    tensors, seen = {}, set()
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            tensor = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
            tensors[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in seen else tensor
            seen.add(tensors[name].untyped_storage().data_ptr())
    save_file(tensors, path, {"format": "pt"})
    return {name: value for name, value in state.items() if name not in tensors}


def _pickle(path: Path, content: dict[str, Any]) -> Path:
    """Write `content` with torch.save. Raises UsageError if `load` would later refuse it as unsafe."""
    try:
        with path.open("wb") as file:
            torch.save(content, file)
    except RuntimeError as error:
        # torch answers a failed write with "unexpected pos".
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise error from None
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise UsageError(
            f"{path.name} would hold {', '.join(sorted(unsafe))}, which cannot be loaded safely; "
            "use tensors and plain Python values, or allow it with torch.serialization.add_safe_globals"
        )
    return path


def _jsonable(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    if convert := getattr(value, "to_dict", None) or getattr(value, "tolist", None):
        return convert()
    return vars(value) if type(value).__name__.endswith("Namespace") else str(value)


def _synced_digests(staging: Path, files: list[Path]) -> dict[str, str]:
    """Sync the files and their folders, and return each file's digest."""
    digests = sweep({file: file.stat().st_size for file in files}, [], [], in_threads, lambda _: None).digests
    for path in (*files, *{file.parent for file in files}):
        documents.sync_path(path)
    return {str(file.relative_to(staging)): digest for file, digest in digests.items()}


def _publish(staging: Path, step: int, record: dict[str, Any]) -> Path:
    """Write the record, rename the staging folder, and return its new path.

    A step that is saved again gets a new name, so the earlier checkpoint is never overwritten.
    """
    documents.replace_file(staging / RECORD, documents.encode(record, indent=1))
    names = (f"step-{step:08d}" + (f"-v{again}" if again else "") for again in itertools.count())
    target = next(staging.parent / name for name in names if not os.path.lexists(staging.parent / name))
    staging.rename(target)
    documents.sync_path(target.parent)
    return target
