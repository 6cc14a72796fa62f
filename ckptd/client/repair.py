"""Makes a trainer's own auto-resume land on the resume point, by moving what it would pick first."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ckptd.catalog.pointers import repointed
from ckptd.client.choosing import Chooser
from ckptd.client.finding import Target
from ckptd.client.reader import Reader, log
from ckptd.client.resume import Query
from ckptd.client.writers import writer_of
from ckptd.errors import Damaged, TryAgain
from ckptd.history.selection import never_finished, resume_order
from ckptd.history.wording import describe_findings
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.files import Candidate
from ckptd.model.findings import DAMAGED, State
from ckptd.store import journal
from ckptd.store.guard import copy_into_run
from ckptd.store.holds import Overtaken, Refused
from ckptd.store.quarantine import quarantine, release
from ckptd.survey.run import Run


@dataclass(frozen=True)
class Change:
    action: str
    path: Path
    detail: str

    def __str__(self) -> str:
        return f"{self.action} {self.path}: {self.detail}"


@dataclass(frozen=True)
class Repair:
    found: Target
    reader: Reader
    allow_fresh_start: bool = False
    dry_run: bool = False
    # False where the trainer is given its path, so that it needs no copy under a name that it looks for.
    stand_ins: bool = True

    def of_every_series(self) -> Iterator[Change | Damaged | TryAgain]:
        """A series that cannot be repaired does not hold up the others."""
        for run in self.found.runs:
            self.reader.probe(run)
            for name in [series.name for series in run.series]:
                try:
                    yield from self.of_series(run, name)
                except (Damaged, TryAgain) as error:
                    yield error

    def of_series(self, run: Run, name: str) -> list[Change]:
        """Verifies the series' resume point first."""
        chooser = Chooser(self.found, self.reader, quick=False, lease=0, purpose="repair")
        choice = chooser.choose(run, name, Query().order) or chooser.choose(
            run, name, Query(weights=True).order
        )
        return self.around(run, name, choice.checkpoint if choice else None)

    def around(self, run: Run, name: str, point: Checkpoint | None) -> list[Change]:
        series = next((each for each in run.series if each.name == name), None)
        if not series or not (
            (bad := _in_the_way(series, point)) or (point and point.location is Location.GUARD)
        ):
            return []
        is_first = never_finished(series) and not run.had_a_whole_save(name)
        if not point and not is_first and not self.allow_fresh_start:
            raise Damaged(
                f"{run.path} has no good save, so moving the bad ones would start a trainer from scratch; "
                "pass --allow-fresh-start if that is what you want"
            )
        if reason := run.listing.read_only_reason or run.memory.records.error:
            raise Damaged(f"{run.path} cannot be repaired: {reason}")
        if self.dry_run:
            return [Change("would quarantine", run.path / each.path, describe_findings(each)) for each in bad]
        saves = {each.key: run.candidates[each.key] for each in bad}
        good = run.candidates[point.key] if point else None
        copy = run.copies.get(point.key) if point else None
        point_path = (copy.record.names if copy else {}).get(point.path, point.path) if point else None
        self._wait_for_quiet(run, bad, saves)
        changes = []
        try:
            for each in (each for each in bad if each.key in run.candidates):
                changes += self._move(run, each, saves[each.key], good, point_path)
            if self.stand_ins and point and good:
                wanted = [copy.record.names] if copy else []
                wanted += [{point.path: each.path} for each in bad if each.has_fixed_name]
                changes += [change for each in wanted for change in _stand_in(run, good, each)]
        except OSError as error:
            raise TryAgain(f"cannot repair {run.path}: {error.strerror}") from None
        return changes

    def _wait_for_quiet(self, run: Run, bad: list[Checkpoint], saves: dict[str, Candidate]) -> None:
        """A torn save and one that is being written look the same. Only time tells them apart."""
        may_grow = [
            c for c in bad if c.state is State.WRITING or not (c.settled or c.description.knows_its_files)
        ]
        quiet_at = max(
            (run.memory.manifests[each.key].quiet_since + run.settle for each in may_grow), default=0.0
        )
        if quiet_at > time.time() + 1:
            log.warning(
                f"waiting {quiet_at - time.time():.0f} s in case something is writing {may_grow[0].path}"
            )
        while True:
            is_last = time.time() >= quiet_at
            self.found.fresh(run)
            for key in saves.keys() & run.candidates.keys():
                pid = writer_of(saves[key]) if is_last else None
                if pid or run.candidates[key].members != saves[key].members:
                    who = f"process {pid}" if pid else "something"
                    raise TryAgain(
                        f"{who} is still writing {run.path / saves[key].entries[0]}; is a trainer running?"
                    )
            if is_last or not saves.keys() & run.candidates.keys():
                return
            time.sleep(max(0.0, min(1.0, quiet_at - time.time())))

    def _move(
        self, run: Run, bad: Checkpoint, save: Candidate, good: Candidate | None, path: str | None
    ) -> list[Change]:
        pointers = repointed(run.listing, save, good, path) if good and path else {}
        try:
            quarantine(run.state, bad, pointers)
        except Refused as refusal:
            if not os.path.lexists(run.path / save.entries[0]):
                return []  # another node was quicker
            kind = TryAgain if isinstance(refusal, Overtaken) else Damaged
            raise kind(f"{run.path / bad.path} cannot be moved, because {refusal}") from None
        run.memory.forget(bad.key)
        journal.record(run.state, "quarantined", save.entries, describe_findings(bad), bad.step)
        moved = Change("quarantined", run.path / bad.path, describe_findings(bad))
        return [
            moved,
            *(
                Change("repointed", run.path / name, f"to {new.strip()}")
                for name, (_, new) in pointers.items()
            ),
        ]


def undo(found: Target) -> Iterator[Change]:
    for run in found.runs:
        for item in sorted(run.memory.records.quarantined, key=lambda item: -item.record.time):
            try:
                release(run.state, item)
            except Refused as refusal:
                yield Change("left", item.folder, str(refusal))
            except OSError as error:
                raise TryAgain(f"cannot move {item.folder} back: {error.strerror}") from None
            else:
                journal.record(
                    run.state, "released", item.checkpoint.names, "from quarantine", item.record.step
                )
                yield Change("released", run.path / item.record.path, "it is back from quarantine")


def _in_the_way(series: Series, point: Checkpoint | None) -> list[Checkpoint]:
    """Trainers pick by the highest number, by the newest time, or by a name such as `last`."""
    order = resume_order(series)
    newer = {each.key for each in (order[: order.index(point)] if point in order else order)}

    def would_be_picked(each: Checkpoint) -> bool:
        if each.has_fixed_name:
            return not {"best", "final"} & set(
                each.path.lower().replace(".", "_").replace("-", "_").split("_")
            )
        return each.key in newer or bool(point and point.position and (each.position or ()) > point.position)

    bad = [each for each in order if each.state in DAMAGED or each.state is State.WRITING or each.rejected]
    return [each for each in bad if each.location is not Location.GUARD and would_be_picked(each)]


def _stand_in(run: Run, good: Candidate, wanted: dict[str, str]) -> list[Change]:
    """Without `last.ckpt`, Lightning starts from scratch. A link would let it overwrite the good save."""
    if any(os.path.lexists(run.path / name) for name in wanted.values()):
        return []
    copy_into_run(run.state, good, wanted)
    for source, name in wanted.items():
        journal.record(run.state, "copied", (name,), f"from {source}")
    return [Change("copied", run.path / name, f"from {source}") for source, name in wanted.items()]
