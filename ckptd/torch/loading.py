"""Loads the resume point into a loop's objects. Rank 0 chooses and holds it, and the others follow."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.tensor import DTensor, distribute_tensor

from ckptd.api import mirror_place, options_for, reader_from_environment
from ckptd.commands.resume import choose, held
from ckptd.errors import NoCheckpoints, UsageError
from ckptd.events import log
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
from ckptd.resume.query import Query, order_for
from ckptd.resume.target import StrPath, locate
from ckptd.torch import ranks, rng, sharded
from ckptd.torch.saving import Optimizers, Stateful, Weights, listed


@dataclass(frozen=True)
class Loaded:
    """What `load` has restored: the folder, and the small values that were saved with the model."""

    path: Path
    step: int
    epoch: int | None
    metrics: Mapping[str, float | None]
    config: Any
    extra: Any


def load(
    run: StrPath,
    *,
    model: torch.nn.Module,
    optimizer: Optimizers = None,
    ema: Weights | None = None,
    scheduler: Stateful | None = None,
    scaler: Stateful | None = None,
    sampler: Stateful | None = None,
    best: bool = False,
    metric: str | None = None,
    mirror: StrPath | None = None,
) -> Loaded | None:
    """Restore what `save` wrote. Every rank must call it.

    None only if nothing has been saved yet: if there are saves and none is usable, raises `Damaged`.
    Without an optimizer it loads for evaluation, and leaves the random generators as they are.
    With `mirror`, the URL of the run's mirror, rank 0 restores the save from there if the disk lacks it.
    """
    optimizers = listed(optimizer)
    with ExitStack() as holding:

        def hold_the_choice() -> Path | None:
            order = order_for(best, weights=not optimizers)
            query = Query(
                order=order,
                mirror=mirror_place(mirror),
                options=options_for(metric),
                reader=reader_from_environment(),
            )
            try:
                return holding.enter_context(held(choose(locate(run, query.options), query), query)).path
            except NoCheckpoints:
                return None

        if (folder := ranks.on_rank_zero(hold_the_choice)) is None:
            return None
        parts = {"scheduler": scheduler, "scaler": scaler, "sampler": sampler}
        small: dict[str, Any] = {}
        ranks.on_every_rank(lambda: small.update(_read_small_files(folder, parts, ema is not None)))
        for name, target in ((WEIGHTS, model), (EMA, ema)):
            if target is not None:
                _load_weights(folder / name, target, small["not_tensors"][name])
        if optimizers and (folder / SHARDED).is_dir():
            sharded.load_optimizers(folder / SHARDED, model, optimizers)

        def load_the_rest() -> None:
            if optimizers and not (folder / SHARDED).is_dir():
                _load_optimizers(folder / OPTIMIZER, optimizers, sharded.is_sharded(model))
            for name, part in parts.items():
                if part is not None:
                    part.load_state_dict(small[name])

        ranks.on_every_rank(load_the_rest)
    if optimizers and small["ranks"] == ranks.world_size():
        rng.restore(small["rng"])
    elif optimizers:
        log.warning(f"{folder} was saved by {small['ranks']} ranks, so its random state is not restored")
    return Loaded(folder, small["step"], small["epoch"], small["metrics"], small["config"], small["extra"])


def _unpickle(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)


def _read_small_files(folder: Path, parts: dict[str, Stateful | None], wants_ema: bool) -> dict[str, Any]:
    if not (folder / RECORD).is_file():
        raise UsageError(
            f"{folder} was not written by ckptd.torch.save; use ckptd.resume_point and your own loader"
        )
    record: dict[str, Any] = json.loads((folder / RECORD).read_bytes())
    if record["schema"] > 1:
        raise UsageError(f"{folder} was written by a later version of ckptd; upgrade this one")
    record |= _unpickle(folder / STATE) | _unpickle(folder / rank_file(ranks.rank() % record["ranks"]))
    record["config"] = json.loads((folder / CONFIG).read_bytes()) if (folder / CONFIG).exists() else None
    absent = [name for name, part in parts.items() if part is not None and record[name] is None]
    if wants_ema and EMA not in record["digests"]:
        absent.append("ema")
    if absent:
        raise UsageError(
            f"{folder} was saved without {' and '.join(absent)}; leave it out of load() this once"
        )
    return record


def _load_weights(path: Path, target: Weights, others: dict[str, Any]) -> None:
    # Only rank 0 ever holds a sharded model whole.
    is_sharded = isinstance(target, torch.nn.Module) and sharded.is_sharded(target)
    state: dict[str, Any] = {}
    is_reader = not is_sharded or ranks.rank() == 0
    ranks.on_every_rank(lambda: state.update(load_file(path, backend="pread") | others if is_reader else {}))
    if isinstance(target, torch.nn.Module):
        options = StateDictOptions(full_state_dict=is_sharded, broadcast_from_rank0=is_sharded)
        set_model_state_dict(target, state, options=options)
        return
    with torch.no_grad():
        for name, tensor in target.items():
            if isinstance(tensor, DTensor):
                state[name] = distribute_tensor(state[name], tensor.device_mesh, tensor.placements)
            tensor.copy_(state[name])


def _load_optimizers(path: Path, optimizers: list[torch.optim.Optimizer], is_sharded: bool) -> None:
    states = _unpickle(path)["optimizer"] if path.exists() else []
    if len(states) != len(optimizers):
        raise UsageError(
            f"{path.parent} holds {len(states)} optimizers, and load() was given {len(optimizers)}"
        )
    if is_sharded and any(state["state"] for state in states):
        raise UsageError(
            f"{path} is from an unsharded model; load it without the optimizer, or without sharding"
        )
    for optimizer, state in zip(optimizers, states, strict=True):
        optimizer.load_state_dict(state)
