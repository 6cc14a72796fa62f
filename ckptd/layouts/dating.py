"""When a save was written, going by the times of its files."""

from collections.abc import Iterable, Sequence

from ckptd.model.files import Candidate, Member
from ckptd.names.kinds import is_shared_state, is_temporary, is_tensor_file

_PAUSE_S, _SLOW_BYTES_PER_S = 60.0, 10e6


def dating_members(members: Iterable[Member]) -> list[Member]:
    """Return the files that make a checkpoint what it is. A note that is put beside them does not."""
    lasting = [member for member in members if not is_temporary(member.name)]
    if shared := shared_state(lasting):
        lasting = [member for member in lasting if member not in shared]
    return [member for member in lasting if is_tensor_file(member.name)] or lasting


def shared_state(members: Sequence[Member]) -> list[Member]:
    """Return the files of a numbered checkpoint that have no number, since every save overwrites them."""
    if len(members) < 2 or members[0].name.partition("/")[0] == members[-1].name.partition("/")[0]:
        return []
    is_numbered = any(any(map(str.isdigit, member.name.partition("/")[0])) for member in members)
    return [member for member in members if is_numbered and is_shared_state(member.name)]


def written_ns(candidate: Candidate) -> int:
    members = dating_members(candidate.members) if len(candidate.members) > 1 else candidate.members
    return max((member.mtime_ns for member in members), default=0)


def is_long_after(member: Member, mtime_ns: int) -> bool:
    """Whether a file ended too long after `mtime_ns` to be part of the same save, even on a slow disk."""
    return (member.mtime_ns - mtime_ns) / 1e9 > _PAUSE_S + member.size / _SLOW_BYTES_PER_S


def after_a_pause(members: Iterable[Member]) -> list[Member]:
    """Return the members that were written after the first long pause among them, oldest first."""
    by_time = sorted(members, key=lambda member: member.mtime_ns)
    for index in range(1, len(by_time)):
        if is_long_after(by_time[index], by_time[index - 1].mtime_ns):
            return by_time[index:]
    return []
