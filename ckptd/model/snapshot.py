"""One run at one moment: the only thing that decisions about it are made from."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from msgspec import Struct, field

from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.files import Listing, ReadOptions, hashed_id
from ckptd.model.launch import Launch
from ckptd.model.records import Annotation, JobEnd, Pruning, Retirement
from ckptd.model.scores import LogReport, Metrics
from ckptd.model.structs import replace


class CachedExport(Struct, frozen=True):
    """A folder in the cache of converted weights."""

    folder: Path
    weights: str | None  # relative to the run; None while the export is unfinished
    bytes: int


class Trashed(Struct, frozen=True):
    """A deleted save that can still be brought back. It is no part of any series."""

    folder: Path
    names: tuple[str, ...]  # that its entries had in the run
    step: int | None
    bytes: int
    deleted_at: float
    sequence: int  # the highest in its run at that time
    series: str = ""
    scores: Metrics = {}  # none unless it was good


class RunSnapshot(Struct, frozen=True, eq=False, dict=True):
    """A run's judged checkpoints, and what else its state folder holds. It never changes."""

    listing: Listing
    state_folder: Path
    options: ReadOptions
    settle: float
    series: tuple[Series, ...]
    launch: Launch
    # Files that are named like checkpoints, but hold no model.
    other_series: tuple[Series, ...] = ()
    exports: Mapping[Path, CachedExport] = {}
    exports_in_use: frozenset[Path] = frozenset()  # those that are held, or that a symlink leads into
    trash: tuple[Trashed, ...] = ()  # the first deleted first
    pruning: Pruning = field(default_factory=Pruning)
    # Folders of guard copies that were never committed.
    unfinished_copies: tuple[Path, ...] = ()
    # Why the state folder cannot be trusted, so that nothing in it or in the run may be changed.
    state_error: str | None = None
    damaged_annotations: tuple[Path, ...] = ()
    damaged_records: tuple[Path, ...] = ()  # of guard copies and of saves in quarantine
    annotations: Mapping[str, Annotation] = {}  # those of vanished saves too
    score_error: str | None = None
    # A log in or beside the run that probably holds scores. Looked for only where some may be missing.
    unread_log: Path | None = None
    logs: LogReport | None = None
    scores_advice: str | None = None  # which run of a tracker may have the scores that its saves lack
    job_end: JobEnd | None = None
    retirement: Retirement | None = None
    # When the next checkpoint will have settled, if a listing then shows it unchanged.
    changes_at: float = math.inf

    @property
    def path(self) -> Path:
        return self.listing.path

    @property
    def has_logs(self) -> bool:
        """Whether a log or a tracker may yet give scores, even if no save has one so far."""
        return bool(self.logs or self.scores_advice)

    @cached_property
    def _with_wholes(self) -> "RunSnapshot | None":
        if not any(save.whole for save in self.checkpoints.values()):
            return None
        every = (replace(s, checkpoints=tuple(c.as_whole for c in s.checkpoints)) for s in self.series)
        return replace(self, series=tuple(every))

    @property
    def as_whole(self) -> "RunSnapshot":
        """The run with the whole save in the place of each of a node's shares."""
        return self._with_wholes or self

    @cached_property
    def checkpoints(self) -> dict[str, Checkpoint]:
        """Every checkpoint of every series, by key."""
        return {save.key: save for series in self.series for save in series.checkpoints}

    @cached_property
    def candidates(self) -> dict[str, Checkpoint]:
        """Everything outside quarantine that is named like a checkpoint, by key, model or not."""
        return {save.key: save for series in (*self.series, *self.other_series) for save in series.available}

    @property
    def has_saves(self) -> bool:
        """Whether it has any checkpoint besides a final model."""
        return any(not series.is_final for series in self.series)

    @property
    def has_several_series(self) -> bool:
        """Whether a message must say which one it means. The final model does not count."""
        return sum(not series.is_final for series in self.series) > 1

    @property
    def has_own_checkpoints(self) -> bool:
        """Whether it is more than a folder of links to checkpoints that lie elsewhere."""
        return any(save.location is not Location.LINK for save in self.checkpoints.values())

    @cached_property
    def would_publish_state(self) -> bool:
        """Whether the trainer would upload the state folder from where it is now."""
        is_exposed = self.state_folder.parent == self.path and not self.state_folder.name.startswith("_")
        descriptions = (save.description for save in self.checkpoints.values())
        return is_exposed and any(
            description.publishes_run or description.may_publish_all for description in descriptions
        )

    @cached_property
    def score_names(self) -> frozenset[str]:
        return frozenset(
            name for save in self.checkpoints.values() for name in save.zero_scores | save.metrics
        )

    @cached_property
    def last_change(self) -> float:
        """When a checkpoint last changed. A guard link gives it a new ctime, and that does not count."""
        return max((save.manifest.quiet_since for save in self.candidates.values()), default=0.0)

    @cached_property
    def last_sequence(self) -> int:
        return max((save.sequence for save in self.checkpoints.values()), default=0)

    @cached_property
    def is_probed(self) -> bool:
        return all(save.probed for series in self.series for save in series.available)

    def partners_of(self, series: Series, among: Sequence[Series] = ()) -> list[Series]:
        """Return the series that are written beside this one, each with a part of the same training."""
        names = {name for pair in self.listing.partners if series.name in pair for name in pair}
        return [other for other in among or self.series if other.name in names - {series.name}]

    def series_named(self, name: str) -> Series | None:
        return next((series for series in self.series if series.name == name), None)

    def export_folder(self, checkpoint: Checkpoint) -> Path:
        """Return the folder for its cached export. The name comes from its bytes, so it cannot go stale."""
        # A checkpoint that is good only because someone accepted it may have no identity.
        source = checkpoint.manifest.identity or checkpoint.candidate.members
        return self.state_folder / "exports" / hashed_id(f"{checkpoint.key}/{source}")

    def weights_of(self, checkpoint: Checkpoint | None) -> str | None:
        """Return the path of a good checkpoint's weights as safetensors, if they exist in that form."""
        if not checkpoint or not checkpoint.usable:
            return None
        if checkpoint.description.safetensors or not self.exports:
            return checkpoint.description.safetensors
        export = self.exports.get(self.export_folder(checkpoint))
        return export.weights if export else None
