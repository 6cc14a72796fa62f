"""Every setting, with its default. docs/configuration.md explains them."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from ckptd.config.values import (
    Count,
    Duration,
    FilePath,
    InodeFloor,
    Metrics,
    Names,
    Period,
    PeriodOrNever,
    Positive,
    Rate,
    Size,
    SpaceFloor,
    Word,
)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Keep(Section):
    latest: Positive | None = None
    best: Count | None = None
    metric: Metrics = ()
    every_steps: Positive | None = None
    every: Period | None = None
    within: Period | None = None
    unscored: bool = False

    @property
    def prunes(self) -> bool:
        """A metric alone only ranks: it takes a rule that keeps something to allow any deletion."""
        return any((self.latest, self.best, self.every_steps, self.every, self.within))

    @property
    def best_count(self) -> int:
        return self.best if self.best is not None else int(bool(self.metric))


class Disk(Section):
    min_free: SpaceFloor | None = None
    min_free_inodes: InodeFloor | None = None
    budget: Size | None = None

    @property
    def has_threshold(self) -> bool:
        return any(limit is not None for limit in (self.min_free, self.min_free_inodes, self.budget))


class Archive(Section):
    to: FilePath | None = None
    every_steps: Positive | None = None
    best: Positive | None = None

    @model_validator(mode="after")
    def _needs_a_folder(self) -> Self:
        if self.to is None and (self.every_steps or self.best):
            raise ValueError("say where the weights go, with archive.to")
        return self


class Policy(Section):
    """What each entry of `watch` may override."""

    keep: Keep = Keep()
    disk: Disk = Disk()
    prune: Annotated[Literal["when-needed", "always", "never"], Word] = "when-needed"
    prune_untested: Names = ()
    export: Annotated[Literal["newest-and-best", "all", "none"], Word] = "newest-and-best"
    archive: Archive = Archive()
    guard: bool = False
    scores: str | None = None
    settle: Duration | None = None
    scrub: PeriodOrNever = 7 * 86400.0
    owner: bool = False


class Watch(Policy):
    path: FilePath


class Settings(Policy):
    watch: tuple[Watch, ...] = ()
    rescan: Period = 60.0
    drain: Duration = 10.0
    read_limit: Rate | None = None
    scrub_limit: Rate = 50_000_000
    status_file: FilePath | None = None

    @model_validator(mode="after")
    def _paths_do_not_clash(self) -> Self:
        paths = [entry.path for entry in self.watch]
        if repeated := [path for path in paths if paths.count(path) > 1]:
            raise ValueError(f"{repeated[0]} is watched twice; keep one entry")
        for archive in filter(None, (entry.archive.to for entry in self.watch)):
            if any(archive.is_relative_to(path) for path in paths):
                raise ValueError(f"archive.to, {archive}, would itself be pruned; move it out of the watched paths")
        return self
