"""Who uses each volume, and when it will be full."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from ckptd.commands.preview import Preview
from ckptd.model.checkpoint import Location
from ckptd.model.files import path_in
from ckptd.planner.run_plan import RunPlan
from ckptd.report.contents import OwnerUse, RunRow, VolumeUse
from ckptd.report.walk import Account, Claim, Purpose, Walk
from ckptd.retention.forecast import lasting_growth
from ckptd.rights import user_name
from ckptd.store.volumes import disk_usage


def claims_of(preview: Preview) -> dict[str, Claim]:
    """Return, by path, what each run, save and state folder is."""
    claims = {}
    for path in preview.runs:
        claims[str(path)] = Claim(Purpose.OTHER, path)
    for path, plan in preview.runs.items():
        claims[str(plan.snapshot.state_folder)] = Claim(Purpose.CKPTD, path)
        for row in preview.planned.get(path, {}).values():
            if row.checkpoint.location is Location.RUN:
                claim = Claim(Purpose.KEPT if row.plan == "keep" else Purpose.SURPLUS, path)
                claims |= {str(path_in(path, entry)): claim for entry in row.checkpoint.candidate.entries}
    return claims


def bytes_by_run(walk: Walk) -> Counter[Path | None]:
    """Return the size of each run's saves and state folder."""
    sizes: Counter[Path | None] = Counter()
    for account, size in walk.bytes.items():
        if account.purpose is not Purpose.OTHER:
            sizes[account.run] += size
    return sizes


def owner_uses(sizes: Mapping[Account, int], rows: Iterable[RunRow]) -> tuple[OwnerUse, ...]:
    """Return a line for each owner, the largest first."""
    runs = Counter(row.owner for row in rows)
    by_name: dict[str, list[int]] = defaultdict(lambda: [0] * len(Purpose))
    for account, size in sizes.items():
        by_name[user_name(account.user)][account.purpose] += size
    uses = (OwnerUse(name, runs[name], sum(parts), *parts) for name, parts in by_name.items())
    return tuple(sorted(uses, key=lambda use: (-use.bytes, use.name)))


def volume_uses(
    preview: Preview, places: Mapping[int, Path], walk: Walk, rows: Sequence[RunRow]
) -> tuple[VolumeUse, ...]:
    """`places` has a folder on each filesystem, by its device."""
    volumes = []
    for device, path in places.items():
        if not (disk := disk_usage(path)):
            continue
        own = [row for row in rows if preview.runs[row.path].snapshot.listing.device == device]
        owners = owner_uses({a: size for a, size in walk.bytes.items() if a.device == device}, own)
        elsewhere = max(0, disk.total - disk.free - sum(owner.bytes for owner in owners))
        plans = [preview.runs[row.path] for row in own]
        room = disk.free + sum(owner.surplus_bytes for owner in owners)
        room += sum(trashed.bytes for plan in plans for trashed in plan.snapshot.trash)
        live = (preview.runs[row.path] for row in own if row.state == "live")
        growth = sum(_growth(plan, preview.by_daemons_rules) for plan in live)
        full_in = round(room / growth) if growth and disk.total else None
        volumes.append(VolumeUse(path, disk.total, min(disk.free, disk.total), elsewhere, full_in, owners))
    return tuple(volumes)


def _growth(plan: RunPlan, by_daemons_rules: Collection[Path]) -> float:
    policy = plan.run.policy
    if plan.snapshot.path in by_daemons_rules:  # a preview deletes nothing by those, but the daemon does
        policy = policy.model_copy(update={"prune": "when-needed"})
    rates = ((series, plan.rates.get(series.name)) for series in plan.snapshot.series)
    return sum(
        lasting_growth(series, rate, policy)
        for series, rate in rates
        if rate and rate.live_until > plan.planned_at
    )
