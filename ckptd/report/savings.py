"""What some usual rules, and `retire`, would free for each owner. The daemon's own planner decides."""

import json
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ckptd.catalog.pointers import named_part
from ckptd.commands.preview import Preview
from ckptd.commands.retire_plan import links_beside, metrics_for_the_best, plan_retirement
from ckptd.config.loading import load_settings, parse_assignments
from ckptd.config.settings import Watch
from ckptd.errors import CkptdError, UsageError
from ckptd.model.checkpoint import Checkpoint
from ckptd.model.scores import Metric
from ckptd.model.structs import replace
from ckptd.planner.run_plan import RunPlan, surplus_on_disk
from ckptd.report.contents import OwnerSaving, RunRow, Saving
from ckptd.report.shell import command_line, covering
from ckptd.resume.retired import DEFAULT_IDLE
from ckptd.retention.space import Amount, Surplus, plan_space
from ckptd.rights import owner_of
from ckptd.units import parse_duration

# Only these bear on what is deleted. Others, such as a hook, may hold a secret that a page must not show.
_CARRIED = ("archive", "guard", "ignore", "layouts", "prune_untested", "scores", "settle", "trash")


class _Rule(NamedTuple):
    name: str
    meaning: str
    latest: int
    best: int


_RULES = (
    _Rule("latest 3 and best", "Keep the three latest saves of each run, and its best.", 3, 1),
    _Rule("latest and best", "Keep the latest save of each run, and its best.", 1, 1),
    _Rule("latest 3", "Keep the three latest saves of each run, whatever the scores.", 3, 0),
)
_RETIRE = (
    "Export the newest and best weights of each run that has been still for a day, and delete its saves."
)


class Typed(Struct, frozen=True):
    """What the report was given, and the commands that it offers need too."""

    config: Path | None = None
    assignments: Sequence[str] = ()
    metrics: Sequence[str] = ()

    @property
    def carried(self) -> list[str]:
        return [
            assignment
            for assignment in self.assignments
            if all(name.partition(".")[0] in _CARRIED for name in parse_assignments([assignment]))
        ]

    @property
    def config_flag(self) -> list[object]:
        return ["-c", self.config] if self.config else []


class Savings:
    """Plans each run again with the settings that the offered command would load."""

    def __init__(
        self, preview: Preview, rows: Sequence[RunRow], roots: Collection[Path], typed: Typed
    ) -> None:
        self._preview, self._roots, self._typed = preview, roots, typed
        self._rows = [row for row in rows if row.path in preview.plan.runs]
        self._paused = {path for disk in preview.plan.snapshot.disks for path in disk.paused}
        self._policy_at = cache(self._load_policy)
        plans = [preview.runs[row.path] for row in self._rows]
        # A daemon's `ignore` or layouts, say, which its runs remember and a new command would lack.
        self.left_out = {plan.snapshot.path for plan in plans if not self._is_read_alike(plan)}
        self.linked_from_afar = {plan.snapshot.path for plan in plans if self._has_a_link_out_of_reach(plan)}

    def of_rules(self) -> Iterator[Saving]:
        groups = self._by_owner(lambda row: row.path not in self.left_out)
        for rule in _RULES:
            owners = (self._of_rule(rule, owner, *group) for owner, group in groups.items())
            yield _saving(rule.name, rule.meaning, owners)

    def of_retiring(self, modified: Mapping[Path, float], now: float) -> Saving:
        """`modified` has the time of each run's newest file."""
        catalog, still_since = self._preview.volume.catalog, now - parse_duration(DEFAULT_IDLE)
        still = [
            row.path
            for row in self._rows
            if row.state not in ("live", "retired") and modified.get(row.path, now) < still_since
        ]
        links, freed = links_beside(still), {}
        for path in (path for path in still if self._preview.runs[path].snapshot.has_saves):
            try:
                plan = plan_retirement(
                    catalog.runs[path], self._preview.runs[path], Path(), links, True, may_compare=False
                )
            except CkptdError:
                continue
            sizes = [save.description.export_bytes for save in plan.exports]
            if None not in sizes:
                caches = sum(
                    export.bytes
                    for export in plan.run.snapshot().exports.values()
                    if export.folder in plan.caches
                )
                freed[path] = _bytes_freed_by(plan.deletions) + caches - sum(filter(None, sizes))
        flags = [*self._typed.config_flag, *_metric_flags(self._typed.metrics), "-o", "retired-weights"]
        owners = (
            OwnerSaving(
                owner,
                len(plans),
                sum(freed[plan.snapshot.path] for plan in plans),
                command_line(["ckptd", "retire", *folders, *flags, *self._set_flags(folders, plans)]),
            )
            for owner, (folders, plans) in self._by_owner(lambda row: freed.get(row.path, 0) > 0).items()
        )
        return _saving("retire", _RETIRE, owners)

    def _by_owner(self, is_wanted: Callable[[RunRow], bool]) -> dict[str, tuple[list[Path], list[RunPlan]]]:
        """Return, by owner, the folders to name in a command and the runs that they hold."""
        chosen, groups = defaultdict(set), {}
        for row in filter(is_wanted, self._rows):
            if row.path not in self.linked_from_afar:
                chosen[row.owner].add(row.path)
        every = {row.path for row in self._rows}
        for owner, paths in chosen.items():
            if folders := covering(paths, every - paths, self._roots):
                named = set(folders)
                covered = (path for path in sorted(paths) if not named.isdisjoint((path, *path.parents)))
                groups[owner] = folders, [self._preview.runs[path] for path in covered]
        return groups

    def _of_rule(self, rule: _Rule, owner: str, folders: list[Path], plans: list[RunPlan]) -> OwnerSaving:
        metrics = tuple(self._typed.metrics or self._metrics_to_name(plans)) if rule.best else ()
        policies = {plan.run.root: self._policy_at(plan.run.root) for plan in plans}.values()
        waits = any(policy.disk.has_threshold and policy.prune == "when-needed" for policy in policies)
        sizes = []
        for plan in (plan for plan in plans if plan.snapshot.path not in self._paused):
            policy = self._with_files(self._policy_at(plan.run.root, rule, metrics), plan)
            sizes.append(_bytes_freed_by(surplus_on_disk(replace(plan.run, policy=policy), plan.planned_at)))
        words = ["ckptd", "run", "--once", "--dry-run", *folders, *self._typed.config_flag]
        words += ["--keep-latest", rule.latest, "--keep-best", rule.best, *_metric_flags(metrics)]
        # New exports would take some of the room that it frees.
        words += self._set_flags(folders, plans, "export=none", *["prune=always"] * waits)
        return OwnerSaving(owner, sum(map(bool, sizes)), sum(sizes), command_line(words))

    def _load_policy(self, root: Path, rule: _Rule | None = None, metrics: tuple[str, ...] = ()) -> Watch:
        flags = parse_assignments(self._typed.carried)
        if rule:
            flags |= {"keep.latest": rule.latest, "keep.best": rule.best, "keep.metric": metrics or None}
        return load_settings(self._typed.config, flags, [root], uses_mirror=False).watch[0]

    def _with_files(self, policy: Watch, plan: RunPlan) -> Watch:
        return policy.with_folder_rules(self._preview.volume.catalog.runs[plan.snapshot.path].rules)

    def _is_read_alike(self, plan: RunPlan) -> bool:
        new, old = self._with_files(self._policy_at(plan.run.root), plan).read_options, plan.snapshot.options
        return (new.ignore, new.layouts, new.scores) == (old.ignore, old.layouts, old.scores)

    def _has_a_link_out_of_reach(self, plan: RunPlan) -> bool:
        """Whether a link lies under another watched path, or is closed to the run's owner."""
        top = self._policy_at(plan.run.root).rules_from or plan.run.root
        owner = owner_of(plan.snapshot.path)
        return any(not link.is_relative_to(top) or _is_closed(link, owner) for link in _links_to(plan))

    def _metrics_to_name(self, plans: Sequence[RunPlan]) -> list[str]:
        """Return none if each run has a metric anyway, and else all, since a flag hides a trainer's own."""
        wanted: set[Metric] = set()
        is_needed = False
        for plan in plans:
            if (policy := self._policy_at(plan.run.root)).keep.metric:
                return []
            for series in () if self._with_files(policy, plan).keep.metric else plan.snapshot.series:
                try:
                    metrics = metrics_for_the_best(series, plan.snapshot.options.metrics)
                except UsageError:
                    continue
                own = {save.description.own_metric for save in series.checkpoints}
                is_needed |= not own.issuperset(metrics)
                wanted.update(metrics)
        return sorted(map(str, wanted)) if is_needed else []

    def _set_flags(self, folders: Sequence[Path], plans: Sequence[RunPlan], *more: str) -> list[str]:
        assignments = [*self._typed.carried, *more, *self._watch_above(folders, plans)]
        return [word for assignment in assignments for word in ("--set", assignment)]

    def _watch_above(self, folders: Sequence[Path], plans: Sequence[RunPlan]) -> list[str]:
        """Return a setting that makes the command read the rule files and links outside its folders."""
        runs, named = self._preview.volume.catalog.runs, set(folders)
        roots = set()
        for plan in (plan for plan in plans if not self._policy_at(plan.run.root).rules_from):
            files = (*(rule.file for rule in runs[plan.snapshot.path].rules.rules), *_links_to(plan))
            if any(named.isdisjoint(file.parents) for file in files):
                roots.add(plan.snapshot.options.rules_from or str(plan.run.root))
        return [f"watch={json.dumps(sorted(roots), ensure_ascii=False)}"] if roots else []


def _links_to(plan: RunPlan) -> Iterator[Path]:
    """Yield the links and pointer files that name any of a run's saves."""
    for save in plan.snapshot.checkpoints.values():
        for pointer in filter(None, (reason.pointer for reason in save.protections)):
            yield Path(os.path.normpath(plan.snapshot.path / pointer))


def _is_closed(link: Path, user: int) -> bool:
    """Whether a link or a pointer file is private, and another user's."""
    try:
        info = os.lstat(named_part(link))
    except OSError:
        return True
    return info.st_uid != user and not info.st_mode & stat.S_IROTH


def _metric_flags(metrics: Iterable[str]) -> list[str]:
    return [f"--metric={metric}" for metric in metrics]


def _bytes_freed_by(saves: Iterable[Checkpoint]) -> int:
    """Count a file with several names only if all of them go."""
    deletions = plan_space([Surplus(save, waits_for_need=False) for save in saves], Amount()).deletions
    return sum(deletion.frees for deletion in deletions)


def _saving(name: str, meaning: str, owners: Iterable[OwnerSaving]) -> Saving:
    gaining = sorted((owner for owner in owners if owner.bytes), key=lambda owner: (-owner.bytes, owner.name))
    return Saving(name, meaning, sum(owner.bytes for owner in gaining), tuple(gaining))
