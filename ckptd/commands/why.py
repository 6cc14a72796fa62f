"""`ckptd why`: the present plan for a checkpoint or a run, and its past from the journal."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ckptd.catalog.run import Run
from ckptd.commands.preview import Planned, Preview, preview, what_to_inherit
from ckptd.config.loading import load_settings
from ckptd.engine.reader import Reader
from ckptd.errors import UsageError
from ckptd.history.score_sources import score_sources
from ckptd.history.succession import Succession, successors_in
from ckptd.history.wording import describe_succession, next_step, way_back
from ckptd.model.checkpoint import Checkpoint, Location
from ckptd.model.files import ReadOptions
from ckptd.model.findings import DAMAGED, State
from ckptd.model.folder_rules import FolderRules
from ckptd.model.problems import Problem
from ckptd.planner.run_plan import RunPlan
from ckptd.resume.retired import describe_retirement
from ckptd.resume.target import has_state, locate, resolved
from ckptd.store import journal
from ckptd.store.journal import JournalEntry
from ckptd.units import format_count, format_list

_RECENT_EVENTS = 10


class Explanation(NamedTuple):
    """The answer of `ckptd why`. Its fields are those of the JSON."""

    path: Path
    state: str
    plan: str | None = None
    why: str | None = None
    advice: str | None = None
    journal: Sequence[JournalEntry] = ()
    scores: Mapping[str, float | None] = {}
    score_sources: Mapping[str, str] = {}
    rule_files: Mapping[str, Path] = {}  # by setting, the `.ckptd.yaml` that gives it


def explain(typed: Path, config: Path | None) -> Explanation:
    """Say what the plan does with the checkpoint at `typed`, or what became of it."""
    path = resolved(typed)
    target = locate(path, ReadOptions(), deep=False)
    if target.key:
        run = target.runs[0]
        found = _preview_of(run.path, config)
        in_run = found.planned.get(run.path, {})
        if planned := in_run.get(target.key):
            checkpoint = planned.checkpoint
            is_bad = checkpoint.state in (*DAMAGED, State.UNREADABLE) and not checkpoint.rejected
            advice = next_step(checkpoint, path) if is_bad else _advice_if_unverified(in_run.values())
            if checkpoint.suspicions and not is_bad:
                advice = _way_back(run, checkpoint)
            past = [entry for entry in journal.read(run.state) if set(checkpoint.names) & set(entry.names)]
            why = planned.why
            if succession := _succession_of(found.runs[run.path], planned):
                why += f"; {describe_succession(succession)}"
            rules = found.volume.catalog.runs[run.path].rules
            advice = "\n".join(filter(None, [advice, *(_text_of(f.problem) for f in rules.faults)])) or None
            sources = checkpoint.metrics, score_sources(checkpoint), _files_of(rules)
            return Explanation(path, checkpoint.state, planned.plan, why, advice, past, *sources)
    if not target.key and path.is_dir() and (runs := locate(path, ReadOptions()).runs):
        return _explain_run(path, runs, config)
    if path.exists():
        return Explanation(path, "not a save", "keep", "ckptd deletes only what it recognises as a save")
    return _explain_absent(path)


def _succession_of(run: RunPlan, planned: Planned) -> Succession | None:
    """Return what takes a surplus save's place."""
    series = run.snapshot.as_whole.series_named(planned.checkpoint.candidate.name.series)
    answer = successors_in(series).get(planned.checkpoint.key) if series and planned.plan != "keep" else None
    return answer if isinstance(answer, Succession) else None


def _explain_run(path: Path, runs: Sequence[Run], config: Path | None) -> Explanation:
    if not all(
        one.snapshot().launch.is_same_training(other.snapshot().launch) for one, other in pairwise(runs)
    ):
        raise UsageError(
            f"{path} holds {len(runs)} runs; name one, or see them all with `ckptd ls --summary`"
        )
    run, lines = max(runs, key=_last_written), []
    past = journal.read(run.state)[-_RECENT_EVENTS:]
    if retirement := run.snapshot().retirement:
        lines.append(describe_retirement(run.path, retirement))
    found = _preview_of(run.path, config)
    every = found.planned.get(run.path, {}).values()
    for plan in ("keep", "surplus", "delete"):
        by_reason = defaultdict(list)
        for planned in (item for item in every if item.plan == plan):
            by_reason[planned.why].append(planned.checkpoint.path)
        lines += [f"{plan} {format_list(names, 3)}: {why}" for why, names in by_reason.items()]
    problems = [problem for problem in found.report.problems if Path(problem.path).is_relative_to(run.path)]
    rules = found.volume.catalog.runs[run.path].rules
    advice = list(map(_text_of, dict.fromkeys([*(fault.problem for fault in rules.faults), *problems])))
    advice += filter(None, [_advice_if_unverified(every)])
    state = "retired run" if retirement else f"a run with {format_count(len(every), 'save')}"
    texts = "\n".join(lines) or None, "\n".join(advice) or None
    return Explanation(run.path, state, None, *texts, past, rule_files=_files_of(rules))


def _text_of(problem: Problem) -> str:
    return f"{problem.code}: {problem.message}. Fix: {problem.fix}"


def _files_of(rules: FolderRules) -> dict[str, Path]:
    return {name: rule.file for name, rule in rules.nearest.items()}


def _preview_of(run: Path, config: Path | None) -> Preview:
    """Plan the run along with the other watched ones, since they share its disk threshold and its metrics."""
    watched = load_settings(config)
    is_watched = any(run.is_relative_to(resolved(entry.path)) for entry in watched.watch)
    if is_watched:
        found = preview(watched, Reader(), True, what_to_inherit(watched, bool(config)))
        if run in found.planned:
            return found
    alone = load_settings(config, paths=[run], uses_mirror=False)
    return preview(alone, Reader(), True, what_to_inherit(alone, bool(config)))


def _last_written(run: Run) -> float:
    return max((save.written for save in run.snapshot().checkpoints.values()), default=0.0)


def _way_back(run: Run, checkpoint: Checkpoint) -> str | None:
    snapshot = Reader().probe(run)
    series = snapshot.series_named(checkpoint.candidate.name.series)
    return (
        way_back(checkpoint.suspicions[0], series, run.path, snapshot.has_several_series) if series else None
    )


def _advice_if_unverified(in_run: Iterable[Planned]) -> str | None:
    if any(planned.plan == "keep" and planned.checkpoint.state is State.UNVERIFIED for planned in in_run):
        return "saves of this run are not verified yet, so the plan may change; `ckptd ls` verifies them"
    return None


def _explain_absent(path: Path) -> Explanation:
    folder = next((folder for folder in path.parents[:3] if has_state(folder)), None)
    runs = locate(folder, ReadOptions(), deep=False).runs if folder else []
    if not runs:
        raise UsageError(f"{path} does not exist, and ckptd has no record of its run")
    run = runs[0]
    name = path.relative_to(run.path).parts[0]
    past = [entry for entry in journal.read(run.state) if name in entry.names]
    for save in run.snapshot().checkpoints.values():
        if save.location is Location.QUARANTINE and name in save.names:
            advice = f"it is in {save.full_path}; `ckptd repair --undo` moves it back"
            return Explanation(path, "in quarantine", advice=advice, journal=past)
    if any(name in trashed.names for trashed in run.snapshot().trash):
        advice = f"it is in the trash; `ckptd undelete {shlex.quote(str(run.path / name))}` brings it back"
        why = next((entry.reason for entry in reversed(past) if entry.event == "deleted"), None)
        return Explanation(path, "deleted", why=why, advice=advice, journal=past)
    for save in run.snapshot().checkpoints.values():
        if save.location is Location.GUARD and name in save.names and save.may_be_usable:
            advice = f"the run no longer has it, but its guard copy is {save.full_path}"
            return Explanation(path, "gone", advice=advice, journal=past)
    own = [entry for entry in past if entry.event not in ("deleted-copy", "deleted-in-mirror", "mirrored")]
    if own and own[-1].event == "deleted":
        return Explanation(path, "deleted", why=own[-1].reason, journal=past)
    members = (member.name for manifest in run.cache.manifests.values() for member in manifest.members)
    if not past and all(member.partition("/")[0] != name for member in members):
        raise UsageError(f"{path} does not exist, and the journal of its run does not name it")
    return Explanation(
        path,
        "gone",
        advice="ckptd did not delete it from the run; the trainer's own rotation may have",
        journal=past,
    )
