"""What a trainer's module tells ckptd, and how those modules are found."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ckptd.model import Candidate, Description

if TYPE_CHECKING:
    from ckptd.layouts.names import Parsed
    from ckptd.layouts.save import Save


@dataclass(frozen=True)
class Layout:
    """A module under `trainers/` defines one as `LAYOUT`. It is found there without being listed.

    `refine` corrects the generic description of a save that the layout `claims`, and reports what is
    missing through `Save.require`. The other hooks see names alone, and run on every scan.
    """

    name: str
    claims: "Callable[[Save], bool]"
    refine: "Callable[[Save, Description], Description]"
    # Built on the trainer's real output? If not, pruning needs the user's leave.
    tested: bool = True
    # Where two layouts claim a save, the higher wins.
    precedence: int = 0
    # For names that the general rules do not read, or misread. Takes the name and whether it is a folder.
    parse_name: "Callable[[str, bool], Parsed | None] | None" = None
    # Files that make a folder a save though it holds no torch or safetensors file.
    signs: tuple[str, ...] = ()
    # Files in the run that hold the name or the step of a save.
    pointers: tuple[str, ...] = ()
    # Whether the trainer breaks when this save gets a neighbour.
    wants_no_neighbours: Callable[[Candidate], bool] | None = None
    # A file in the run that means that nothing may be moved or deleted there, and the reason.
    hands_off: tuple[str, str] | None = None


@functools.cache
def layouts() -> list[Layout]:
    package = importlib.import_module("ckptd.layouts.trainers")
    names = sorted(module.name for module in pkgutil.iter_modules(package.__path__))
    found: list[Layout] = [importlib.import_module(f"{package.__name__}.{name}").LAYOUT for name in names]
    return sorted(found, key=lambda layout: -layout.precedence)
