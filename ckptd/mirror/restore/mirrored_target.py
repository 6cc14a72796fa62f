"""A target together with its mirror, so that a question is answered from the saves of both."""

from itertools import filterfalse
from pathlib import Path

from msgspec import Struct

from ckptd.catalog.run import Run
from ckptd.discover.entries import is_ignored
from ckptd.engine.reader import Reader
from ckptd.errors import TryAgain, UsageError
from ckptd.layouts.layout import launch_by_name
from ckptd.mirror.local.link import link_to_elsewhere, read_link, write_link
from ckptd.mirror.local.marks import adopt_marks
from ckptd.mirror.plan.commits import identifier_of
from ckptd.mirror.plan.compare import compare
from ckptd.mirror.plan.comparison import Comparison
from ckptd.mirror.plan.notes import marks_of
from ckptd.mirror.plan.other_run import describe_other_run, is_of_another_run
from ckptd.mirror.remote.discovery import list_mirror
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.files import Listing, ReadOptions
from ckptd.model.mirror import SERIES_PREFIX, Commit, MirrorListing, MirrorPlace, MirrorView, Pointer
from ckptd.model.own_files import STATE_FOLDER, state_folders_of
from ckptd.model.records import Cutoff
from ckptd.model.snapshot import RunSnapshot
from ckptd.model.structs import replace
from ckptd.resume.select_series import Snapshots, snapshots_of
from ckptd.resume.target import Target
from ckptd.rights import rights_of
from ckptd.store.state import StateFolder


class ComparedRun(Struct, frozen=True):
    """A run that the mirror has. Its `snapshot` is the disk's, and is empty if the run is not there."""

    snapshot: RunSnapshot
    view: MirrorView
    comparison: Comparison

    @property
    def state(self) -> StateFolder:
        return StateFolder(self.snapshot.path, self.snapshot.state_folder)

    @property
    def together(self) -> RunSnapshot:
        return replace(self.snapshot, series=tuple(self.comparison.together))

    def commit_of(self, stored: Checkpoint) -> Commit:
        return self.comparison.commits[identifier_of(stored)]

    def pointers_to(self, stored: Checkpoint) -> dict[str, Pointer]:
        listing = self.view.listing
        return listing.note_of(identifier_of(stored)).pointers if listing and stored.usable else {}

    def describe(self, stored: Checkpoint) -> str:
        return f"{stored.path} in {self.view.place}"


def snapshot_for(
    path: Path, listing: MirrorListing, options: ReadOptions, own: RunSnapshot | None
) -> RunSnapshot:
    """Return the disk's snapshot or an empty one. The latest commit says what that does not know."""
    snapshot = own or RunSnapshot(Listing(path), path / STATE_FOLDER, options, 0.0, (), launch_by_name(path))
    if not (latest := max(listing.commits.values(), key=lambda commit: commit.order, default=None)):
        return snapshot
    folders = state_folders_of(path)
    return replace(
        snapshot,
        launch=(latest.launch and snapshot.launch.is_alone and latest.launch.at(path)) or snapshot.launch,
        state_folder=snapshot.state_folder if snapshot.listing.has_state else folders[latest.state_location],
        options=replace(snapshot.options, metrics=snapshot.options.metrics or latest.options.metrics),
    )


class MirroredTarget:
    """Lists the mirror when it is made. Raises MirrorUnreachable."""

    def __init__(
        self,
        target: Target,
        place: MirrorPlace,
        options: ReadOptions,
        reader: Reader,
        counts_guard_copies: bool = True,
    ) -> None:
        self._counts_guard_copies = counts_guard_copies
        self.target, self.place, self.reader, self._options = target, place, reader, options
        self.contents = list_mirror(place)
        self.runs: dict[Path, ComparedRun] = {}
        self.damage: dict[str, str] = {}  # what this restore has found wrong, by the commit's identifier

    def relist(self) -> None:
        self.contents = list_mirror(self.place)

    def check_is_of_this_path(self) -> None:
        """Raise UsageError if the URL is the mirror of other runs, such as all in a folder above."""
        for name, listing in self.contents.runs.items():
            run, place = self.target.catalog.runs.get(self.target.path / name), self.place.below(name)
            earlier = link_to_elsewhere(run.state, place) if run else None
            if run and earlier and is_of_another_run(listing, run.snapshot(), earlier):
                evidence = f"was mirrored to {earlier.url}"
                raise UsageError("; ".join(describe_other_run(place, run.snapshot(), evidence)))
            for commit in listing.commits.values():
                top = Path(commit.run.removesuffix(f"/{name}") if name else commit.run)
                if top in self.target.path.parents:
                    meant = self.place.below(str(self.target.path.relative_to(top)))
                    raise UsageError(
                        f"{self.place} is the mirror of all of {top}; for {self.target.path}, give {meant}"
                    )

    def later_launches(self, run: ComparedRun) -> list[Path]:
        """Return the folders of its launches with higher numbers."""
        return [
            path
            for path, other in self.runs.items()
            if other.snapshot.launch.comes_after(run.snapshot.launch)
        ]

    def compare(self) -> Snapshots:
        """List the disk again, take in the marks from other machines, and return the runs of both."""
        self.target.catalog.scan()
        self._compare()
        own = self.target.catalog.runs
        if [run for path, run in self.runs.items() if path in own and _adopt(own[path], run)]:
            self.target.catalog.scan()
            self._compare()
        on_disk, together = (
            snapshots_of(self.target, self.reader),
            {p: c.together for p, c in self.runs.items()},
        )
        return Snapshots(
            self.target.path,
            sorted({*on_disk.runs, *filterfalse(self._is_ignored, together)}),
            lambda path: together.get(path) or on_disk.listed(path),
            lambda path: together.get(path) or on_disk.probed(path),
        )

    def _is_ignored(self, run: Path) -> bool:
        below = (folder for folder in (run, *run.parents) if self.target.path in folder.parents)
        return any(is_ignored(folder, True, self._options.ignore) for folder in below)

    def _compare(self) -> None:
        found = {}
        for name, listing in self.contents.runs.items():
            path, place = self.target.path / name, self.place.below(name)
            self.target.check_listable(path)
            run = self.target.catalog.runs.get(path)
            snapshot = snapshot_for(path, listing, self._options, self.reader.probe(run) if run else None)
            link = read_link(StateFolder(path, snapshot.state_folder), place)
            found[path] = snapshot, MirrorView(place, link, _with_damage(listing, self.damage))
        self.runs = {}
        for path, (snapshot, view) in found.items():
            launches = [
                pair
                for other, pair in found.items()
                if other != path and pair[0].launch.group == snapshot.launch.group
            ]
            cutoffs = [cutoff for launch in launches for cutoff in _cutoffs_in(*launch)]
            self.runs[path] = ComparedRun(
                snapshot, view, compare(snapshot, view, cutoffs, self._counts_guard_copies)
            )


def _with_damage(listing: MirrorListing, damage: dict[str, str]) -> MirrorListing:
    """Put `damage` in the place of what earlier restores found, since that may have passed."""
    noted = {name for name, note in listing.notes.items() if note.damage}
    changed = {
        name: replace(listing.note_of(name), damage=damage.get(name))
        for name in noted | (damage.keys() & listing.commits.keys())
    }
    return replace(listing, notes=listing.notes | changed)


def _adopt(run: Run, compared: ComparedRun) -> bool:
    """Write the marks that were set elsewhere, and return whether there were any."""
    if compared.snapshot.state_error or not compared.snapshot.has_own_checkpoints:
        return False
    run.try_flush(create=True)
    try:
        with rights_of(run.path):
            link, has_changed = adopt_marks(run, compared.snapshot, compared.view, compared.comparison)
    except OSError as error:
        message = f"the mirror has new marks for {run.path}, and {run.state.path} cannot be written"
        raise TryAgain(f"{message}: {error.strerror}") from None
    if link != compared.view.link:
        write_link(run.state, link)
    return has_changed


def _cutoffs_in(snapshot: RunSnapshot, view: MirrorView) -> list[Cutoff]:
    if snapshot.series or not view.listing:
        return [cutoff for series in snapshot.series for cutoff in marks_of(series.annotation).cutoffs]
    notes = (note for identifier, note in view.listing.notes.items() if identifier.startswith(SERIES_PREFIX))
    return [cutoff for note in notes for cutoff in note.marks.cutoffs]
