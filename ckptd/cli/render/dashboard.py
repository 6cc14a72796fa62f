"""How `status` shows the status file."""

import os
import time
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ckptd.cli.render.tables import problem_lines, table, text, word
from ckptd.store.status_file import StatusSnapshot
from ckptd.units import format_duration, format_size


def dashboard(seen: StatusSnapshot) -> Group:
    status = seen.document
    daemon, host = status["daemon"], status["host"]
    state = "dead" if seen.why_dead and status["state"] != "stopped" else status["state"]
    uptime = format_duration(max(0, status["updated"] - daemon["started"]))
    memory = [f"RAM {format_size(host['memory_available'])} free of {format_size(host['memory_total'])}"]
    memory += [
        f"GPU {format_size(gpu['memory_used'])} used of {format_size(gpu['memory_total'])}"
        for gpu in host["gpus"]
    ]
    parts: list[RenderableType] = [
        Text.assemble(
            text(f"ckptd {daemon['version']} ", "bold"),
            word(state),
            text(f"  up {uptime}, {format_size(daemon['memory'])}, reported {max(0, seen.age):.0f}s ago"),
        ),
        text(f"{host['name']}: {', '.join(memory)}", "dim"),
    ]
    # Problems first: a live view shows only what fits on the screen.
    problems = [problem_lines(p["code"], p["path"], p["message"], p["fix"]) for p in status["problems"]]
    parts += ["", *problems] if problems else []
    parts += ["", _volumes(status["volumes"])] if status["volumes"] else []
    parts += (
        ["", _runs(status["runs"], [each["path"] for each in status["volumes"]])] if status["runs"] else []
    )
    return Group(*parts)


def _volumes(volumes: list[dict[str, Any]]) -> Table:
    shown = table("VOLUME~", ">FREE", ">SURPLUS", ">NEXT SAVES", "FULL IN")
    for volume in volumes:
        free = min(
            volume["free"],
            volume["budget"] - volume["budget_used"] if volume["budget"] is not None else 1 << 63,
        )
        shown.add_row(
            text(volume["path"] + (" (paused)" if volume["paused"] else "")),
            text(format_size(free)),
            text(format_size(volume["reclaimable"])),
            text(
                format_size(volume["reserved"]) + ("" if volume["next_save_fits"] else ", no fit"),
                "" if volume["next_save_fits"] else "red",
            ),
            text(None if volume["full_in_s"] is None else format_duration(volume["full_in_s"])),
        )
    return shown


def _runs(runs: list[dict[str, Any]], roots: list[str]) -> Table:
    mirror = ["MIRROR~"] if any(run.get("mirror") for run in runs) else []
    shown = table("RUN~", ">SAVES", ">SIZE", "RESUME~", "BEST~", ">LAST", ">QUEUE", *mirror)
    prefix = os.path.join(roots[0], "") if len(roots) == 1 else ""

    def last_good(run: dict[str, Any]) -> float:
        return max((series["last_good"] or 0.0 for series in run["series"]), default=0.0)

    for run in sorted(runs, key=last_good, reverse=True):
        name = run["path"].removeprefix(prefix) if run["path"] not in roots else os.path.basename(run["path"])
        name += "" if run["role"] == "owner" else f" ({run['role']})"
        totals = [text(sum(run["states"].values())), text(format_size(run["bytes"]))]
        for index, series in enumerate(run["series"]):
            score = "" if series["best_score"] is None else f" ({series['best_score']:.4g})"
            shown.add_row(
                *([text(""), text(""), text("")] if index else [text(name), *totals]),
                text(series["resume"]),
                text(series["best"] and series["best"] + score),
                text(
                    series["last_good"] and format_duration(max(1, round(time.time() - series["last_good"])))
                ),
                text("" if index else run["backlog"]),
                *(text("" if index else _lag(run.get("mirror"))) for _ in mirror),
            )
    return shown


def _lag(mirror: dict[str, Any] | None) -> str | None:
    if not mirror:
        return None
    if mirror["current"] or not mirror["listed"]:
        return "current" if mirror["current"] else "unknown"
    if mirror["behind_steps"]:
        return f"{mirror['behind_steps']} steps behind"
    return f"{format_size(mirror['waiting_bytes'])} to send" if mirror["waiting"] else "behind"
