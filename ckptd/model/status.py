"""What the status file holds. Times are Unix seconds, and sizes are bytes."""

from typing import Literal

from msgspec import Struct

from ckptd.model.problems import Problem

Health = Literal["starting", "ok", "degraded", "stopped"]


class SeriesStatus(Struct, frozen=True):
    """One series' resume point, best checkpoint and rate of saving."""

    name: str
    resume: str | None
    resume_step: int | None
    best: str | None
    metric: str | None
    best_score: float | None
    last_good: float | None
    interval_s: float | None
    live: bool
    suspect_step: int | None = None  # the step of the earliest suspicion that has not been accepted


class MirrorStatus(Struct, frozen=True):
    """One run's mirror. The `behind` figures are the training that the loss of the disk would cost now."""

    url: str
    current: bool
    listed: float | None  # when it last answered
    resume_step: int | None
    behind_steps: int | None
    behind_s: float | None
    waiting: int  # the saves that are still to be uploaded
    waiting_bytes: int
    saves: int
    bytes: int
    waits_for_nodes: tuple[int, ...] = ()  # the ranks that are still to check or send their shares


class RunStatus(Struct, frozen=True):
    """One run. `backlog` counts the saves that wait to be verified."""

    path: str
    role: Literal["owner", "follower", "observer"]
    resume: str | None
    best: str | None
    backlog: int
    bytes: int
    states: dict[str, int]
    series: tuple[SeriesStatus, ...]
    mirror: MirrorStatus | None = None


class VolumeStatus(Struct, frozen=True):
    """One disk. `reserved` is the next save of each live series, and `missing` what pruning cannot free."""

    path: str
    filesystem: str
    total: int
    free: int
    reserved: int
    reclaimable: int
    missing: int
    budget: int | None
    budget_used: int | None
    next_save_fits: bool
    full_in_s: float | None
    paused: bool
    last_scan: float
    deleted: int
    deleted_bytes: int
    trash_saves: int = 0
    trash_bytes: int = 0


class Gpu(Struct, frozen=True):
    """One GPU of the host."""

    name: str
    memory_total: int
    memory_used: int


class Host(Struct, frozen=True):
    """The machine on which the daemon runs."""

    name: str
    memory_total: int
    memory_available: int
    gpus: tuple[Gpu, ...]


class Process(Struct, frozen=True):
    """The daemon and its workers together."""

    pid: int
    version: str
    started: float
    memory: int
    cpu_s: float


class Report(Struct, frozen=True):
    """One volume thread's part of the status."""

    ready: bool = False
    volumes: tuple[VolumeStatus, ...] = ()
    runs: tuple[RunStatus, ...] = ()
    problems: tuple[Problem, ...] = ()


class Status(Struct, frozen=True):
    """The status file. `ready` says that the resume point of every run that it owns is indexed."""

    state: Health
    updated: float
    stale_after_s: float
    ready: bool
    kernel: str
    host: Host
    daemon: Process
    volumes: tuple[VolumeStatus, ...] = ()
    runs: tuple[RunStatus, ...] = ()
    problems: tuple[Problem, ...] = ()
