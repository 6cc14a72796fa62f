"""What a mirror keeps of a run: the same rules and safeguards as on a disk, with the mirror's own `keep`."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ckptd.config.settings import Archive, Watch
from ckptd.history.selection import anchors_of
from ckptd.mirror.plan.compare import in_order
from ckptd.model.checkpoint import Checkpoint, Location, Series
from ckptd.model.files import Naming
from ckptd.model.position import UNKNOWN, Position
from ckptd.model.reasons import Reason, Why
from ckptd.model.structs import replace
from ckptd.retention.keep_set import kept_successors, reasons_to_keep
from ckptd.retention.partners import needed_by_partners
from ckptd.retention.rules import Reasons, add_reasons
from ckptd.retention.safeguards import recorded_best


class MirrorKeepSet(NamedTuple):
    """By key: why each checkpoint stays, and the keys of the anchors that must outlast it if it goes."""

    reasons: dict[str, list[Reason]]
    anchors: dict[str, tuple[str, ...]]


def mirror_policy(policy: Watch, has_shares: bool = False) -> Watch:
    """Return the policy as it holds in the mirror. `metric` and `best` default to the disk's."""
    keep, on_disk = policy.mirror.keep, policy.keep
    best, metrics = keep.best, keep.metric or on_disk.metric
    if keep.prunes and on_disk.best_count:
        if has_shares:  # the disks hold the best save only as shares, so one lost node would lose it
            best = max(best or 0, on_disk.best_count)
            metrics = tuple(dict.fromkeys((*keep.metric, *on_disk.metric)))
        elif best is None:
            best = on_disk.best_count
    keep = keep.model_copy(update={"best": best, "metric": metrics})
    return policy.model_copy(update={"keep": keep, "guard": False, "archive": Archive()})


def keep_in_mirror(
    every: Sequence[Series],
    policy: Watch,
    now: float,
    with_unknown_scores: Collection[str],
    unscored: Reasons,
) -> MirrorKeepSet:
    """Apply `policy` to the series as if all their checkpoints lay in a run and had settled."""
    result = MirrorKeepSet(defaultdict(list), {})
    as_in_a_run = [Series(series.name, tuple(_as_in_a_run(series))) for series in every]
    best = recorded_best(as_in_a_run)
    for series in as_in_a_run:
        for part in _parts_of(series):
            anchors = tuple(save.key for save in anchors_of(part))
            # A trainer's best under a fixed name is only the newest version, which stays anyway.
            names = best if part.name == series.name else ()
            reasons = reasons_to_keep(part, policy, now, series.name in with_unknown_scores, names)
            for key, found in reasons.items():
                result.reasons[key] += [reason for reason in found if reason not in result.reasons[key]]
                result.anchors[key] = (*result.anchors.get(key, ()), *anchors)
            for key, succession in kept_successors(part, reasons).items():
                result.anchors[key] += (succession.later.key,)
    add_reasons(result.reasons, unscored)
    # A mirror does not record which series were written side by side, so all count as partners.
    needed = (
        match
        for series in as_in_a_run
        for match in needed_by_partners(series, [s for s in as_in_a_run if s is not series], result.reasons)
    )
    add_reasons(result.reasons, needed)
    return result


def _as_in_a_run(series: Series) -> Iterator[Checkpoint]:
    """Yield its checkpoints without what holds only on a disk. A pointer keeps only the last one named."""
    named: set[Reason] = set()
    for save in series.at(Location.RUN, Location.GUARD, Location.MIRROR):
        # A mirror's notes do not store the pointer, so the disk's reasons are compared without theirs.
        reasons = (reason._replace(pointer=None) for reason in save.protections)
        kept = [
            reason
            for reason in reasons
            if reason.code in (Why.POINTED_AT, Why.MAY_BE_NO_CHECKPOINT) and reason not in named
        ]
        named.update(reason for reason in kept if reason.code is Why.POINTED_AT)
        yield replace(
            save,
            description=replace(save.description, path=save.original_path),
            location=Location.RUN,
            settled=True,
            restored_at=None,
            protections=tuple(kept),
        )


def _parts_of(series: Series) -> Iterator[Series]:
    """Yield the series as a disk would have it, and then the versions of each fixed name as a series.

    The mirror never overwrites, so it has many versions of a name like `last.ckpt`.
    """
    versions: dict[str, list[Checkpoint]] = defaultdict(list)
    for save in series.checkpoints:
        if save.has_fixed_name:
            versions[save.path].append(save)
    newest = {next((save for save in found if save.usable), None) for found in versions.values()}
    yield Series(series.name, tuple(c for c in series.checkpoints if not c.has_fixed_name or c in newest))
    for name, found in versions.items():
        yield Series(f"{series.name}/{name}", in_order(map(_as_stepped, found)))


def _as_stepped(version: Checkpoint) -> Checkpoint:
    name, step = replace(version.candidate.name, naming=Naming.STEPPED), version.step_or_epoch
    return replace(
        version,
        candidate=replace(version.candidate, name=name),
        description=replace(version.description, own_best=()),
        position=UNKNOWN if step is None else Position([step]),
    )
