"""Finds the folders that continue one another, and so are launches of one run.

`ckptd exec` records what it has seen, and Lightning numbers its folders. Otherwise the trainer's recorded
resume path or the saves themselves must show it. Two experiments side by side stay two runs.
"""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ckptd.formats import limits
from ckptd.formats.small import read_small
from ckptd.formats.text import decode
from ckptd.history.selection import has_trained_longer, never_finished
from ckptd.history.succession import Proof, Succession, same_training
from ckptd.layouts.layout import launch_by_name
from ckptd.layouts.model_files import is_settings_file
from ckptd.model.checkpoint import Checkpoint, Series
from ckptd.model.snapshot import RunSnapshot

# A folder with more runs than this is a sweep, and comparing them would mean opening them all.
_MOST_COMPARED = 100
_RESUME_SETTING = r"(?i:resum|ckpt_path)\w*\W{1,8}[^\n,]*?"


class SeriesRef(NamedTuple):
    """A series by its run's path and its name, which stay the same from one snapshot to the next."""

    run: Path
    name: str


# The series that make up one training run, its newest launch first. Most trainers have only one.
Group = list[SeriesRef]
SnapshotOf = Callable[[Path], RunSnapshot]


def launches_together(refs: Sequence[SeriesRef], listed: SnapshotOf, probed: SnapshotOf) -> list[Group]:
    """Put the launches of one run together, and otherwise keep the order. An empty name means any series."""
    known: dict[tuple[str, str], Group] = {}
    for ref in refs:
        known.setdefault((listed(ref.run).launch.group, ref.name), []).append(ref)
    groups = [_newest_first(group, listed) for group in known.values()]
    if not 1 < len(groups) <= _MOST_COMPARED:
        return groups
    with_saves = ((saves, group) for group in groups if (saves := _saves_of(group, listed)))
    by_time = [group for _, group in sorted(with_saves, key=lambda pair: pair[0][-1].written)]
    for earlier, later in pairwise(by_time):
        if earlier[0].name == later[0].name and _continues(later, earlier, listed, probed):
            later += earlier
            earlier.clear()
    unfinished = [
        group
        for group in groups
        if group and not any(save.usable for save in _saves_of(group, listed)) and _never_saved(group, probed)
    ]
    if len(rest := [group for group in groups if group and group not in unfinished]) == 1:
        return [[*(ref for group in unfinished for ref in group), *rest[0]]]
    return list(filter(None, groups))


def _never_saved(group: Group, probed: SnapshotOf) -> bool:
    """Whether all that it has is a first save that was cut short."""
    every = [series for ref in group for series in probed(ref.run).series if ref.name in ("", series.name)]
    return bool(every) and all(map(never_finished, every))


def _newest_first(group: Group, listed: SnapshotOf) -> Group:
    """Go by the trainer's own numbers if it has any, and else by where it has saved last."""
    launches = {ref: listed(ref.run).launch for ref in group}
    if all(launch == launch_by_name(launch.folder) for launch in launches.values()):
        return sorted(group, key=lambda ref: -launches[ref].number)
    last = {ref: max((save.written for save in _saves_of([ref], listed)), default=0.0) for ref in group}
    return sorted(group, key=lambda ref: (last[ref], launches[ref].number), reverse=True)


def _saves_of(group: Group, snapshot_of: SnapshotOf) -> list[Checkpoint]:
    """Return the saves that may be good, the last written first."""

    def is_meant(series: Series, ref: SeriesRef) -> bool:
        return series.name == ref.name if ref.name else not series.is_final

    every = (series for ref in group for series in snapshot_of(ref.run).series if is_meant(series, ref))
    saves = (save for series in every for save in series.available if save.may_be_usable)
    return sorted(saves, key=lambda save: save.time_and_step, reverse=True)


def _continues(later: Group, earlier: Group, listed: SnapshotOf, probed: SnapshotOf) -> bool:
    if _saves_of(later, listed)[-1].written < _saves_of(earlier, listed)[0].written:
        return False  # they have run side by side
    new, old = _saves_of(later, probed), _saves_of(earlier, probed)
    if not (new and old and has_trained_longer(new[-1], old[-1])):
        return False
    return _names_as_resumed(new[-1].candidate.run, old[0].candidate.run) or _goes_on_from(new, old)


def _names_as_resumed(later: Path, earlier: Path) -> bool:
    """Whether the settings in or above the later folder give a path in the earlier one to resume from."""
    shared = Path(os.path.commonpath([later, earlier]))
    if shared in (later, earlier):
        return False
    pattern = re.compile(rf"{_RESUME_SETTING}(?<![\w.-]){re.escape(str(earlier.relative_to(shared)))}/")
    for folder in (folder for folder in (later, later.parent) if folder != shared):
        with suppress(OSError):
            for name in filter(is_settings_file, os.listdir(folder)):
                if pattern.search(decode(read_small(folder / name, limits.YAML_BYTES))):
                    return True
    return False


def _goes_on_from(new: Sequence[Checkpoint], old: Sequence[Checkpoint]) -> bool:
    """Whether the first new save comes one usual interval after the last old one, and succeeds it."""
    ends = [
        [save for save in saves if not save.has_fixed_name and save.step_or_epoch is not None]
        for saves in (new, old)
    ]
    if not all(ends):
        return False
    steps = [sorted({save.step_or_epoch or 0 for save in saves}) for saves in ends]
    intervals = {high - low for own in steps for low, high in pairwise(own)}
    answer = same_training(ends[0][-1], ends[1][0], compares_tensors=True)
    is_by_counter = isinstance(answer, Succession) and answer.proof is Proof.COUNTER
    return is_by_counter and steps[0][0] - steps[1][-1] == min(intervals, default=None)
