"""Describes the logs that have been found for a run, whatever wrote them."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from ckptd.model.structs import PartlyCompared

if TYPE_CHECKING:
    from ckptd.formats.scalar_log import ScalarLog


class LogPlace(Struct, frozen=True):
    """Where a log lies, and how sure it is that it is the run's."""

    path: str
    kind: str  # as in "the TensorBoard log"
    folders: tuple[str, ...] = ()  # those between it and the place where the search for it began
    is_own: bool = True  # its place or its name shows whose it is; otherwise its times must show that too
    # For a tracker's run that has named the folder, or was seen to run in it. Others may have done so too.
    is_claimant: bool = False

    def __str__(self) -> str:
        return f"{self.kind} {self.path}"


class FoundLog(PartlyCompared, frozen=True):
    """A log, and a way to make its reader."""

    place: LogPlace
    open: Callable[[], "ScalarLog"]
    # When a tracker's run began and ended, which its rows need not show.
    began: float | None = None
    closed: float = math.inf

    NOT_COMPARED = ("open",)


class FoundLogs(NamedTuple):
    """The logs of one kind, and the reason if none of them may be used."""

    logs: tuple[FoundLog, ...] = ()
    refusal: str | None = None
    # When the tracker's runs began that name no folder, in order. Each may be a later launch in this one.
    other_starts: tuple[float, ...] = ()
