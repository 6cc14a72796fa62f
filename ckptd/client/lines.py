"""Which series of which runs a question is about, in the order in which to try them."""

import re
from collections.abc import Sequence
from pathlib import Path

from ckptd.client.finding import Target
from ckptd.client.reader import Reader
from ckptd.errors import UsageError
from ckptd.history.changes import written_at
from ckptd.history.selection import main_series
from ckptd.layouts.names import parse_name
from ckptd.survey.run import Run

Line = tuple[Run, str]

_VERSION = re.compile(r"(.*/version_)(\d+)(/.*)?", re.DOTALL)
_MOST_LISTED = 20


def lines_of(found: Target, names: Sequence[str], reader: Reader) -> list[Line]:
    if found.key:
        run, key = found.the_save()
        return [(run, run.candidates[key].name.series)]
    if names:
        return _by_name(found, names)
    own = found.tree.runs.get(found.path)
    if own:
        reader.probe(own)
    runs = [own] if own and own.series else found.runs
    if are_versions([run.path for run in runs]):
        return [
            line
            for run in sorted(runs, key=_version_of, reverse=True)
            for line in _only(found, [run], reader)
        ]
    return _only(found, runs, reader)


def _only(found: Target, runs: list[Run], reader: Reader) -> list[Line]:
    if len(runs) <= _MOST_LISTED:
        for run in runs:
            reader.probe(run)
    every = [(run, series) for run in runs for series in run.series]
    main = main_series([series for _, series in every])
    lines = [(run, series.name) for run, series in every if any(series is each for each in main)]
    if len(lines) > 1:
        shown = lines[:_MOST_LISTED]
        if len({name for _, name in lines}) == 1:
            listed = "".join(f"\n  {run.path}" for run, _ in shown)
            raise UsageError(f"{found.path} holds {len(lines)} runs; name one:{listed}")
        listed = "".join(f"\n  {run.path}  (--series {name})" for run, name in shown)
        raise UsageError(
            f"{found.path} holds {len(lines)} series; name one run, or choose with --series:{listed}"
        )
    return lines


def are_versions(runs: Sequence[Path]) -> bool:
    """Each launch of a Lightning script opens a new `version_N`, so these are one run."""
    shapes = {match and (match[1], match[3]) for match in (_VERSION.fullmatch(str(path)) for path in runs)}
    return len(shapes) == 1 and None not in shapes


def _version_of(run: Run) -> int:
    return int(_VERSION.sub(r"\2", str(run.path)))


def _by_name(found: Target, names: Sequence[str]) -> list[Line]:
    wanted = {_plain(name) for name in names}
    wanted |= {
        _plain(parsed.name.series) for name in names if (parsed := parse_name(f"{name}_step_1.pt", False))
    }
    ranked = []
    for run in found.runs:
        times: dict[str, float] = {}
        for key, candidate in run.candidates.items():
            name = candidate.name.series
            times[name] = max(times.get(name, 0.0), written_at(run.memory.manifests[key]))
        for item in run.memory.records.quarantined:
            times.setdefault(item.record.manifest.series, item.checkpoint.written)
        exact = [name for name in times if _plain(name) in wanted]
        endings = tuple(f"_{name}" for name in wanted)
        ranked += [
            (times[name], run, name) for name in exact or times if exact or _plain(name).endswith(endings)
        ]
    return [
        (run, name) for _, run, name in sorted(ranked, key=lambda each: (each[0], each[1].path), reverse=True)
    ]


def _plain(name: str) -> str:
    return re.sub(r"[-_. ]+", "_", name.strip().lower())
