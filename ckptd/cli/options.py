"""The flags that several commands share, and how they become settings."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ckptd.errors import UsageError
from ckptd.units import parse_duration

if TYPE_CHECKING:
    from ckptd.commands.target import Target
    from ckptd.config.settings import Settings
    from ckptd.engine.reader import Reader
    from ckptd.model.files import ReadOptions
    from ckptd.model.mirror import MirrorPlace

Command = TypeVar("Command", bound=Callable[..., Any])


def _not_empty(text: str) -> Path:
    """Refuse an empty path, so that an unset shell variable cannot stand for the current folder."""
    if not text:
        raise ValueError("the path is empty")
    return Path(text)


PATH = click.types.FuncParamType(_not_empty)


def flag(name: str, meaning: str) -> Callable[[Command], Command]:
    return click.option(*name.split(), is_flag=True, help=meaning)


def value(name: str, metavar: str, meaning: str, **more: Any) -> Callable[[Command], Command]:
    return click.option(*name.split(), metavar=metavar, help=meaning, **more)


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        for option in reversed(options):
            option(command)
        return command

    return add


config = value("-c --config", "FILE", "A YAML config file.", type=PATH)
metric = value("--metric", "NAME:min|max", "The score to rank by.", multiple=True)
settle = value("--settle", "DURATION", "How long a save must be quiet to count as ended.")
status_file = value("--status-file", "FILE", "Where the daemon reports.", type=PATH)
ray = value("--ray", "ADDRESS", "Spread large reads over this Ray cluster.")
series = value("--series", "NAME", "The series wanted. Repeat it for other names.", multiple=True)
mirror = value("--mirror", "URL", "The path's mirror: s3://, gs://, az:// or a folder.")
reason = value("--reason", "TEXT", "Shown by `ls` and `why`.")
as_json = flag("--json as_json", "Print JSON.")
best = flag("--best", "Choose the best checkpoint, not the latest.")
allow_fresh_start = flag("--allow-fresh-start", "Go on even though no save is usable.")
policy = together(
    config,
    value("--keep-latest", "N", "Keep the N latest good saves of each series."),
    value("--keep-best", "N", "Keep the N best by --metric."),
    metric,
    value("--min-free", "SIZE|N%", "Prune only to keep this much free."),
    value("--budget", "SIZE", "Prune only to keep the watched paths under this size."),
    settle,
    value("--set assignments", "NAME=VALUE", "Any other setting, such as guard=true.", multiple=True),
)
daemon = together(
    policy,
    value("--rescan", "DURATION", "Time between full scans."),
    value("--drain", "DURATION", "How long to go on verifying after SIGTERM."),
    status_file,
    ray,
    mirror,
)

PRUNING = {
    "keep_latest": "keep.latest",
    "keep_best": "keep.best",
    "min_free": "disk.min_free",
    "budget": "disk.budget",
}
_SETTING_OF = PRUNING | {"metric": "keep.metric", "mirror": "mirror.to"}


def settings_from(
    paths: Sequence[Path], config: Path | None = None, assignments: Sequence[str] = (), **flags: Any
) -> "Settings":
    from ckptd.config.loading import load_settings, parse_assignments

    named = {_SETTING_OF.get(name, name): given for name, given in flags.items() if given not in (None, ())}
    settings = load_settings(
        config, parse_assignments(assignments) | named, paths, uses_mirror="mirror" in flags
    )
    if not settings.watch:
        raise UsageError("nothing to watch; give a PATH, `watch` in a config file, or CKPTD_WATCH")
    return settings


def read_options(path: Path, **flags: Any) -> "tuple[ReadOptions, Reader]":
    return read_options_and_mirror(path, **flags)[:2]


def read_options_and_mirror(path: Path, **flags: Any) -> "tuple[ReadOptions, Reader, MirrorPlace | None]":
    """Return how to read `path`. Loading settings takes a tenth of a second, so only if one is set."""
    from ckptd.cli.output import progress_bar
    from ckptd.engine.reader import Reader
    from ckptd.model.files import ReadOptions

    # NumPy would start a thread on each core, for algebra that ckptd never does.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    is_given = any(flags.values()) or flags.get("mirror") is not None
    if not (is_given or any(name.startswith("CKPTD_") for name in os.environ)):
        return ReadOptions(), Reader(None, progress_bar), None
    settings = settings_from([path], **flags)
    return settings.watch[0].read_options, Reader(settings.ray, progress_bar), settings.watch[0].mirror_place


def open_target(path: Path, **flags: Any) -> "tuple[Target, Reader]":
    from ckptd.commands.target import locate

    options, reader = read_options(path, **flags)
    return locate(path, options), reader


def seconds(name: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None
