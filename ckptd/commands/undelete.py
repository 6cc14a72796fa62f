"""`ckptd undelete`: brings saves back from the trash, and verifies them."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from ckptd.catalog.index import correct_index
from ckptd.catalog.run import Run
from ckptd.engine.reader import Reader
from ckptd.errors import CkptdError, Damaged, NoCheckpoints, NoRoom, TryAgain, UsageError
from ckptd.events import log
from ckptd.history.wording import describe_findings
from ckptd.model.files import ReadOptions, path_in
from ckptd.model.findings import DAMAGED, State
from ckptd.model.records import Cutoff, series_annotation_key
from ckptd.model.snapshot import Trashed
from ckptd.planner.reads import verify_task
from ckptd.resume.target import Target, has_state, locate
from ckptd.store import journal, trash
from ckptd.store.deletion import recover
from ckptd.store.holds import Refused
from ckptd.store.locks import OUT_OF_SPACE
from ckptd.units import format_list


def undelete(
    typed: Path, steps: Collection[int], options: ReadOptions, reader: Reader
) -> Iterator[Path | CkptdError]:
    """Yield the path of each save that is back and sound, and an error for each that is not."""
    target = locate(typed, options)
    path = target.path
    if not target.runs and (run_folder := next(filter(has_state, path.parents[:2]), None)):
        target = locate(run_folder, options, deep=False)  # the path is that of a deleted save
    if not (target.runs or os.path.isdir(path)):
        raise UsageError(f"{path} does not exist, and lies in no run")
    target.check_listable()
    for run in target.runs:
        if error := run.cache.records.error:
            raise TryAgain(f"{run.path} cannot be changed, because {error}")
        recover(run.state)
        target.rescan(run)
    every = [(run, trashed) for run in target.runs for trashed in run.snapshot().trash]
    chosen = [(run, trashed) for run, trashed in every if _is_meant(run, trashed, path, steps)]
    if absent := sorted(set(steps) - {trashed.step for _, trashed in chosen}):
        raise NoCheckpoints(
            f"the trash of {path} has no step {absent[0]}, so nothing was moved{_contents(every)}"
        )
    if not chosen:
        raise NoCheckpoints(f"the trash has nothing from {path}{_contents(every)}")
    for run in target.runs:
        # Of two with one name, the later one comes back.
        yield from _bring_back(
            target, run, [trashed for at, trashed in reversed(chosen) if at is run], reader
        )


def _is_meant(run: Run, item: Trashed, path: Path, steps: Collection[int]) -> bool:
    is_named = run.path.is_relative_to(path) or any(path_in(run.path, name) == path for name in item.names)
    return is_named and (not steps or item.step in steps)


def _missed_cutoff(run: Run, item: Trashed) -> Cutoff | None:
    """Return the last `reject --after` or `accept --after` that would have covered it in the run."""
    said = run.cache.records.annotations.get(series_annotation_key(item.series))
    missed = (cutoff for cutoff in said.cutoffs if cutoff.time > item.deleted_at) if said else ()
    return max(
        (cutoff for cutoff in missed if (item.step or 0) > cutoff.after),
        key=lambda cutoff: cutoff.time,
        default=None,
    )


def _contents(every: list[tuple[Run, Trashed]]) -> str:
    return f"; it has {format_list([trashed.names[0] for _, trashed in every])}" if every else ""


def _bring_back(
    target: Target, run: Run, items: list[Trashed], reader: Reader
) -> Iterator[Path | CkptdError]:
    back: dict[str, Trashed] = {}
    for item in items:
        path = path_in(run.path, item.names[0])
        if any(trashed.names == item.names for trashed in back.values()):
            log.warning(f"an earlier save that was also called {path} stays in the trash")
            continue
        try:
            back[trash.undelete(run.state, item, _missed_cutoff(run, item)) or item.names[0]] = item
        except Refused as refusal:
            yield Damaged(f"{path} stays in the trash, because {refusal}")
        except OSError as error:
            kind = NoRoom if error.errno in OUT_OF_SPACE else TryAgain
            yield kind(f"{path} stays in the trash: {error.strerror}")
        else:
            journal.record(run.state, "undeleted", item.names, "from the trash", item.step)
    if not (back and target.rescan(run)):
        return
    found = reader.probe(run).candidates
    for other in (found[key] for key in reversed(back) if key in found):
        reader.read(run, verify_task(other))
    run.try_flush()
    correct_index(run)
    for key, item in reversed(back.items()):
        save = run.snapshot().candidates.get(key)
        if save and save.as_whole.state in (*DAMAGED, State.UNREADABLE):
            yield Damaged(f"{save.full_path} is back, but is {save.state}: {describe_findings(save)}")
        else:
            if save and save.rejected:
                log.warning(f"{save.full_path} is back, and rejected: {save.rejected}")
            yield save.full_path if save else path_in(run.path, item.names[0])
