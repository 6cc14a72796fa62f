"""Opens the one checkpoint, file or model folder that a path names, whether or not it lies in a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ckptd.discover.members import lone_candidate, relist
from ckptd.engine.reader import Reader
from ckptd.errors import Damaged, TryAgain, UsageError
from ckptd.export.publishing import finished_export
from ckptd.formats.defects import Defect
from ckptd.history.evidence import Evidence
from ckptd.history.series import judge_series
from ckptd.layouts.describe import Described, describe
from ckptd.layouts.layout import is_part_of_a_model
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.records import Manifest, VerifyResult, WriteOrder
from ckptd.model.structs import replace
from ckptd.resume.query import Query, newest_first
from ckptd.resume.retired import check_not_retired
from ckptd.resume.select_series import select_groups, views_of
from ckptd.resume.target import Target
from ckptd.store.state import entries_of


class Opened(NamedTuple):
    """A checkpoint whose structure has been read. Its state is what was known without reading its bytes."""

    checkpoint: Checkpoint
    described: Described


def stands_alone(target: Target) -> bool:
    """Whether the path is one checkpoint, one file, or a folder of one model under any name."""
    if target.key or not target.path.is_dir():
        return True
    return not target.runs and any(map(is_part_of_a_model, entries_of(target.path)))


def judged_alone(described: Described) -> Checkpoint:
    """Return it as its structure alone shows it."""
    candidate, reading = described.parsed.candidate, _reading(described)
    manifest = Manifest(candidate.key, candidate.name.series, candidate.members, 0.0, WriteOrder(0), reading)
    return judge_series([Evidence(candidate, manifest)], settled_before=0.0)[0]


def with_what_its_run_knows(target: Target, alone: Checkpoint) -> Checkpoint:
    """Return a checkpoint that was read by itself with the step and the scores that it has in its run."""
    if not target.key:
        return alone
    run, key = target.the_checkpoint()
    known = run.snapshot().candidates[key]
    if not known.probed:
        is_whole = known.candidate.members == alone.candidate.members
        description = alone.description if is_whole else describe(known.candidate).description
        run.record(known.candidate, VerifyResult(description))  # in memory only
        known = run.snapshot().candidates[key]
    return replace(alone, step=known.step, epoch=known.epoch, metrics=known.metrics)


def open_checkpoint(target: Target, reader: Reader) -> Opened:
    """Read the structure of what the target names or, if that is a run, of its latest good save."""
    if not os.path.exists(target.path):
        raise UsageError(f"{target.path} does not exist")
    # An export may be a folder with nothing but its weights in it.
    if not stands_alone(target) and (target.runs or not finished_export(target.path)):
        groups = select_groups(target, (), replace(reader, wants_latest=True))
        order = [save for group in groups for save in newest_first(views_of(target, group))]
        if not (latest := next((save for save in order if save.may_be_usable), None)):
            check_not_retired(target, Query(), None)
            raise UsageError(f"{target.path} is not a save, and holds no good one; name a save or a file")
        target = Target(latest.full_path, target.catalog, latest.key)
        run = target.catalog.runs[latest.candidate.run]
    elif target.key and (target.path.is_dir() or target.path.parent == target.runs[0].path):
        run = target.runs[0]
    else:
        described = describe(lone_candidate(target.path), loose=True)
        return Opened(with_what_its_run_knows(target, judged_alone(described)), described)
    known = run.snapshot().candidates[target.key or ""]
    described = describe(known.candidate, loose=True)
    if not known.probed:
        run.record(known.candidate, _reading(described))
    return Opened(run.snapshot().candidates[known.key], described)


def _reading(described: Described) -> VerifyResult:
    return VerifyResult(described.description, tuple(described.parsed.findings))


@contextmanager
def reading_values(*every: Opened) -> Iterator[None]:
    """Raise TryAgain if a checkpoint changes during the block, and Damaged if its tensors cannot be read."""
    failure = None
    try:
        yield
    except (Defect, OSError) as error:
        failure = error
    for save in (opened.checkpoint for opened in every):
        if relist(save.candidate).members != save.candidate.members:
            raise TryAgain(f"{save.full_path} changed while it was being read; try again")
    if failure:
        kind = TryAgain if isinstance(failure, OSError) else Damaged
        raise kind(f"{' or '.join(str(opened.checkpoint.full_path) for opened in every)}: {failure}")
