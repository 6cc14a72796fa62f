"""Saves and loads sharded optimizers with torch.distributed.checkpoint.

That library unpickles its metadata and its non-tensor values without restriction. The classes here replace
both steps with restricted ones.
"""

import io
import pickle
from collections.abc import Sequence
from enum import Enum, EnumType
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.tensor import DTensor

from ckptd.errors import Damaged

_METADATA_NAMES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


def is_sharded(model: torch.nn.Module) -> bool:
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


def save_optimizers(
    folder: Path, model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer]
) -> None:
    save({"optimizer": get_optimizer_state_dict(model, optimizers)}, checkpoint_id=str(folder))


def load_optimizers(
    folder: Path, model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer]
) -> None:
    state = {"optimizer": get_optimizer_state_dict(model, optimizers)}
    # Partial, because a parameter that has never had a gradient has no saved state.
    load(state, storage_reader=_Reader(folder), planner=_Planner(allow_partial_load=True))
    set_optimizer_state_dict(model, optimizers, state["optimizer"])


def _enum_member(owner: object, name: str) -> Enum:
    """Replace `getattr` in a pickle, allowing only the members of an enum.

    Early releases of Python 3.11, such as Debian 12's, pickle a member as a call of `getattr`.
    """
    if not isinstance(owner, EnumType) or name not in owner.__members__:
        raise Damaged(f"the optimizer's .metadata asks for the attribute {name!r}, which ckptd will not get")
    member: Enum = owner[name]
    return member


class _MetadataUnpickler(pickle.Unpickler):
    """Unpickles only the names that torch's own metadata uses."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        if name not in _METADATA_NAMES.get(module, ()):
            raise Damaged(f"the optimizer's .metadata names {module}.{name}, which ckptd will not call")
        return super().find_class(module, name)


class _Reader(FileSystemReader):
    """Reads `.metadata` with the restricted unpickler."""

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            metadata: Metadata = _MetadataUnpickler(file).load()
        metadata.storage_meta = metadata.storage_meta or StorageMeta()
        metadata.storage_meta.load_id = self.load_id
        return metadata


class _Planner(DefaultLoadPlanner):
    """Loads non-tensor values with `weights_only`."""

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        *parents, last = self.mappings[read_item.dest_index.fqn]
        container: Any = self.original_state_dict
        for key in parents:
            container = container[key]
        container[last] = torch.load(value, weights_only=True)
