"""Helpers for msgspec's `Struct`, which is far quicker than a dataclass to define, make and pickle."""

from typing import TYPE_CHECKING, ClassVar

from msgspec import Struct
from msgspec.structs import astuple

if TYPE_CHECKING:
    from dataclasses import replace  # mypy checks the names and types of the fields only for this one
else:
    from msgspec.structs import replace

__all__ = ["PartlyCompared", "replace"]


class PartlyCompared(Struct, frozen=True):
    """A struct that is equal to another whatever the fields in `NOT_COMPARED` hold."""

    NOT_COMPARED: ClassVar[tuple[str, ...]]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, type(self)) and self._compared() == other._compared())

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._compared())

    def _compared(self) -> tuple[object, ...]:
        return astuple(replace(self, **dict.fromkeys(self.NOT_COMPARED)))
