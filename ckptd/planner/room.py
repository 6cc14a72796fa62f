"""What goes when a disk is short of room: the trash, exports, surplus saves and last of all guard copies."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ckptd.model.checkpoint import Checkpoint
from ckptd.model.files import DiskUsage
from ckptd.model.structs import replace
from ckptd.model.tasks import Guard, Task
from ckptd.planner.copies import Discard
from ckptd.retention.space import Amount, Deletion, Surplus, plan_space

_NEARLY_FULL_SHARE, _NEARLY_FULL_BYTES = 0.05, 50 << 30


class Margins(NamedTuple):
    """The bytes that are left above each limit. A negative number is what is lacking."""

    above_threshold: int
    above_next_saves: int
    within_quota: int  # beside the next saves, where a budget stands for a quota
    above_nearly_full: int


class Spare(NamedTuple):
    """All that may go for room, each kind in the order in which it goes."""

    unwanted: Sequence[Discard]  # these go in any case
    trash: Sequence[Discard]
    exports: Sequence[Discard]
    surplus: Sequence[Surplus]


class Room(NamedTuple):
    """What goes, and the room that is still lacking after that."""

    discards: list[Discard]
    deletions: tuple[Deletion, ...]
    missing: Amount


def nearly_full_at(usage: DiskUsage, reserve: Amount) -> int:
    """Return the free bytes below which the trash is emptied, even with no threshold."""
    return 2 * reserve.bytes + min(int(_NEARLY_FULL_SHARE * usage.total), _NEARLY_FULL_BYTES)


def make_room(spare: Spare, needed: Amount, margins: Margins, guards: Sequence[Guard]) -> Room:
    """Make room for the threshold and for guard copies, but never for a copy that still would not be made."""

    def with_room_for(copies: Iterable[Guard]) -> Room:
        extra = sum(guard.bytes_needed for guard in copies)
        return _free(spare, Amount(needed.bytes + extra, needed.inodes), -margins.above_nearly_full)

    room = with_room_for(guards)
    if room.missing.bytes <= 0 or not guards:
        return room
    room = with_room_for(guard for guard in guards if guard.bytes_needed <= margins.above_next_saves)
    return room._replace(missing=with_room_for(()).missing)


def _free(spare: Spare, lacking: Amount, wanted_of_trash: int) -> Room:
    """Free `lacking`, and up to `wanted_of_trash` bytes if the trash has them."""
    at_once = plan_space(spare.surplus, Amount()).deletions
    discards = list(spare.unwanted)
    if lacking.inodes > 0 and spare.trash:  # the next plan sees whether that was enough
        return Room([*discards, *spare.trash], at_once, Amount())
    wanted = max(lacking.bytes, wanted_of_trash)
    freed = _bytes_of(discards) + sum(due.frees for due in at_once if not due.surplus.to_trash)
    of_trash = _first(spare.trash, wanted - freed)
    discards += of_trash
    freed += _bytes_of(of_trash)
    direct = set()  # these would leave the trash at once
    for due in (due for due in at_once if due.surplus.to_trash):
        if freed < wanted or lacking.inodes > 0:
            direct.add(due.checkpoint)
            freed += due.frees
    discards += _first(spare.exports, lacking.bytes - freed)
    surplus = [
        replace(surplus, to_trash=False) if surplus.checkpoint in direct else surplus
        for surplus in spare.surplus
    ]
    plan = plan_space(surplus, Amount(lacking.bytes - _bytes_of(discards), lacking.inodes))
    return Room(discards, plan.deletions, Amount(*(max(0, amount) for amount in plan.missing)))


def _bytes_of(discards: Sequence[Discard]) -> int:
    return sum(discard.bytes for discard in discards)


def _first(discards: Sequence[Discard], wanted: int) -> list[Discard]:
    """Return as many as it takes to free these bytes."""
    chosen = []
    for discard in discards:
        if wanted > 0:
            chosen.append(discard)
            wanted -= discard.bytes
    return chosen


def that_fit(tasks: Iterable[Task], margins: Margins) -> Iterator[Task]:
    """Yield the tasks that there is room for now."""
    taken = 0
    for task in tasks:
        limit = margins.above_threshold
        if isinstance(task, Guard):  # it may become the last good save, so it may dip below the threshold
            limit = margins.within_quota if task.is_automatic else margins.above_next_saves
        if not task.bytes_needed or taken + task.bytes_needed <= limit:
            taken += task.bytes_needed
            yield task


def giving_way(copies: Sequence[Surplus], room: int, without_room: Sequence[Guard]) -> tuple[Deletion, ...]:
    """Return the guard copies that go for the next saves, or else the old ones that go for a new copy."""
    if room < 0:
        return plan_space(copies, Amount(-room)).deletions
    for guard in without_room:
        old = [surplus for surplus in copies if _is_earlier_version(surplus.checkpoint, guard)]
        if (plan := plan_space(old, Amount(guard.bytes_needed - room))).missing.bytes <= 0:
            return plan.deletions
    return ()


def _is_earlier_version(copy: Checkpoint, guard: Guard) -> bool:
    old, new = copy.candidate, guard.candidate
    is_of_its_series = (old.run, old.name.series) == (new.run, new.name.series)
    return is_of_its_series and (not copy.has_fixed_name or copy.names[0] == new.entries[0])
