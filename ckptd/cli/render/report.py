"""How `report` fits on one screen."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence

from ckptd.cli.render.problems import grouped_problem_lines
from ckptd.cli.render.tables import styled, table_lines, wrapped
from ckptd.report.contents import Contents, OwnerUse, RunRow, Saving, VolumeUse
from ckptd.units import format_count, format_duration, format_list, format_size

_MOST_OWNERS = 8
_MOST_KINDS = 3
_LONGEST_COMMAND = 400


def report_lines(report: Contents) -> Iterator[str]:
    for volume in report.volumes:
        yield from (*wrapped(_volume(volume)), *_owners(volume.owners), "")
    if any(saving.bytes for saving in report.savings):
        yield from (*_savings(report.savings), "")
    elif report.runs:
        yield from ("none of the usual rules would free anything", "")
    yield from wrapped(_runs(report.runs))
    if stopped := [run.path for run in report.runs if run.state == "stopped"]:
        above = os.path.commonpath([path.parent for path in stopped])
        yield from wrapped(
            f"stopped, below {above}: {format_list([os.path.relpath(p, above) for p in stopped], 4)}"
        )
    codes = list(dict.fromkeys(problem.code for problem in report.problems))
    urgent = [problem for problem in report.problems if problem.code in codes[:_MOST_KINDS]]
    yield from grouped_problem_lines(urgent, [str(run.path) for run in report.runs], examples=1)
    if rest := Counter(problem.code for problem in report.problems if problem.code in codes[_MOST_KINDS:]):
        yield from wrapped(f"less urgent: {', '.join(f'{count} {code}' for code, count in rest.items())}")
    if report.runs or report.notes:
        yield ""
    for note in report.notes:
        yield from wrapped(note)
    if report.runs:
        yield from wrapped("For every run, problem and command, add -o report.html or --json.")


def _volume(volume: VolumeUse) -> str:
    if not volume.total:
        return f"{volume.path}: its filesystem does not say how full it is"
    full = f"{1 - volume.free / volume.total:.0%} full"
    if volume.full_in_s is not None:
        full += f", filling up in {format_duration(volume.full_in_s)}"
    free = f"{format_size(volume.free)} free of {format_size(volume.total)}"
    return f"{volume.path}: {free} ({full}); {format_size(volume.elsewhere_bytes)} used elsewhere"


def _owners(owners: Sequence[OwnerUse]) -> list[str]:
    def row(name: str, uses: Sequence[OwnerUse]) -> list[object]:
        sizes = ((u.bytes, u.kept_bytes, u.surplus_bytes, u.ckptd_bytes, u.other_bytes) for u in uses)
        return [
            name,
            sum(use.runs for use in uses),
            *(_size(sum(column)) for column in zip(*sizes, strict=True)),
        ]

    shown = [owner for owner in owners if owner.is_worth_a_row]
    rows = [row(owner.name, [owner]) for owner in shown[:_MOST_OWNERS]]
    if rest := shown[_MOST_OWNERS:]:
        rows.append(row(f"{len(rest)} more", rest))
    if shown[1:]:
        rows.append(row("all", owners))
    return table_lines(["OWNER", ">RUNS", ">TOTAL", ">KEPT", ">SURPLUS", ">CKPTD'S", ">OTHER DATA"], rows)


def _savings(savings: Sequence[Saving]) -> Iterator[str]:
    sizes = [{owner.name: owner.bytes for owner in saving.owners} for saving in savings]
    names = sorted(set().union(*sizes), key=lambda name: (-max(found.get(name, 0) for found in sizes), name))
    rows = [[name, *(_size(found.get(name, 0)) for found in sizes)] for name in names[:_MOST_OWNERS]]
    if names[1:]:
        rows.append(["all", *(_size(saving.bytes) for saving in savings)])
    yield from table_lines(["WOULD FREE", *(f">{saving.name.upper()}" for saving in savings)], rows)
    offers = ((saving, owner) for saving in savings for owner in saving.owners[:1])
    for saving, owner in [offer for offer in offers if len(offer[1].command) <= _LONGEST_COMMAND][:1]:
        yield from wrapped(f'to see the plan for {owner.name} under "{saving.name}":')
        yield f"  {styled(owner.command, bold=True)}"  # never wrapped, so that it can be copied


def _size(size: int) -> str | None:
    return format_size(size) if size else None


def _runs(runs: Sequence[RunRow]) -> str:
    if not runs:
        return "no saves"
    states = ", ".join(
        f"{count} {state}" for state, count in Counter(run.state for run in runs).most_common()
    )
    troubled = sum(bool(run.problems) for run in runs)
    return f"{format_count(len(runs), 'run')}: {states}; {troubled or 'none'} in trouble"
