"""When each numbered entry of a run was written, which shows what was not written with its step."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from ckptd.layouts.inferred_names import number_of
from ckptd.layouts.names import dating_members, is_long_after, is_tensor_file
from ckptd.model.files import Candidate, Member, Naming

Step = tuple[int, int]  # the epoch and the number in a name


class Written(NamedTuple):
    """A file or folder of a candidate. `first` is the file in it that was written first."""

    entry: str
    first: Member
    candidate: Candidate
    step: Step

    @property
    def time(self) -> int:
        return self.first.mtime_ns


class Timeline:
    """The tensor files and the folders of a run's numbered candidates, in the order of writing."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        found = []
        for candidate in candidates:
            if candidate.is_link or candidate.declared or candidate.name.naming is Naming.FIXED:
                continue
            step = candidate.name.epoch or 0, number_of(candidate.name) or 0
            if not candidate.is_folder:
                files = (member for member in candidate.members if is_tensor_file(member.name))
                found += [Written(member.name, member, candidate, step) for member in files]
            elif members := dating_members(candidate.members):
                first = min(members, key=lambda member: member.mtime_ns)
                found.append(Written(candidate.entries[0], first, candidate, step))
        self.entries = sorted(found, key=lambda written: written.time)
        self.by_step: dict[Step, list[Written]] = defaultdict(list)
        for written in self.entries:
            self.by_step[written.step].append(written)

    def has_pause(self, early: Written, late: Written) -> bool:
        """Whether nothing was written for a while between the two. Copying a run leaves no such pause."""
        after = bisect.bisect_right(self._pauses, early.time)
        is_between = after < len(self._pauses) and self._pauses[after] <= late.time
        return is_between and is_long_after(late.first, early.time)

    def has_other_step(self, early: Written, late: Written) -> bool:
        """Whether something of another step was written between the two."""
        start, end = bisect.bisect_right(self._times, early.time), bisect.bisect_left(self._times, late.time)
        return any(self.entries[at].step != early.step for at in range(start, end))

    @cached_property
    def _times(self) -> list[int]:
        return [written.time for written in self.entries]

    @cached_property
    def _pauses(self) -> list[int]:
        """The times at which a pause ended."""
        members = (member for written in self.entries for member in written.candidate.members)
        by_time = sorted(set(members), key=lambda member: member.mtime_ns)
        return [late.mtime_ns for early, late in pairwise(by_time) if is_long_after(late, early.mtime_ns)]
