"""What happens to a job on several nodes with no shared disk."""

import re
import shutil

from simulation.errors import Skipped, pick, require
from simulation.node_world import SHAPES, SharedSave
from simulation.saves import make_save
from simulation.steps import WHICH, step

NODE = [0, 1, 1, 2]
_EVENTS = [
    "kill_node",
    "kill_node",
    "doom_node",
    "slow_link",
    "cut_off",
    "reject_share",
    "pin_share",
    "rot_commit",
]


def names_of_steps(chance):
    names, events = ["set_up_nodes", "start_nodes"], chance.sample(_EVENTS, 3)
    for _ in range(chance.randint(1, 3)):
        for _ in range(chance.randint(1, 6)):
            names += chance.choice(
                [["save_shares"], ["save_shares", "let_nodes_work"], [chance.choice(events)]]
            )
        names += ["end_nodes", *chance.sample(events, chance.randint(0, 1)), "start_nodes"]
    return [*names, "recover_nodes"]


@step(0, nodes=[2, 2, 3], shape=SHAPES, best=[False, True], prunes_mirror=[False, True])
def set_up_nodes(world, nodes, shape, best, prunes_mirror):
    world.cluster.count, world.disks = nodes, list(range(nodes))
    world.shape, world.keeps_best, world.prunes_mirror = shape, best, prunes_mirror
    world.flags = ["--join-timeout=20s", "--keep-latest=1", "--set=export=none"]
    world.flags += ["--metric=loss:min"] * best + ["--set=mirror.keep.latest=1"] * prunes_mirror


@step(
    0,
    swapped=[False, False, True],
    one_lives_on=[None, None, None, None, 0, 1],
    doomed=[None, None, None, 0, 1],
    at=range(30),
)
def start_nodes(world, swapped, one_lives_on, doomed, at, flags=(), may_retry=True):
    """Start the job again. A node that lives on is replaced, and a doomed one dies at some request."""
    cluster = world.cluster
    stale = next((n for n in world.nodes if n.rank == one_lives_on and n.is_training), None)
    for node in (node for node in cluster.every if node is not stale):
        node.kill()
    if stale:
        world.disks[stale.rank] = max(int(node.run.parent.name[4:]) for node in cluster.every) + 1
    world.disks = world.disks[::-1] if swapped else world.disks
    committed, expected = world.committed(), _latest_that_must_survive(world)
    world.nodes = [
        cluster.node(rank, *world.flags, *flags, disk=disk) for rank, disk in enumerate(world.disks)
    ]
    if doomed is not None:
        _doom(world.nodes[doomed], at)
    cluster.wait_for_trainers(world.nodes)
    world.check()
    started = [node for node in world.nodes if node.has_started]
    for node in world.nodes:
        world.say(
            f"{node} " + (f"starts from {node.save}" if node.has_started else f"exits with {node.code}")
        )
        if node.code:
            world.say(f"  {node.lines[-1]}")
    require(len({node.save for node in started}) < 2, 5, "the nodes start from different saves")
    is_disturbed = doomed is not None
    # The nodes may need one start to learn that one of them holds the only sound copy of a damaged commit.
    if world.is_damaged and may_retry and not is_disturbed and {node.code for node in world.nodes} == {75}:
        start_nodes(world, False, None, None, 0, flags, may_retry=False)
        return
    if {node.code for node in world.nodes} == {4} and _unpin_a_lost_save(world, committed):
        start_nodes(world, False, None, None, 0, flags)
        return
    if not (started or is_disturbed):
        has_nothing = world.is_damaged or not expected
        require({node.code for node in world.nodes} == {4} and has_nothing, 7, "the job does not start")
    require(len(started) in (0, cluster.count) or is_disturbed, 5, "only some nodes start")
    for point in (node.save for node in started[:1]):
        require(point or not committed or flags, 6, "the job starts from scratch beside a commit")
        is_as_late = not expected or (point and point.serial >= expected.serial)
        require(is_as_late or world.is_damaged, 5, f"the job starts from {point}, and not from {expected}")
        world.step = point.step if point else 0
        for later in (save for save in world.saves if not point or save.serial > point.serial):
            later.disks = {}  # it is abandoned
    if stale and not is_disturbed:
        cluster.until(lambda: not stale.is_alive)
        require(stale.code == 75, 5, f"the stale {stale} exits with {stale.code}")
    if stale:
        stale.kill()


def _lies_on_a_disk(world, save, rank):
    if (disk := save.disks.get(rank)) not in world.disks:
        return False
    paths = {world.cluster.run_on(disk) / name: content for name, content in save.shares[rank].items()}
    return all(path.exists() and path.read_bytes() == content for path, content in paths.items())


def _is_whole_on_the_disks(world, save):
    return all(_lies_on_a_disk(world, save, rank) for rank in range(len(save.shares)))


def _unpin_a_lost_save(world, committed):
    """Follow the advice about a pinned share whose other shares are gone. Return whether there was any."""
    advice = re.search(r"(\S+) cannot be moved, because it is pinned", world.nodes[0].lines[-1])
    lost = (s for s in world.saves if s not in committed and not _is_whole_on_the_disks(world, s))
    for save in (save for save in lost if advice and save.pinned_on is not None):
        paths = (world.cluster.run_on(save.pinned_on) / save.entry(rank) for rank in save.disks)
        if advice[1] in map(str, paths):
            require(not world.cluster.command("unpin", advice[1]).code, 7, f"{save} cannot be unpinned")
            world.say(f"{save} is unpinned")
            save.pinned_on = None
            return True
    return False


def _latest_that_must_survive(world):
    """Return the last good save that is committed, or of which every share lies on one of the job's disks."""
    committed = world.committed()
    for save in (s for s in reversed(world.saves) if s.kind == "good" and not s.may_be_rejected):
        if save in committed or _is_whole_on_the_disks(world, save):
            return save
    return None


@step(
    0,
    kind=["good"] * 5 + ["nan", "torn", "flipped", "unfinished"],
    node=NODE,
    loss=[0.5, 0.3, 0.4, 0.7],
    lag=[0, 0, 0.3, 3],
)
def save_shares(world, kind, node, loss, lag):
    """All nodes save, `lag` seconds apart. A fault lies in the share of one, and the last two end the job."""
    if not world.is_training:
        raise Skipped
    cluster, serial, world.step = world.cluster, len(world.saves) + 1, world.step + 10
    loss, node = (
        round(loss + serial / 1e5, 5),
        0 if world.shape == "first node only" else node % cluster.count,
    )
    save = SharedSave(serial, world.step, kind, loss, [])
    for rank in range(cluster.count):
        own = kind if rank == node and kind != "unfinished" else "good"
        (content,) = make_save(100 * serial + rank, "file", save.step, own, loss, True).files.values()
        name = {
            "ranks": f"step_{save.step}_rank{rank}.pt",
            "folder": f"checkpoint-{save.step}/rank_{rank}.pt",
        }
        save.shares.append(
            {name[world.shape]: content}
            if world.shape in name
            else {}
            if rank
            else {f"step_{save.step}.pt": content}
        )
    world.saves.append(save)
    world.say(f"the nodes write {save}")
    for rank, process in enumerate(world.nodes):
        if process.is_training and (kind != "unfinished" or rank != node):
            cluster.write(process.run, save.shares[rank])
            save.disks[rank] = world.disks[rank]
            cluster.pass_time(lag)
    if kind in ("unfinished", "torn") or len(save.disks) < cluster.count:
        for process in (process for process in world.nodes if process.is_training):
            process.trainer_code = 1


@step(0, seconds=[15, 0.1, 0.3, 1, 3])
def let_nodes_work(world, seconds):
    world.cluster.pass_time(seconds)


@step(0, how=["finished", "finished", "failed", "terminated", "killed", "killed"])
def end_nodes(world, how):
    nodes, was_training = [node for node in world.nodes if node.is_alive], world.is_training
    for node in nodes:
        if how == "terminated":
            node.terminate()
        elif how == "killed":
            node.kill()
    codes = world.cluster.end(nodes, 0 if how == "finished" and was_training else 1)
    world.say(f"they exit with {codes}")
    is_undisturbed = was_training and all(node.code is not None and not node.is_cut_off for node in nodes)
    last = world.saves[-1] if world.saves and world.saves[-1].disks else None
    if last and last.kind == "good" and not last.may_be_rejected and not world.is_damaged:
        is_promised = (was_training and set(codes) == {0}) or (is_undisturbed and how != "failed")
        require(
            last in world.committed() or not is_promised, 5, f"the job has ended, and {last} is not committed"
        )


@step(0, node=NODE, loses_disk=[True, False])
def kill_node(world, node, loses_disk):
    node = pick(world.nodes, node)
    node.kill()
    if loses_disk:
        disk = world.disks[node.rank]
        world.cluster.lose(disk)
        for save in world.saves:
            save.disks = {rank: other for rank, other in save.disks.items() if other != disk}
            save.pinned_on = None if save.pinned_on == disk else save.pinned_on
            save.is_rejected = False  # the rejection may have lain only there
        world.look()


def _doom(node, at):
    left = [at]

    def count(kind, key):
        left[0] -= kind not in ("read", "children")
        if left[0] < 0:
            node.kill()

    node.on_request = count


@step(0, node=NODE, at=range(12))
def doom_node(world, node, at):
    """It is killed just before so many more changes to the mirror."""
    _doom(pick(world.nodes, node), at)


@step(0, node=NODE, seconds=[5, 1, 20])
def slow_link(world, node, seconds):
    pick(world.nodes, node).delay = seconds


@step(0, node=NODE, seconds=[5, 20, None])
def cut_off(world, node, seconds):
    """It cannot reach the mirror for a time, or until it ends."""
    node = pick(world.nodes, node)
    node.is_cut_off = True
    if seconds:
        if world.is_training:
            save_shares(world, "good", 0, 0.6, 0)
        world.cluster.pass_time(seconds)
        node.is_cut_off = False


def _a_share(world, node, which):
    """Return a node, a save of which it has a share in its run, and the path of that."""
    node = pick(world.nodes, node)
    own = [s for s in reversed(world.saves) if s.disks.get(node.rank) == world.disks[node.rank]]
    save = pick([s for s in own if s.shares[node.rank] and _lies_on_a_disk(world, s, node.rank)], which)
    return node, save, node.run / save.entry(node.rank)


@step(0, node=NODE, which=WHICH)
def reject_share(world, node, which):
    node, save, path = _a_share(world, node, which)
    if save.pinned_on is not None:  # one that is both stops the start, as it does on one node
        return
    save.may_be_rejected = True
    result = world.cluster.command("reject", path)
    world.say(f"{save} is rejected on {node}: exit {result.code} {result.err.strip()}")
    save.is_rejected = not result.code


@step(0, node=NODE, which=WHICH)
def pin_share(world, node, which):
    node, save, path = _a_share(world, node, which)
    if save.was_committed and not save.may_be_rejected and not world.cluster.command("pin", path).code:
        world.say(f"{save} is pinned on {node}")
        save.pinned_on = world.disks[node.rank]


@step(0, which=WHICH)
def rot_commit(world, which):
    """The last byte of a committed file changes."""
    save = pick(world.committed(), 0)
    name, content = pick(sorted(save.files.items()), which)
    for path in world.cluster.mirror.glob(f"ckptd-mirror/saves/*/{name}"):
        if path.read_bytes() == content:
            path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
            world.is_damaged = True
            world.say(f"{name} rots in the mirror")


@step(0)
def recover_nodes(world):
    """Without further faults, the job must start, commit, prune and end, and its save restore anywhere."""
    cluster = world.cluster
    start_nodes(world, False, None, None, 0, ["--allow-fresh-start"])
    require(world.is_training, "recovery", "the job does not start")
    world.step = max(save.step for save in world.saves) if world.saves else 0
    for loss in (0.2, 0.6, 0.6):
        save_shares(world, "good", 0, loss, 0)
        cluster.pass_time(12)
    end_nodes(world, "finished")
    logs = [line for node in world.nodes for line in node.lines if "not-mirrored" in line]
    require({node.code for node in world.nodes} == {0}, "recovery", f"the job does not end with 0: {logs}")
    for node in (node for node in world.nodes if world.saves[-2].shares[node.rank]):
        surplus = node.run / world.saves[-2].entry(node.rank)
        require(not surplus.exists(), "recovery", f"{node} keeps the surplus {surplus.name}")
        best = node.run / world.saves[-3].entry(node.rank)
        require(
            best.exists() == world.keeps_best, "recovery", f"on {node}, the rules do not hold for {best.name}"
        )
    require(
        not world.prunes_mirror or world.saves[-2] not in world.committed(),
        "recovery",
        "the mirror keeps its surplus",
    )
    result = cluster.command("restore", cluster.mirror, laptop := world.root / "laptop")
    restored = {
        name: (laptop / name).read_bytes() for name in world.saves[-1].files if (laptop / name).exists()
    }
    require(
        restored == world.saves[-1].files, "recovery", f"`restore` does not give the last save: {result.err}"
    )
    shutil.rmtree(laptop)
