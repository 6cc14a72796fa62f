"""What a trainer's module tells ckptd, and how those modules are found."""

import fnmatch
import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from ckptd.layouts.trainers import MODULES
from ckptd.model.files import Candidate, TrainerIndex
from ckptd.model.launch import Launch
from ckptd.model.records import CheckpointInfo

if TYPE_CHECKING:
    from ckptd.layouts.parsed import ParsedCheckpoint


class Layout(Struct, frozen=True):
    """What ckptd knows of one trainer. Each module that `MODULES` lists defines one as `LAYOUT`.

    `refine` corrects the generic description of a save that the layout `claims`, and reports what is missing
    through `ParsedCheckpoint.require`. The other hooks see names alone, and run on every scan.
    """

    name: str
    claims: "Callable[[ParsedCheckpoint], bool]"
    refine: "Callable[[ParsedCheckpoint, CheckpointInfo], CheckpointInfo]"
    # Built on the trainer's real output? If not, the user must allow pruning.
    tested: bool = True
    # A way of storing tensors that trainers share. It refines a save first, whoever else claims it.
    is_storage: bool = False
    # From a name that the parser would misread, and whether it is a folder's: one that it reads rightly.
    # Entries that get the same spelling are one save.
    usual_spelling: Callable[[str, bool], str | None] | None = None
    # Files that make a folder a save though it holds no torch or safetensors file.
    marker_files: tuple[str, ...] = ()
    # Patterns of files that show a folder of any name to hold one model.
    model_files: tuple[str, ...] = ()
    # Patterns of files that several nodes write with bytes of their own, where one node's serves for all.
    interchangeable: tuple[str, ...] = ()
    # How the names start of folders that it writes inside another trainer's checkpoint.
    inner_folders: tuple[str, ...] = ()
    # The names, without suffix, under which its loader looks for weights.
    weight_stems: tuple[str, ...] = ()
    # Files in the run that hold the name or the step of a save.
    pointers: tuple[str, ...] = ()
    # Of those, the one without which the trainer starts from scratch.
    tracker: str | None = None
    # A file in the run that the trainer copies from its newest save, and that file's name in a save.
    copied_tracker: tuple[str, str] | None = None
    # Whether a save's name is only what the trainer's own rotation left behind.
    is_remnant: Callable[[Candidate], bool] | None = None
    # Whether the trainer breaks when this save gets a neighbour.
    needs_state_outside: Callable[[Candidate], bool] | None = None
    # From a run and the names of its files: the trainer's own list of its saves, if it keeps one.
    trainer_index: Callable[[Path, set[str]], TrainerIndex | None] | None = None
    # From a run: the trainer's own logs, in which a checkpoint's `log_step` finds its scores.
    score_logs: Callable[[Path], list[Path]] | None = None
    # Whether the trainer writes this checkpoint only now and then, above the folder of its usual ones.
    is_occasional: Callable[[Candidate], bool] | None = None
    # From a run's folder: which launch it is, if the trainer numbers a new folder for each.
    launch: Callable[[Path], Launch | None] | None = None


def is_part_of_a_model(file: str) -> bool:
    return any(fnmatch.fnmatchcase(file, pattern) for layout in layouts() for pattern in layout.model_files)


def is_interchangeable(file: str) -> bool:
    name = file.rpartition("/")[2]
    return any(fnmatch.fnmatchcase(name, found) for layout in layouts() for found in layout.interchangeable)


def is_occasional(candidate: Candidate) -> bool:
    return any(layout.is_occasional(candidate) for layout in layouts() if layout.is_occasional)


def launch_by_name(run: Path) -> Launch:
    named = (layout.launch(run) for layout in layouts() if layout.launch)
    return next(filter(None, named), Launch(run, str(run)))


@functools.cache
def layouts() -> list[Layout]:
    return [importlib.import_module(f"ckptd.layouts.trainers.{name}").LAYOUT for name in MODULES]
