"""The flags that several commands share, and how they become settings."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ckptd.errors import UsageError
from ckptd.units import parse_duration

if TYPE_CHECKING:
    from ckptd.client.reader import Reader
    from ckptd.config.settings import Settings
    from ckptd.model import View


def _text(flag: str, metavar: str, meaning: str) -> Any:
    return Option(flag, metavar=metavar, help=meaning, show_default=False)


Config = Annotated[
    Path | None, Option("--config", "-c", metavar="FILE", help="A YAML config file.", show_default=False)
]
KeepLatest = Annotated[
    str | None, _text("--keep-latest", "N", "Keep the N latest good saves of each series.")
]
KeepBest = Annotated[str | None, _text("--keep-best", "N", "Keep the N best by --metric.")]
Metric = Annotated[list[str] | None, _text("--metric", "NAME:min|max", "The score to rank by.")]
MinFree = Annotated[str | None, _text("--min-free", "SIZE|N%", "Prune only to keep this much free.")]
Budget = Annotated[
    str | None, _text("--budget", "SIZE", "Prune only to keep the watched paths under this size.")
]
Settle = Annotated[
    str | None, _text("--settle", "DURATION", "How long a save must be quiet to count as ended.")
]
Rescan = Annotated[str | None, _text("--rescan", "DURATION", "Time between full scans.")]
Drain = Annotated[str | None, _text("--drain", "DURATION", "How long to go on verifying after SIGTERM.")]
StatusFile = Annotated[Path | None, _text("--status-file", "FILE", "Where the daemon reports.")]
Ray = Annotated[str | None, _text("--ray", "ADDRESS", "Spread large reads over this Ray cluster.")]
Set = Annotated[list[str] | None, _text("--set", "NAME=VALUE", "Any other setting, such as guard=true.")]
Series = Annotated[
    list[str] | None, _text("--series", "NAME", "The series wanted. Repeat it for other names.")
]
Reason = Annotated[str | None, _text("--reason", "TEXT", "Shown by `ls` and `why`.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Best = Annotated[bool, Option("--best", help="Choose the best checkpoint, not the latest.")]
FreshStart = Annotated[bool, Option("--allow-fresh-start", help="Go on even though no save is usable.")]

_SETTING_OF = {
    "keep_latest": "keep.latest",
    "keep_best": "keep.best",
    "metric": "keep.metric",
    "min_free": "disk.min_free",
    "budget": "disk.budget",
}


def settings_from(
    paths: Sequence[Path], config: Path | None, assignments: list[str] | None, **flags: Any
) -> "Settings":
    from ckptd.config.loading import load_settings, parse_assignments

    named = {
        _SETTING_OF.get(name, name): value
        for name, value in flags.items()
        if value is not None and value != []
    }
    settings = load_settings(config, parse_assignments(assignments or ()) | named, paths)
    if not settings.watch:
        raise UsageError("nothing to watch; give a PATH, `watch` in a config file, or CKPTD_WATCH")
    return settings


def way_of_reading(path: Path, config: Path | None = None, **flags: Any) -> "tuple[View, Reader]":
    """Loading settings takes a tenth of a second, so it is skipped where none is given."""
    from ckptd.cli.output import meter
    from ckptd.client.reader import Reader
    from ckptd.model import View

    if not (config or any(flags.values()) or any(name.startswith("CKPTD_") for name in os.environ)):
        return View(), Reader(None, meter)
    settings = settings_from([path], config, None, **flags)
    return settings.watch[0].view, Reader(settings.ray, meter)


def seconds(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None
