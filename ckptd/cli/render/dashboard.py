"""How `status` shows the status file."""

import os
import re
import time
from typing import Any

from ckptd.cli.render.problems import grouped_problem_lines
from ckptd.cli.render.tables import state_word, styled, table_lines, wrapped
from ckptd.model.problems import Problem
from ckptd.store.status_file import StatusSnapshot
from ckptd.units import format_duration, format_nodes, format_score, format_size

# These folders say nothing of which run they belong to.
_SAVES_FOLDER = re.compile(r"(?<=.)(/(lightning_logs|version_\d+|checkpoints?|ckpts?))+$")


def dashboard(seen: StatusSnapshot) -> list[str]:
    status = seen.document
    daemon, host = status["daemon"], status["host"]
    state = "dead" if seen.why_dead and status["state"] != "stopped" else status["state"]
    uptime = format_duration(max(0, status["updated"] - daemon["started"]))
    memory = [f"RAM {format_size(host['memory_available'])} free of {format_size(host['memory_total'])}"]
    memory += [
        f"GPU {format_size(gpu['memory_used'])} used of {format_size(gpu['memory_total'])}"
        for gpu in host["gpus"]
    ]
    title = styled(f"ckptd {daemon['version']}", bold=True)
    use = f"up {uptime}, using {format_size(daemon['memory'])}, reported {max(0, seen.age):.0f}s ago"
    lines = [f"{title} {state_word(state)}  {use}", *wrapped(f"{host['name']}: {', '.join(memory)}")]
    if volumes := status["volumes"]:
        lines += ["", *_volumes(volumes)]
    if problems := [Problem(p["code"], p["path"], p["message"], p["fix"]) for p in status["problems"]]:
        lines += ["", *grouped_problem_lines(problems, [run["path"] for run in status["runs"]])]
    if status["runs"]:
        lines += ["", *_runs(status["runs"])]
    return lines


def _volumes(volumes: list[dict[str, Any]]) -> list[str]:
    rows = []
    for volume in volumes:
        free = volume["free"]
        if volume["budget"] is not None:
            free = min(free, volume["budget"] - volume["budget_used"])
        rows.append(
            [
                volume["path"] + (" (paused)" if volume["paused"] else ""),
                format_size(free),
                format_size(volume["reclaimable"])
                + (f" and {format_size(trash)} of trash" if (trash := volume.get("trash_bytes")) else ""),
                format_size(volume["reserved"]) + ("" if volume["next_save_fits"] else " (will not fit)"),
                None if volume["full_in_s"] is None else format_duration(volume["full_in_s"]),
            ]
        )
    return table_lines(["VOLUME~", ">FREE", ">PRUNABLE", ">NEXT SAVES", "FULL IN"], rows)


def _short_names(paths: list[str]) -> dict[str, str]:
    """Return each path without the folders that lie above all of them."""
    above = os.path.commonpath([os.path.dirname(_SAVES_FOLDER.sub("", path)) for path in paths])
    return {path: path if above == os.sep else os.path.relpath(path, above) for path in paths}


def _runs(runs: list[dict[str, Any]]) -> list[str]:
    mirror = ["MIRROR~"] if any(run.get("mirror") for run in runs) else []
    names, rows = _short_names([run["path"] for run in runs]), []

    def last_good(run: dict[str, Any]) -> float:
        return max((series["last_good"] or 0.0 for series in run["series"]), default=0.0)

    for run in sorted(runs, key=last_good, reverse=True):
        name = names[run["path"]] + ("" if run["role"] == "owner" else f" ({run['role']})")
        saves = f"{sum(run['states'].values())}" + (f" ({run['backlog']} unread)" if run["backlog"] else "")
        for index, series in enumerate(run["series"]):
            score = "" if series["best_score"] is None else f" ({format_score(series['best_score'])})"
            rows.append(
                [
                    *(["", "", ""] if index else [name, saves, format_size(run["bytes"])]),
                    series["resume"],
                    series["last_good"] and format_duration(max(1, round(time.time() - series["last_good"]))),
                    series["best"] and series["best"] + score,
                    *("" if index else _lag(run.get("mirror")) for _ in mirror),
                ]
            )
    return table_lines(["RUN~", ">SAVES~", ">SIZE", "RESUME FROM~", ">AGE", "BEST~", *mirror], rows)


def _lag(mirror: dict[str, Any] | None) -> str | None:
    if not mirror:
        return None
    if nodes := mirror.get("waits_for_nodes"):
        return f"waits for {format_nodes(nodes)}"
    if mirror["current"] or not mirror["listed"]:
        return "current" if mirror["current"] else "unknown"
    if mirror["behind_steps"]:
        return f"{mirror['behind_steps']} steps behind"
    return f"{format_size(mirror['waiting_bytes'])} to send" if mirror["waiting"] else "behind"
