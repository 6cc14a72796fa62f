"""The keep rules, the best, pins and rejections hold for the shares on every node."""

import pytest
from support.mirrors import mirrored_steps
from support.parts import full
from support.saves import flip_bit, steps_in
from support.shares import files_in, save, serialised, steps_on

pytestmark = pytest.mark.integration

RULES = ["--keep-latest=1", "--metric=loss:min", "--set=mirror.keep.latest=2"]
SETTLED = 65  # and the next full scan has come
LOSSES = {10: 0.9, 20: 0.2, 30: 0.5, 40: 0.6, 50: 0.7}


@pytest.mark.parametrize("source", ["save", "log"])
def test_the_best_stays_on_every_node_although_only_one_has_the_scores(on_nodes, source):
    def scenario(cluster):
        nodes, rows = (
            cluster.start(
                *RULES, "--set=mirror.keep.best=1", *["--set=scores=metrics.csv"] * (source == "log")
            ),
            "step,loss\n",
        )
        for step, loss in LOSSES.items():
            if source == "log":
                rows += f"{step},{loss}\n"
                cluster.write(nodes[0].run, {"metrics.csv": rows.encode()})
            save(cluster, nodes[1:], step, commits=False)
            save(cluster, nodes[:1], step, **({"metrics": {"loss": loss}} if source == "save" else {}))
        cluster.pass_time(SETTLED)
        assert [steps_on(node) for node in nodes] == [[20, 50]] * 2
        assert mirrored_steps(cluster.mirror) == [20, 40, 50]
        assert "best" in cluster.command("why", nodes[1].run / "step_20").out
        deleted = (key for kind, key in nodes[1].requests if kind.startswith("delete"))
        assert not [key for key in deleted if "/.nodes/" not in key and "first-upload" not in key]

    on_nodes(scenario)


def test_no_share_goes_before_a_later_save_is_committed(on_nodes):
    def scenario(cluster):
        nodes = cluster.start("--keep-latest=1", "--budget=1B")
        save(cluster, nodes, 10)
        nodes[1].delay = 40
        save(cluster, nodes, 20, commits=False)
        save(cluster, nodes, 30, commits=False)
        cluster.pass_time(35)
        assert [steps_on(node) for node in nodes] == [[10, 20, 30]] * 2
        cluster.until(lambda: all(steps_on(node) == [30] for node in nodes))
        assert 30 in mirrored_steps(cluster.mirror)

    on_nodes(scenario)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_pin_on_any_node_holds_the_save_everywhere_and_outlasts_a_restart(on_nodes, rank):
    def scenario(cluster):
        nodes = cluster.start("--keep-latest=1", "--set=mirror.keep.latest=1")
        save(cluster, nodes, 10)
        assert cluster.command("pin", nodes[rank].run / "step_10").code == 0
        assert cluster.end(nodes) == [0, 0]
        nodes = cluster.start("--keep-latest=1", "--set=mirror.keep.latest=1")
        for step in (20, 30, 40):
            save(cluster, nodes, step)
        cluster.pass_time(SETTLED)
        assert [steps_on(node) for node in nodes] == [[10, 40]] * 2 and mirrored_steps(cluster.mirror) == [
            10,
            40,
        ]
        assert cluster.command("unpin", nodes[1].run / "step_10").code == 0
        save(cluster, nodes, 50)
        cluster.pass_time(SETTLED)
        assert [steps_on(node) for node in nodes] == [[50]] * 2 and mirrored_steps(cluster.mirror) == [50]

    on_nodes(scenario)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("what", [["step_20"], ["", "--after", "10"]])
def test_a_rejection_on_any_node_takes_all_back(on_nodes, rank, what):
    def scenario(cluster):
        nodes = cluster.start()
        for step in (10, 20):
            save(cluster, nodes, step)
        cluster.end(nodes)
        assert cluster.command("reject", nodes[rank].run / what[0], *what[1:]).code == 0
        nodes = cluster.start()
        assert [node.resumed_from for node in nodes] == ["step_10"] * 2
        assert [steps_on(node) for node in nodes] == [[10]] * 2
        save(cluster, nodes, 20, commits=False, role="again")
        assert cluster.end(nodes) == [0, 0]
        cluster.lose(0, 1)
        assert [node.resumed_from for node in cluster.start()] == ["step_20"] * 2

    on_nodes(scenario)


def test_a_restored_save_and_its_quarantined_share_go_like_any_other(on_nodes):
    def scenario(cluster):
        save(cluster, nodes := cluster.start(), 10)
        cluster.end(nodes)
        nodes = cluster.start("--keep-latest=1", "--set=trash=0s")
        for step in (20, 30):
            save(cluster, nodes, step)
        cluster.pass_time(SETTLED)
        assert [[path.parent.name for path in node.run.rglob("*.pt")] for node in nodes] == [["step_30"]] * 2

    on_nodes(scenario)


def test_a_share_comes_back_from_the_trash_as_a_share(on_nodes):
    def scenario(cluster):
        nodes = cluster.start("--keep-latest=1")
        for step in (10, 20):
            save(cluster, nodes, step)
        cluster.pass_time(SETTLED)
        assert cluster.end(nodes) == [0, 0] and steps_on(nodes[1]) == [20]
        result = cluster.command("undelete", nodes[1].run)
        assert result.code == 0 and len(files_in(nodes[1].run, "step_10")) == 1, result.err
        assert cluster.command("resume", nodes[1].run).code == 4

    on_nodes(scenario)


def test_retire_leaves_a_nodes_shares_alone(on_nodes):
    def scenario(cluster):
        nodes = cluster.start()
        for step in (10, 20):
            save(cluster, nodes, step)
        cluster.end(nodes)
        cluster.clock.advance(30 * 86400)
        cluster.command("retire", nodes[0].run, "-o", cluster.root / "models", "--yes")
        assert steps_on(nodes[0]) == [10, 20] and not list(cluster.root.rglob("*.safetensors"))

    on_nodes(scenario)


def test_a_pause_on_one_node_holds_on_all_until_it_is_lifted_there(on_nodes):
    def scenario(cluster):
        nodes = cluster.start("--keep-latest=1")
        save(cluster, nodes, 10)
        cluster.write(nodes[1].run, {".ckptd-pause": b""})
        save(cluster, nodes, 20)
        cluster.pass_time(SETTLED)
        assert [steps_on(node) for node in nodes] == [[10, 20]] * 2
        (nodes[1].run / ".ckptd-pause").unlink()
        save(cluster, nodes, 30)
        cluster.pass_time(SETTLED)
        assert [steps_on(node) for node in nodes] == [[30]] * 2

    on_nodes(scenario)


@pytest.mark.parametrize("folders", [("rank_0", "rank_1"), ("10-00-59", "10-01-00")])
def test_nodes_that_save_into_folders_of_their_own_are_told_so_and_lose_no_step(on_nodes, folders):
    def scenario(cluster):
        nodes = cluster.start("--keep-latest=1", "--set=trash=0s")
        for step in (10, 20, 30):
            for node in nodes[: 1 if step == 30 else 2]:
                content = serialised(full(step, str(node.rank), step=step))
                cluster.write(node.run, {f"{folders[node.rank]}/step_{step}.pt": content})
            cluster.pass_time(90)
        assert all("save into different folders" in node.log for node in nodes)
        cluster.end(nodes)
        for folder, node, steps in zip(folders, nodes, ([10, 20, 30], [10, 20]), strict=True):
            assert steps_in(node.run / folder) == mirrored_steps(cluster.mirror / folder) == steps
        nodes = [cluster.node(rank) for rank in range(2)]
        cluster.until(lambda: not any(node.is_alive for node in nodes))
        assert all(node.code == 2 and "the job needs them all" in node.log for node in nodes)

    on_nodes(scenario)


def test_scores_that_come_late_to_one_node_keep_the_best_and_nothing_else(on_nodes):
    def scenario(cluster):
        flags = ["--set=mirror.keep.latest=1", "--set=mirror.keep.best=0", "--set=scores=metrics.csv"]
        nodes = cluster.start("--keep-latest=1", "--metric=loss:min", *flags)
        cluster.write(nodes[0].run, {"metrics.csv": b"step,loss\n"})
        for step in LOSSES:
            save(cluster, nodes, step)
        rows = "".join(f"{step},{loss}\n" for step, loss in LOSSES.items())
        cluster.write(nodes[0].run, {"metrics.csv": f"step,loss\n{rows}".encode()})
        cluster.pass_time(SETTLED)
        assert cluster.end(nodes) == [0, 0] and mirrored_steps(cluster.mirror) == [20, 50]
        assert [steps_on(node) for node in nodes] == [[20, 50]] * 2

    on_nodes(scenario)


def test_verify_reads_a_share_against_its_own_digests(on_nodes):
    def scenario(cluster):
        save(cluster, nodes := cluster.start(), 10)
        cluster.end(nodes)
        assert cluster.command("verify", nodes[1].run).code == 0
        flip_bit(nodes[1].run / "step_10/rank_1.pt", keep_mtime=True)
        result = cluster.command("verify", nodes[1].run)
        assert result.code == 4 and "corrupt" in result.out

    on_nodes(scenario)
