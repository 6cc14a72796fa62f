"""The mirrors' part of a preview: what they hold, and what their plans do with it."""

import time
from pathlib import Path

from msgspec import Struct

from ckptd.engine.volume import Volume
from ckptd.errors import TryAgain
from ckptd.mirror.local.link import read_link
from ckptd.mirror.remote.discovery import list_mirror
from ckptd.mirror.restore.mirrored_target import snapshot_for
from ckptd.model.mirror import MirrorListing, MirrorPlace, MirrorView
from ckptd.model.problems import Problem, ProblemCode
from ckptd.model.structs import replace
from ckptd.planner.run_plan import RunPlan, plan_run
from ckptd.retention.watched_run import WatchedRun
from ckptd.store.deletion import pause_files
from ckptd.store.state import StateFolder


class ListedMirrors(Struct):
    """The views of the runs on the disk, and the plans of those that are only in a mirror."""

    views: dict[Path, MirrorView] = {}
    only_mirrored: dict[Path, RunPlan] = {}
    problems: list[Problem] = []


def list_mirrors(volume: Volume) -> ListedMirrors:
    """List the mirror of each watched path that has one. Writes nothing."""
    result, now = ListedMirrors(), time.time()
    listings: dict[MirrorPlace, MirrorListing] = {}
    answered = set()
    for root, policy in volume.policies.items():
        if not (top := policy.mirror_place):
            continue
        try:
            found = list_mirror(top).runs
        except TryAgain as error:
            fix = "check the URL and, for a bucket, the credentials and the network"
            result.problems.append(Problem(ProblemCode.MIRROR_UNREACHABLE, str(root), str(error), fix))
            continue
        answered.add(top.root)
        for name, listing in found.items():
            path, place = root / name, top.below(name)
            listings[place] = listing
            if path not in volume.catalog.runs and volume.catalog.root_of(path) == root:
                snapshot = snapshot_for(path, listing, policy.read_options, None)
                link = read_link(StateFolder(path, snapshot.state_folder), place)
                run = WatchedRun(snapshot, policy, root, "observer")
                view = MirrorView(place, link, listing, now, since=now)
                result.only_mirrored[path] = plan_run(replace(run, mirror=view), now)
    for path, own in volume.catalog.runs.items():
        if where := volume.mirror_of(own):
            is_paused = bool(pause_files([path]))
            view = MirrorView(where, read_link(own.state, where), since=now, is_paused_here=is_paused)
            if where.root in answered:
                view = replace(view, listing=listings.get(where, MirrorListing()), listed_at=now)
            result.views[path] = view
    return result
