"""Every setting, with its default. docs/configuration.md explains them."""

import os
from itertools import permutations
from pathlib import Path, PurePath
from typing import Annotated, Literal, Self

from msgspec.structs import asdict
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from ckptd.config.mirror_url import is_folder
from ckptd.config.values import (
    Address,
    Command,
    Count,
    Duration,
    FilePath,
    InodeFloor,
    Listed,
    MetricList,
    MirrorUrl,
    Names,
    PagePath,
    Period,
    PeriodOrNever,
    Positive,
    Rate,
    Share,
    Size,
    SpaceFloor,
    Word,
)
from ckptd.model.files import DeclaredLayout, ReadOptions
from ckptd.model.folder_rules import FolderRules
from ckptd.model.mirror import MirrorPlace
from ckptd.model.records import Rules
from ckptd.model.scores import Metric
from ckptd.model.structs import replace

Event = Literal["good", "best", "damage", "blocked", "problem"]


def _with_a_counter(pattern: str) -> str:
    counts = [pattern.count(field) for field in ("{step}", "{epoch}")]
    if max(counts) != 1 or "/" in pattern or pattern.startswith(".") or pattern.count("*") > 3:
        raise ValueError(
            f"{pattern!r} must be one name with {{step}} or {{epoch}} in it, such as snap-{{step}}"
        )
    return pattern


def _patterns(patterns: tuple[str, ...]) -> tuple[str, ...]:
    """Check the patterns of `ignore`, and expand a `~` in them."""
    for pattern in patterns:
        if not PurePath(pattern).name or ".." in PurePath(pattern).parts:
            raise ValueError(f"{pattern!r} names nothing; write patterns like data/ or *.npz")
    return tuple(map(os.path.expanduser, patterns))


class Section(BaseModel):
    """A group of settings. It never changes, and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Keep(Section):
    """The rules that say which checkpoints to keep."""

    latest: Positive | None = None
    best: Count | None = None
    metric: MetricList = ()
    every_steps: Positive | None = None
    every: Period | None = None
    within: Period | None = None
    unscored: bool = False
    spread: bool = False

    @property
    def prunes(self) -> bool:
        """Whether a rule is set, which any deletion requires. A metric alone only ranks."""
        return any((self.latest, self.best, self.every_steps, self.every, self.within, self.spread))

    @property
    def latest_count(self) -> int:
        return self.latest or 1

    @property
    def best_count(self) -> int:
        return self.best if self.best is not None else int(bool(self.metric))


class Disk(Section):
    """The thresholds that say when room is needed."""

    min_free: SpaceFloor | None = None
    min_free_inodes: InodeFloor | None = None
    budget: Size | None = None

    @property
    def has_threshold(self) -> bool:
        return any(limit is not None for limit in (self.min_free, self.min_free_inodes, self.budget))


class Archive(Section):
    """Where the weights of pruned checkpoints go, and of which ones."""

    to: FilePath | None = None
    every_steps: Positive | None = None
    best: Positive | None = None

    @model_validator(mode="after")
    def _needs_a_folder(self) -> Self:
        if self.to is None and (self.every_steps or self.best):
            raise ValueError("say where the weights go, with archive.to")
        return self


class Mirror(Section):
    """Where verified checkpoints are copied to, which of them stay there, and how fast they are sent."""

    to: MirrorUrl | None = None
    keep: Keep = Keep()
    limit: Rate | None = None
    include: Names = ()


class OwnLayout(Section):
    """An entry of `layouts`, which describes checkpoints that ckptd does not recognise by itself."""

    name: str
    pattern: Annotated[str, AfterValidator(_with_a_counter)]
    files: Names = ()
    marker: str | None = None
    weights: str | None = None
    scores: str | None = None


class Hook(Section):
    """A command to run on some events."""

    when: Annotated[tuple[Annotated[Event, Word], ...], Listed, Field(min_length=1)]
    run: Command
    timeout: Period = 600.0


class Policy(Section):
    """What each entry of `watch` may override."""

    keep: Keep = Keep()
    disk: Disk = Disk()
    prune: Annotated[Literal["when-needed", "always", "never"], Word] = "when-needed"
    prune_untested: Names = ()
    export: Annotated[Literal["newest-and-best", "all", "none"], Word] = "newest-and-best"
    archive: Archive = Archive()
    mirror: Mirror = Mirror()
    guard: Annotated[Literal["auto"] | bool, Word] = "auto"
    trash: Duration = 86400.0
    scores: str | None = None
    suspect_worse_by: Share | None = None
    stall_after: PeriodOrNever = None
    settle: Duration | None = None
    scrub: PeriodOrNever = 7 * 86400.0
    owner: bool = False
    layouts: tuple[OwnLayout, ...] = ()
    ignore: Annotated[Names, AfterValidator(_patterns)] = ()
    hooks: tuple[Hook, ...] = ()

    @property
    def wants_best(self) -> bool:
        """Whether the best checkpoints are to be kept or archived."""
        return bool(self.keep.best_count or self.archive.best)

    @property
    def rules(self) -> Rules:
        keep = self.keep.model_dump(exclude={"metric"})
        return Rules(keep, self.prune_untested, self.guard, self.archive.best)

    def with_rules(self, rules: Rules, metrics: tuple[Metric, ...]) -> Self:
        """Return a policy that keeps the same saves as one with these rules, and deletes none."""
        keep = {name: value for name, value in rules.keep.items() if name in Keep.model_fields}
        return self.model_copy(
            update={
                "keep": Keep().model_copy(update=keep | {"metric": metrics}),
                "archive": Archive().model_copy(update={"best": rules.archive_best}),
                "prune_untested": rules.prune_untested,
                "guard": rules.guard,
                "prune": "never",
            }
        )

    def with_folder_rules(self, rules: FolderRules) -> Self:
        """Return the policy as it holds in a folder with these rules."""
        if not rules:
            return self
        keep = {name: rules.value(f"keep.{name}", value) for name, value in self.keep}
        layouts = rules.value("layouts", self.declared_layouts)
        return self.model_copy(
            update={
                "keep": self.keep.model_copy(update=keep),
                "layouts": tuple(OwnLayout.model_construct(**asdict(layout)) for layout in layouts),
                "prune": "never" if rules.faults else self.prune,
                **{name: rules.value(name, getattr(self, name)) for name in ("guard", "scores", "ignore")},
            }
        )

    @property
    def declared_layouts(self) -> tuple[DeclaredLayout, ...]:
        return tuple(DeclaredLayout(**layout.model_dump()) for layout in self.layouts)

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(
            self.keep.metric,
            self.scores,
            self.settle,
            self.declared_layouts,
            self.ignore,
            self.suspect_worse_by,
            self.stall_after,
        )


class Watch(Policy):
    """One watched path, with its policy."""

    path: FilePath
    # Set where `path` was typed, and lies below the watched path whose mirror `mirror.to` is.
    path_in_mirror: SkipJsonSchema[str] = ""
    # Set where `path` was typed, and lies below this watched path.
    rules_from: SkipJsonSchema[str | None] = None
    has_typed_metric: SkipJsonSchema[bool] = False

    @property
    def read_options(self) -> ReadOptions:
        is_configured = bool(self.keep.metric) and not self.has_typed_metric
        return replace(super().read_options, rules_from=self.rules_from, has_configured_metrics=is_configured)

    @property
    def mirror_place(self) -> MirrorPlace | None:
        return MirrorPlace(self.mirror.to, self.path_in_mirror) if self.mirror.to else None


class Settings(Policy):
    """All settings: the default policy, the watched paths, and those of the daemon."""

    watch: tuple[Watch, ...] = ()
    rescan: Period = 60.0
    drain: Duration | None = None
    read_limit: Rate | None = None
    scrub_limit: Rate = 50_000_000
    status_file: FilePath | None = None
    metrics_file: FilePath | None = None
    report_file: PagePath | None = None
    listen: Address | None = None
    log_format: Annotated[Literal["text", "json"], Word] = "text"
    ray: str | None = None

    @property
    def drain_s(self) -> float:
        """How long to go on after SIGTERM. With a mirror, the disk may not outlast this process."""
        if self.drain is not None:
            return self.drain
        return 600.0 if any(entry.mirror.to for entry in self.watch) else 10.0

    @model_validator(mode="after")
    def _paths_do_not_clash(self) -> Self:
        paths = [entry.path for entry in self.watch]
        if repeated := [path for path in paths if paths.count(path) > 1]:
            raise ValueError(f"{repeated[0]} is watched twice; keep one entry")
        for archive in filter(None, (entry.archive.to for entry in self.watch)):
            if any(archive.is_relative_to(path) for path in paths):
                raise ValueError(
                    f"archive.to, {archive}, would itself be pruned; move it out of the watched paths"
                )
        return self

    @model_validator(mode="after")
    def _mirrors_do_not_clash(self) -> Self:
        mirrors = {entry.path: str(entry.mirror_place) for entry in self.watch if entry.mirror.to}
        for (one, outer), (other, inner) in permutations(mirrors.items(), 2):
            is_its_own_place = other.is_relative_to(one) and inner == f"{outer}/{other.relative_to(one)}"
            if f"{inner}/".startswith(f"{outer}/") and not is_its_own_place:
                raise ValueError(f"{one} and {other} would share {inner}; give each its own mirror.to")
        paths = [Path(os.path.realpath(entry.path)) for entry in self.watch if mirrors]
        for folder in (Path(os.path.realpath(url)) for url in mirrors.values() if is_folder(url)):
            if any(map(folder.is_relative_to, paths)):
                raise ValueError(f"mirror.to, {folder}, would be lost with the runs; move it out of them")
        return self
