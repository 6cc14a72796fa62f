"""What the daemon would do, worked out by the daemon's own planner and left undone."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from ckptd.client.reader import Reader
from ckptd.config.settings import Settings
from ckptd.daemon.volume import Volume
from ckptd.daemon.ward import Ward
from ckptd.history.wording import describe_findings
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.retention.keep_set import why_surplus
from ckptd.store.deletion import pause_file


@dataclass(frozen=True)
class Planned:
    checkpoint: Checkpoint
    plan: Literal["keep", "surplus", "delete"]
    keep: tuple[str, ...]
    why: str


@dataclass(frozen=True)
class RunPreview:
    ward: Ward
    planned: dict[str, Planned]


def preview(settings: Settings, reader: Reader, quick: bool) -> tuple[Volume, list[RunPreview]]:
    volume = Volume(settings.watch, settings, preview=True)
    volume.look()
    for ward in volume.wards.values():
        (reader.probe if quick else reader.complete)(ward.run)
    volume.plan()
    volume.take_stock()
    doomed = volume.doomed()
    previews = []
    for path, ward in sorted(volume.wards.items()):
        indexed = {} if ward.policy.keep.prunes else _indexed_reasons(ward)
        planned = {
            key: _planned(ward, each, indexed, (path, key) in doomed)
            for key, each in ward.checkpoints.items()
        }
        previews += [RunPreview(ward, planned)] if planned else []
    return volume, previews


def _planned(
    ward: Ward, checkpoint: Checkpoint, indexed: dict[tuple[str, float], list[str]], is_doomed: bool
) -> Planned:
    own = ward.reasons[checkpoint.key]
    daemons = indexed.get((checkpoint.path, round(checkpoint.written, 3)))
    reasons = (
        own if daemons is None else [*daemons, *(each for each in checkpoint.holds if each not in daemons)]
    )
    notes = [
        each
        for each in (
            describe_findings(checkpoint),
            "in quarantine" if checkpoint.location is Location.QUARANTINE else "",
        )
        if each
    ]
    if reasons:
        return Planned(checkpoint, "keep", tuple(reasons), "; ".join([*notes, *reasons]))
    why = "; ".join([*notes, why_surplus(checkpoint, ward.policy.keep)])
    if is_doomed:
        return Planned(checkpoint, "delete", (), why)
    is_paused = pause_file(ward.run.path) or ward.policy.prune == "never"
    until = "pruning is off" if is_paused else "stays until room is needed" if daemons is None else ""
    return Planned(checkpoint, "surplus", (), "; ".join(filter(None, [why, until])))


def _indexed_reasons(ward: Ward) -> dict[tuple[str, float], list[str]]:
    """Given no rules of its own, a listing shows those by which the daemon last planned."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        entries = json.loads(ward.run.state.index.read_bytes())["checkpoints"]
        return {(entry["path"], entry["written"]): list(map(str, entry["keep"])) for entry in entries}
    return {}
