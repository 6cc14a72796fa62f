"""All nodes start from the same save, or none starts and each says why."""

import shutil
import time

import pytest
from support.driving import cli
from support.mirrors import folder_of, mirrored_steps
from support.parts import full
from support.saves import flip_bit, snapshot
from support.shares import files_in, quarantined_on, save, serialised, share, steps_on

from ckptd.mirror.remote.folder_store import FolderStore

SOON = "--join-timeout=20s"


def trained(cluster, *steps, flags=()):
    nodes = cluster.start(*flags)
    for step in steps:
        save(cluster, nodes, step)
    return nodes


def kill(nodes):
    for node in nodes:
        node.kill()


def points(nodes):
    return [node.resumed_from if node.has_started else node.code for node in nodes]


@pytest.mark.parametrize("lost", [(0,), (1,), (0, 1)])
def test_a_replaced_node_gets_the_last_commit_as_the_others_do(on_nodes, lost):
    def scenario(cluster):
        kill(trained(cluster, 10, 20))
        cluster.lose(*lost)
        nodes = cluster.start()
        assert points(nodes) == ["step_20"] * 2
        assert [files_in(node.run, "step_20") for node in nodes] == [share(20, 0) | share(20, 1)] * 2

    on_nodes(scenario)


def test_with_other_ranks_each_node_fetches_only_what_it_lacks(on_nodes):
    def scenario(cluster):
        kill(trained(cluster, 10))
        own = [next((cluster.run_on(disk) / "step_10").iterdir()) for disk in range(3)]
        inodes = [path.stat().st_ino for path in own]
        nodes = cluster.start(disks=[2, 0, 1])
        assert points(nodes) == ["step_10"] * 3 and [path.stat().st_ino for path in own] == inodes
        assert all(len(files_in(node.run, "step_10")) == 3 for node in nodes)
        save(cluster, nodes, 20)
        assert cluster.end(nodes) == [0, 0, 0]

    on_nodes(scenario, nodes=3)


@pytest.mark.parametrize("disks", [(0, 1), (1, 0)])
def test_a_whole_save_that_was_never_sent_is_committed_first(on_nodes, disks):
    def scenario(cluster):
        kill(nodes := trained(cluster, 10))
        save(cluster, nodes, 20, commits=False)
        assert points(cluster.start(disks=disks)) == ["step_20"] * 2

    on_nodes(scenario)


def test_a_save_that_one_node_did_not_finish_is_never_completed_by_a_later_attempt(on_nodes):
    def scenario(cluster):
        nodes = trained(cluster, 10)
        cluster.write(nodes[0].run, share(20, 0, "first"))
        kill(nodes)
        nodes = cluster.start()
        assert points(nodes) == ["step_10"] * 2 and "step_20" in quarantined_on(nodes[0])
        cluster.write(nodes[1].run, share(20, 1, "second"))
        cluster.pass_time(20)
        kill(nodes)
        # The first attempt's half is back, and each node has one.
        assert cluster.command("repair", nodes[0].run, "--undo").code in (0, 4) and 20 in steps_on(nodes[0])
        assert points(cluster.start()) == ["step_10"] * 2 and mirrored_steps(cluster.mirror) == [10]

    on_nodes(scenario)


def test_half_of_a_first_save_allows_a_start_from_scratch_and_is_kept(on_nodes):
    def scenario(cluster):
        kill(nodes := cluster.start())
        save(cluster, nodes, 10, commits=False)
        cluster.lose(1)
        nodes = cluster.start("--keep-latest=1")
        assert points(nodes) == [None, None] and not mirrored_steps(cluster.mirror)
        save(cluster, nodes, 5)
        cluster.pass_time(20)
        assert quarantined_on(nodes[0]) == ["step_10"]

    on_nodes(scenario)


def test_many_saves_and_no_commit_need_a_persons_word(on_nodes):
    def scenario(cluster):
        kill(nodes := cluster.start())
        for step in (10, 20, 30, 40):
            save(cluster, nodes, step, commits=False)
        cluster.lose(1)
        before = snapshot(nodes[0].run)
        nodes = cluster.start()
        assert points(nodes) == [4, 4] and "--allow-fresh-start" in nodes[1].log
        assert snapshot(nodes[0].run) == before
        assert points(cluster.start("--allow-fresh-start")) == [None, None]

    on_nodes(scenario)


def test_a_stale_node_commits_nothing_and_stops(on_nodes):
    def scenario(cluster):
        stale = trained(cluster, 10, flags=["--set=mirror.keep.latest=1"])
        nodes = cluster.start(disks=[2, 3])
        save(cluster, stale, 20, commits=False, role="stale")
        cluster.until(lambda: not any(node.is_alive for node in stale))
        assert [node.code for node in stale] == [75, 75] and "started again without" in stale[1].log
        assert mirrored_steps(cluster.mirror) == [10] and steps_on(stale[0]) == [10, 20]
        save(cluster, nodes, 20)
        assert files_in(folder_of(cluster.mirror, 20), "step_20") == share(20, 0) | share(20, 1)

    on_nodes(scenario)


def test_a_node_that_is_replaced_during_the_start_has_all_join_again(on_nodes):
    def scenario(cluster):
        kill(trained(cluster, 10))
        first, dying = cluster.node(0), cluster.node(1)
        dying.on_request = lambda kind, key: "catching-up" in key and dying.kill()
        cluster.until(lambda: dying.is_killed)
        nodes = [first, cluster.node(1, disk=2)]
        cluster.wait_for_trainers(nodes)
        assert points(nodes) == ["step_10"] * 2

    on_nodes(scenario)


def rot(cluster, step, rank):
    stored = folder_of(cluster.mirror, step) / f"step_{step}/rank_{rank}.pt"
    stored.write_bytes(stored.read_bytes()[::-1])


@pytest.mark.parametrize("steps", [(20,), (10, 20)])
def test_a_save_that_is_damaged_in_the_mirror_is_sent_again_by_a_node_that_has_it(on_nodes, steps):
    def scenario(cluster):
        kill(trained(cluster, *steps))
        rot(cluster, 20, rank=1)
        nodes = cluster.start()
        assert points(nodes) == ["step_20"] * 2 and "sent again" in nodes[1].log
        assert files_in(nodes[0].run, "step_20") == share(20, 0) | share(20, 1)

    on_nodes(scenario)


def test_a_node_that_fell_back_on_its_own_old_save_takes_the_one_that_is_sent_again(on_nodes):
    def scenario(cluster):
        def train(step):
            nodes = cluster.start("--set=mirror.keep.latest=1")
            cluster.write(nodes[0].run, {f"step_{step}.pt": serialised(full(step, width=64))})
            cluster.until(lambda: mirrored_steps(cluster.mirror) == [step])
            kill(nodes)

        train(10), train(20)
        flip_bit(next(cluster.mirror.rglob("step_20.pt")))
        assert points(cluster.start("--set=mirror.keep.latest=1")) == ["step_20.pt"] * 2

    on_nodes(scenario)


def test_a_save_that_one_node_keeps_finding_damaged_is_passed_over_by_all(on_nodes):
    def scenario(cluster):
        kill(trained(cluster, 10, 20))
        read_range = FolderStore.read_range

        def garbling(store, key, start, end):
            is_garbled = cluster.scheduler.process.rank == 0 and "step_20" in key
            return (
                memoryview(bytes(piece)[:: 1 - 2 * is_garbled])
                for piece in read_range(store, key, start, end)
            )

        FolderStore.read_range = garbling
        nodes = cluster.start()
        assert points(nodes) == ["step_10"] * 2 and [steps_on(node) for node in nodes] == [[10], [10]]
        assert "step_20" in quarantined_on(nodes[1])

    on_nodes(scenario)


def test_if_no_node_can_supply_a_damaged_save_all_take_the_one_before(on_nodes):
    def scenario(cluster):
        kill(trained(cluster, 10, 20))
        rot(cluster, 20, rank=1)
        cluster.lose(1)
        assert points(cluster.start()) == ["step_10"] * 2

    on_nodes(scenario)


def test_without_the_mirror_trainers_go_on_and_none_starts(on_nodes):
    def scenario(cluster):
        nodes = trained(cluster, 10, flags=["--keep-latest=1"])
        away = cluster.mirror.rename(cluster.root / "away")
        for step in (20, 30):
            save(cluster, nodes, step, commits=False)
        cluster.pass_time(90)
        assert all(node.is_training and steps_on(node) == [10, 20, 30] for node in nodes)
        assert cluster.end(nodes) == [75, 75] and points(cluster.start()) == [75, 75]
        away.rename(cluster.mirror)
        assert points(cluster.start()) == ["step_30"] * 2

    on_nodes(scenario)


def test_a_mirror_that_was_emptied_is_filled_again_from_the_shares(on_nodes):
    def scenario(cluster):
        kill(trained(cluster, 10))
        shutil.rmtree(cluster.mirror / "ckptd-mirror")
        assert points(cluster.start()) == ["step_10"] * 2 and mirrored_steps(cluster.mirror) == [10]

    on_nodes(scenario)


def test_a_save_that_only_one_disk_has_from_before_starts_nobody(on_nodes):
    def scenario(cluster):
        cluster.write(cluster.run_on(1), {"step_10.pt": serialised(full(10))})
        nodes = cluster.start()
        assert points(nodes) == [4, 4] and "node 0 from scratch; node 1 from step_10.pt" in nodes[0].log
        assert cluster.command("run", "--once", nodes[1].run, "--mirror", cluster.mirror).code == 0
        assert points(cluster.start()) == ["step_10.pt"] * 2

    on_nodes(scenario)


def test_an_error_on_one_node_ends_all_with_its_code(on_nodes):
    def scenario(cluster):
        nodes = [cluster.node(0), cluster.node(1, "--require-resume"), cluster.node(2)]
        cluster.wait_for_trainers(nodes)
        assert points(nodes) == [3, 3, 3] and all("--require-resume" in node.log for node in nodes)
        assert cluster.clock.elapsed < 10

    on_nodes(scenario, nodes=3)


@pytest.mark.parametrize(
    ("started", "codes", "message", "seconds"),
    [
        ([(0, 0, 2)], [75], "node 1 did not join within 20s", 23),
        ([(1, 1, 2)], [75], "node 0 has not come", 23),
        ([(0, 0, 3), (2, 2, 3)], [75, 75], "node 1 did not join within 20s", 23),
        ([(0, 0, 2), (1, 1, 3)], [2, 2], "node 0 has --nodes 2, and node 1 on", 3),
        ([(0, 0, 2), (2, 2, 3)], [2, 2], "give all nodes the same number", 3),
        ([(0, 0, 2), (1, 0, 2)], [2, 2], "save into the same folder", 3),
    ],
)
@pytest.mark.integration
def test_a_mistake_ends_every_node_in_time_with_nothing_lost(on_nodes, started, codes, message, seconds):
    def scenario(cluster):
        kill(nodes := trained(cluster, 10))
        save(cluster, nodes, 20, commits=False)
        before, began = [snapshot(node.run) for node in nodes], cluster.clock.elapsed
        failing = [cluster.node(rank, SOON, disk=disk, nodes=count) for rank, disk, count in started]
        cluster.wait_for_trainers(failing)
        assert points(failing) == codes and cluster.clock.elapsed < began + seconds
        assert all(
            message in node.log.replace("node 0 has opened no other", "node 0 has not come")
            for node in failing
        )
        assert [snapshot(node.run) for node in nodes] == before
        assert points(cluster.start()) == ["step_20"] * 2

    on_nodes(scenario)


@pytest.mark.parametrize("rank", [0, 1])
def test_of_two_nodes_with_one_rank_the_earlier_ends(on_nodes, rank):
    def scenario(cluster):
        first = [cluster.node(0, SOON), cluster.node(1, SOON)]
        cluster.pass_time(2)
        twin = cluster.node(rank, SOON, disk=5)
        cluster.pass_time(3)
        assert first[rank].code == 2 and "--node-rank of its own" in first[rank].log
        nodes = [first[1 - rank], twin, cluster.node(2, SOON)]
        cluster.wait_for_trainers(nodes)
        assert all(node.is_training for node in nodes)

    on_nodes(scenario, nodes=3)


def test_a_store_that_ignores_conditional_writes_is_refused(on_nodes):
    def scenario(cluster):
        FolderStore.create = lambda store, key, content: store.write(key, content) or True
        nodes = cluster.start(SOON)
        assert points(nodes) == [2, 2] and all("ignores conditional writes" in node.log for node in nodes)

    on_nodes(scenario)


def test_no_node_reads_a_record_for_every_other_node(on_nodes):
    def scenario(cluster):
        cluster.end(nodes := trained(cluster, 10))
        for node in nodes[1:]:
            others = {
                key for _, key in node.requests if "/nodes/" in key and not key.endswith(f"/{node.rank}.json")
            }
            assert all(key.endswith("/0.json") for key in others)
            assert not any(kind == "read" and "/parts/" in key for kind, key in node.requests)

    on_nodes(scenario, nodes=6)


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ("--nodes 2 --node-rank 0", {}, "--nodes needs --mirror"),
        ("--nodes 2 --node-rank 0 --restart 1 --mirror M", {}, "--restart cannot be used with --nodes"),
        ("--nodes 2 --node-rank 2 --mirror M", {}, "the ranks of 2 nodes go from 0 to 1"),
        ("--nodes 2 --mirror M", {}, "--nodes needs --node-rank"),
        ("--nodes 2 --mirror M", {"SLURM_NODEID": "3", "NODE_RANK": "0"}, "SLURM_NODEID is 3"),
        ("--nodes 2 --mirror M", {"JOB_COMPLETION_INDEX": "one"}, "is no rank"),
        ("--nodes 5000 --node-rank 0 --mirror M", {}, "4096"),
        ("--node-rank 0 --mirror M", {}, "need --nodes"),
        ("--nodes 2 --node-rank 0 --mirror M --join-timeout soon", {}, "--join-timeout"),
        ("--nodes 2 --node-rank 0 --mirror M --set archive.to=/archive", {}, "archive.to cannot"),
    ],
)
def test_flags_that_cannot_work_are_refused(run, mirror, monkeypatch, flags, variables, message):
    for name in ("SLURM_NODEID", "JOB_COMPLETION_INDEX", "PET_NODE_RANK", "NODE_RANK"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    refused = cli("exec", run, *(mirror if word == "M" else word for word in flags.split()), "--", "true")
    assert refused.code == 2 and message in refused.err and not any(mirror.iterdir())


@pytest.mark.parametrize("where", [0, 1])
def test_a_save_that_is_accepted_on_one_node_holds_no_start_up(on_nodes, where):
    def scenario(cluster):
        nodes = cluster.start()
        for node in nodes:
            cluster.write(node.run, share(10, node.rank + 2))
        save(cluster, nodes, 10)
        save(cluster, nodes, 20, commits=False)
        cluster.pass_time(40)
        cluster.end(nodes)
        assert mirrored_steps(cluster.mirror) == [10]
        assert cluster.command("accept", nodes[where].run / "step_20").code == 0
        began = time.time()
        nodes = cluster.start()
        assert time.time() < began + 60
        assert points(nodes) == [["step_20", 75][where]] * 2
        assert where == 0 or "`ckptd accept`" in nodes[0].log

    on_nodes(scenario)
