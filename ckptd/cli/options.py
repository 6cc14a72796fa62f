"""The flags that several commands share, and how they become settings."""

import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ckptd.errors import UsageError
from ckptd.units import parse_duration

if TYPE_CHECKING:
    from ckptd.config.settings import Settings
    from ckptd.engine.reader import Reader
    from ckptd.model.files import ReadOptions
    from ckptd.model.mirror import MirrorPlace
    from ckptd.resume.target import Target

Command = TypeVar("Command", bound=Callable[..., Any])


class _NonEmptyPath(click.Path):
    """Refuses an empty path, so that an unset shell variable cannot stand for the current folder."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not os.fspath(value):
            self.fail("the path is empty", param, ctx)
        return Path(value)


PATH = _NonEmptyPath()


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
assignments = value(
    "--set assignments", "NAME=VALUE", "Any other setting, such as export=none.", multiple=True
)
settle = value("--settle", "DURATION", "How long a save must be unchanged to count as finished.")
status_file = value("--status-file", "FILE", "The file to which the daemon writes its status.", type=PATH)
ray = value("--ray", "ADDRESS", "Spread large reads over this Ray cluster.")
series = value(
    "--series", "NAME", "Use this series of saves. Repeat it to allow several names.", multiple=True
)
mirror = value(
    "--mirror",
    "URL",
    "The path's mirror: s3://, gs://, az:// or a folder.",
    shell_complete=PATH.shell_complete,
)
reason = value("--reason", "TEXT", "Your reason, which `ls` and `why` will show.")
as_json = flag("--json as_json", "Print JSON.")
best = flag("--best", "Choose the best save, not the latest.")
key = value("--key", "KEY", "Which weights to use, if a save holds several sets.")
every_layer = flag("--every-layer", "Give each tensor a row of its own.")
across_runs = flag("--across-runs", "With --best, choose among all the runs under the path.")
allow_fresh_start = flag("--allow-fresh-start", "Let training start from scratch if no save is usable.")
policy = together(
    config,
    value("--keep-latest", "N", "Keep the N latest good saves of each series."),
    value("--keep-best", "N", "Keep the N best saves by --metric."),
    metric,
    value("--min-free", "SIZE|N%", "Delete only as much as it takes to keep this much free."),
    value("--budget", "SIZE", "Delete only as much as it takes to stay under this size."),
    settle,
    assignments,
)
daemon = together(
    policy,
    value("--rescan", "DURATION", "Time between full scans."),
    value("--drain", "DURATION", "How long to go on verifying and uploading after SIGTERM."),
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
    paths: Sequence[Path],
    config: Path | None = None,
    assignments: Sequence[str] = (),
    fixed: Mapping[str, object] = {},
    must_watch: bool = True,
    needs_mirror: bool = True,
    **flags: Any,
) -> "Settings":
    """Load the settings for a command. `fixed` has those that the command sets itself."""
    from ckptd.config.loading import load_settings, parse_assignments

    named = {_SETTING_OF.get(name, name): given for name, given in flags.items() if given not in (None, ())}
    typed = parse_assignments(assignments) | named
    settings = load_settings(
        config, {**typed, **fixed}, paths, uses_mirror="mirror" in flags, needs_mirror=needs_mirror
    )
    for name in sorted(typed.keys() - {"mirror", "mirror.to"}):
        for entry in settings.watch:
            if hasattr(entry, name.partition(".")[0]) and _value_of(entry, name) != _value_of(settings, name):
                _warn_once(f"the watch entry for {entry.path} sets {name} itself, which overrides the flag")
    if must_watch and not settings.watch:
        raise UsageError("nothing to watch; give a PATH, `watch` in a config file, or CKPTD_WATCH")
    return settings


def _value_of(section: object, dotted: str) -> object:
    return functools.reduce(lambda value, name: getattr(value, name, None), dotted.split("."), section)


_warn_once = functools.cache(logging.getLogger("ckptd").warning)


def read_options(path: Path, **flags: Any) -> "tuple[ReadOptions, Reader]":
    return read_options_and_mirror(path, **flags)[:2]


def read_options_and_mirror(path: Path, **flags: Any) -> "tuple[ReadOptions, Reader, MirrorPlace | None]":
    """Return how to read `path`. Loading settings takes a tenth of a second, so only if one is set."""
    from ckptd.cli.progress import progress_bar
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
    from ckptd.resume.target import locate_save

    options, reader = read_options(path, **flags)
    return locate_save(path, options), reader


def seconds(name: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None
