"""ckptd looks after ML training checkpoints. docs/python.md describes the names exported here."""

import importlib
from typing import TYPE_CHECKING, Any

from ckptd.errors import CkptdError, Damaged, NoCheckpoints, NoRoom, TryAgain, UsageError

if TYPE_CHECKING:
    from ckptd.api import (
        best_score,
        diff_checkpoints,
        export_weights,
        inspect_checkpoint,
        list_checkpoints,
        list_runs,
        resume_point,
        wait_for_checkpoint,
    )
    from ckptd.resume.results import (
        Checkpoint,
        HeldCheckpoint,
        Inspection,
        RunSummary,
        TensorChange,
        TensorInfo,
    )

__version__ = "0.3.0"
__all__ = [
    "Checkpoint",
    "CkptdError",
    "Damaged",
    "HeldCheckpoint",
    "Inspection",
    "NoCheckpoints",
    "NoRoom",
    "RunSummary",
    "TensorChange",
    "TensorInfo",
    "TryAgain",
    "UsageError",
    "best_score",
    "diff_checkpoints",
    "export_weights",
    "inspect_checkpoint",
    "list_checkpoints",
    "list_runs",
    "resume_point",
    "wait_for_checkpoint",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """On first use, so that `import ckptd` and a status probe cost next to nothing."""
        if name not in __all__:
            raise AttributeError(f"module 'ckptd' has no attribute {name!r}")
        return getattr(
            importlib.import_module("ckptd.resume.results" if name[0].isupper() else "ckptd.api"), name
        )
