"""A save is committed when the shares of all nodes pass as a whole, and is then an ordinary one."""

import argparse
import fnmatch
import io
import json
import math
import re
import zlib

import pytest
import torch
from safetensors.torch import save as as_safetensors
from support.driving import cli, listed
from support.mirrors import commits_in, mirrored_steps, send
from support.parts import full
from support.shares import files_in, row_of, save, serialised, share, steps_on

pytestmark = pytest.mark.integration

TRAINER_STATE = ["optimizer.pt", "scheduler.pt", "trainer_state.json", "training_args.bin"]


def split(whole, name, of_second, of_both=()):
    """Return the files of a real save as two nodes would have them."""
    files = files_in(whole, name)

    def having(patterns):
        return {file for file in files if any(fnmatch.fnmatch(file, f"*{pattern}") for pattern in patterns)}

    first = {file: content for file, content in files.items() if file not in having(of_second)}
    return first, {file: files[file] for file in having([*of_second, *of_both])}


def as_from_two_ranks(folder):
    arguments = torch.load(folder / "training_args.bin", weights_only=False)
    arguments.distributed_state = argparse.Namespace(num_processes=2)
    torch.save(arguments, folder / "training_args.bin")
    state = (folder / "rng_state.pth").rename(folder / "rng_state_0.pth")
    (folder / "rng_state_1.pth").write_bytes(state.read_bytes())


def record_of(mirror):
    (commit,) = commits_in(mirror).values()
    description = {k: v for k, v in commit["description"].items() if k != "node_ranks"}
    files = [(name, size, digest) for name, size, _, digest in commit["files"]]
    return description, commit["identity"], commit["signature"], commit["step"], sorted(files)


@pytest.mark.parametrize(
    ("script", "name", "of_second", "of_both"),
    [
        ("dcp_ranks sync", "step-10", ["__1_0.distcp"], []),
        ("hf_trainer plain", "checkpoint-2", ["rng_state_1.pth"], []),
        ("hf_trainer plain", "checkpoint-2", ["rng_state_1.pth"], TRAINER_STATE),
        pytest.param("deepspeed_ranks 2", "global_step*", ["pp_rank_1_*"], [], marks=pytest.mark.integration),
        pytest.param("deepspeed_ranks 3", "global_step*", ["pp_rank_1_*"], [], marks=pytest.mark.integration),
    ],
)
def test_the_commit_is_what_one_disk_with_all_files_would_make(
    on_nodes, real_run, tmp_path, script, name, of_second, of_both
):
    whole = real_run(script)
    name = min(whole.glob(name)).name
    if script.startswith("hf"):
        as_from_two_ranks(whole / name)
    shares = split(whole, name, of_second, of_both)
    if of_both:  # as it really differs from node to node
        shares[1][f"{name}/trainer_state.json"] += b"\n"

    def scenario(cluster):
        nodes = cluster.start()
        cluster.write(nodes[0].run, shares[0])
        cluster.pass_time(5)
        assert not commits_in(cluster.mirror)
        cluster.write(nodes[1].run, shares[1])
        assert cluster.end(nodes) == [0, 0]
        sent = [
            key
            for node in nodes
            for kind, key in node.requests
            if kind == "write_stream" and "/saves/" in key
        ]
        assert len(sent) == len(set(sent)) == len(files_in(whole, name))

    on_nodes(scenario)
    restored = cli("restore", tmp_path / "mirror", tmp_path / "laptop")
    assert restored.code == 0 and files_in(tmp_path / "laptop", name) == files_in(whole, name)
    assert [row["state"] for row in listed(tmp_path / "laptop")["checkpoints"]] == ["good"]
    (tmp_path / "other").mkdir()
    send(tmp_path / "laptop", tmp_path / "other")
    assert record_of(tmp_path / "mirror") == record_of(tmp_path / "other")


def test_nan_in_a_shard_whose_node_has_no_metadata_is_found_and_named(on_nodes, trained):
    first, second = split(trained("dcp_ranks sync"), "step-10", ["__1_0.distcp"])
    ((name, content),) = second.items()
    items = (
        torch.load(io.BytesIO(item), weights_only=False)
        for item in re.findall(rb"(?s).*?PK\x05\x06.{18}", content)
    )
    tensor = next(item for item in items if torch.is_tensor(item) and item.shape == (8, 8))
    raw, bad = (values.numpy().tobytes() for values in (tensor, torch.full_like(tensor, math.nan)))
    crcs = (zlib.crc32(data).to_bytes(4, "little") for data in (raw, bad))
    second = {name: content.replace(raw, bad).replace(*crcs)}

    def scenario(cluster):
        nodes = cluster.start()
        for node, files in zip(nodes, (first, second), strict=True):
            cluster.write(node.run, files)
        cluster.pass_time(20)
        assert not commits_in(cluster.mirror)
        for node in nodes:
            assert "nonfinite" in node.log and "0.weight" in node.log

    on_nodes(scenario)


@pytest.mark.parametrize("fault", ["torn", "flipped", "absent", "clash", "unrecognised"])
def test_a_fault_on_one_node_keeps_the_save_out_of_the_mirror_and_all_shares_on_the_disks(on_nodes, fault):
    ((name, content),) = share(20, 1).items()
    middle = content.index(full(20, "1", 64)["model"]["in.weight"].numpy().tobytes())
    files = {
        "torn": {name: content[:-30]},
        "flipped": {name: content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]},
        "absent": {},
        "clash": {name: content, "step_20/loader.json": b"1"},
        "unrecognised": {"step_20/events.out.tfevents.1": b"\0" * 99},
    }[fault]

    def scenario(cluster):
        nodes = cluster.start("--keep-latest=1")
        save(cluster, nodes, 10)
        cluster.write(
            nodes[0].run, share(20, 0) | ({"step_20/loader.json": b"0"} if fault == "clash" else {})
        )
        cluster.write(nodes[1].run, files)
        cluster.pass_time(45)
        assert mirrored_steps(cluster.mirror) == [10] and all(10 in steps_on(node) for node in nodes)
        wanted = {"torn": "cut short", "flipped": "CRC", "absent": "lacks", "clash": "other bytes on node 1"}
        assert cluster.end(nodes)[0] == (0 if fault == "absent" else 75)  # then it was no share
        assert wanted.get(fault, "look like no save") in nodes[0].log

    on_nodes(scenario)


def test_a_share_that_looks_whole_is_never_good(on_nodes):
    def scenario(cluster):
        nodes = cluster.start()
        save(cluster, nodes, 10)
        nodes[0].kill()
        save(cluster, nodes, 20, commits=False)  # no ckptd has seen it yet
        for step in (10, 20):
            assert row_of(cluster, nodes[0], step)["state"] == "unreadable"
        assert cluster.command("resume", nodes[0].run).code == 4
        assert cluster.command("export", nodes[0].run, "-o", cluster.root / "out").code
        (cluster.root / "other").mkdir()
        sent = cluster.command("run", "--once", nodes[0].run, "--mirror", cluster.root / "other")
        assert sent.code == 75 and not commits_in(cluster.root / "other")
        assert cluster.command("resume", nodes[0].run, "--mirror", cluster.mirror).path.name == "step_10"
        assert len(files_in(nodes[0].run, "step_10")) == 2

    on_nodes(scenario)


def test_shares_that_are_copied_into_one_folder_are_an_ordinary_save(on_nodes):
    def scenario(cluster):
        save(cluster, nodes := cluster.start(), 10)
        cluster.end(nodes)
        cluster.write(nodes[0].run, share(10, 1))
        assert cluster.command("resume", nodes[0].run).path.name == "step_10"

    on_nodes(scenario)


@pytest.mark.parametrize("writer", [0, 1])
@pytest.mark.parametrize("name", ["step_{}.pt", "last.pt"])
def test_a_save_that_one_node_writes_for_all_is_an_ordinary_one(on_nodes, writer, name):
    def scenario(cluster):
        nodes = cluster.start()
        for step in (10, 20):
            cluster.write(nodes[writer].run, {name.format(step): serialised(full(step, step=step))})
            cluster.until(lambda step=step: step in mirrored_steps(cluster.mirror))
        assert row_of(cluster, nodes[writer], 20)["state"] == "good" and cluster.end(nodes) == [0, 0]
        nodes = cluster.start()
        assert [node.resumed_from for node in nodes] == [name.format(20)] * 2
        cluster.write(nodes[writer].run, {name.format(30): serialised(full(30, step=30))})
        assert cluster.end(nodes) == [0, 0] and 30 in mirrored_steps(cluster.mirror)
        assert not any("problem" in node.log for node in cluster.every)

    on_nodes(scenario)


def test_a_file_that_only_has_a_rank_and_the_step_goes_with_the_save(on_nodes):
    def scenario(cluster):
        nodes = cluster.start()
        for step in (10, 20):
            rng = [
                {f"rng_step_{step}_rank{r}.pt": serialised({"rng": torch.get_rng_state()})} for r in range(2)
            ]
            cluster.write(nodes[0].run, {f"model_step_{step}.pt": serialised(full(step))} | rng[0])
            cluster.write(nodes[1].run, rng[1])
            cluster.until(lambda step=step: step in mirrored_steps(cluster.mirror))
        assert cluster.end(nodes) == [0, 0]
        assert [len(commit["files"]) for commit in commits_in(cluster.mirror).values()] == [3, 3]

    on_nodes(scenario)


@pytest.mark.parametrize("says_its_step", [True, False])
def test_a_name_that_all_nodes_overwrite_is_committed_only_with_one_step(on_nodes, says_its_step):
    def version(step, rank):
        more = {"step": step} if says_its_step else {}
        return {f"last_rank{rank}.pt": serialised(full(step, rank, **more))}

    wanted = version(30, 0) | version(30, 1)

    def scenario(cluster):
        nodes = cluster.start()
        for node in nodes:
            cluster.write(node.run, version(10, node.rank))
        cluster.pass_time(35)
        cluster.write(nodes[0].run, version(20, 0))
        cluster.pass_time(35)
        assert mirrored_steps(cluster.mirror) == [10] * says_its_step
        cluster.write(nodes[1].run, version(20, 1))
        assert cluster.end(nodes) == [0 if says_its_step else 75] * 2
        assert mirrored_steps(cluster.mirror) == [10, 20] * says_its_step
        if says_its_step:  # each node now has the other's old file beside its own new one
            for node in (nodes := cluster.start()):
                cluster.write(node.run, version(30, node.rank))
            assert cluster.end(nodes) == [0, 0] and 30 in mirrored_steps(cluster.mirror)
            for node in cluster.start():
                assert {name: (node.run / name).read_bytes() for name in wanted} == wanted

    on_nodes(scenario)


def test_the_final_model_and_the_files_beside_the_saves_come_back_on_every_node(on_nodes):
    beside = {"config.json": b'{"model_type": "gpt2"}', "model.safetensors": as_safetensors(full(1)["model"])}

    def scenario(cluster):
        save(cluster, nodes := cluster.start(), 10)
        cluster.write(nodes[0].run, beside)
        assert cluster.end(nodes) == [0, 0]
        cluster.lose(0, 1)
        for node in cluster.start():
            assert {name: (node.run / name).read_bytes() for name in beside} == beside

    on_nodes(scenario)


def test_ls_and_status_name_the_nodes_that_a_save_waits_for(on_nodes):
    def scenario(cluster):
        status = cluster.root / "status.json"
        nodes = [cluster.node(0, "--status-file", status), cluster.node(1), cluster.node(2)]
        cluster.wait_for_trainers(nodes)

        def waits_for(ranks, text):
            cluster.pass_time(6)
            (run,) = json.loads(status.read_text())["runs"]
            assert run["mirror"]["waits_for_nodes"] == ranks
            assert text in cluster.command("ls", nodes[0].run).out
            assert (
                not ranks
                or text.replace("waiting", "waits") in cluster.command("status", "--status-file", status).out
            )

        save(cluster, nodes, 10)
        cluster.write(nodes[0].run, share(20, 0))
        waits_for([1, 2], "waiting for nodes 1, 2")
        nodes[2].delay = 10
        save(cluster, nodes[1:], 20, commits=False)
        waits_for([2], "waiting for node 2")
        cluster.pass_time(5)
        waits_for([], "the share of node 0 of 3, committed")

    on_nodes(scenario, nodes=3)


def test_on_a_slow_link_all_nodes_send_the_same_save_and_then_the_newest(on_nodes):
    def scenario(cluster):
        nodes = cluster.start("--keep-latest=1", "--set=mirror.keep.latest=1")
        save(cluster, nodes, 10)
        nodes[1].delay, seen = 15, {10}
        for step in range(20, 140, 10):
            save(cluster, nodes, step, commits=False)
            cluster.pass_time(4)
            seen |= set(mirrored_steps(cluster.mirror))
        assert 3 <= len(seen) <= 5
        assert cluster.end(nodes) == [0, 0] and mirrored_steps(cluster.mirror) == [130]

    on_nodes(scenario)


def test_a_share_that_is_rotated_away_before_it_is_sent_holds_up_no_later_save(on_nodes):
    def scenario(cluster):
        nodes = cluster.start()
        save(cluster, nodes, 10)

        def rotate(kind, key):
            if kind == "write" and key.endswith("request.json") and (nodes[1].run / "step_20").exists():
                (nodes[1].run / "step_20/rank_1.pt").unlink()
                (nodes[1].run / "step_20").rmdir()
                cluster.notify(nodes[1].run)

        nodes[0].on_request = rotate
        save(cluster, nodes, 20, commits=False)
        cluster.pass_time(10)
        save(cluster, nodes, 30)
        assert cluster.end(nodes) == [0, 0] and mirrored_steps(cluster.mirror) == [10, 30]

    on_nodes(scenario)


def test_after_sigterm_the_last_save_is_committed_although_one_trainer_ends_late(on_nodes):
    def scenario(cluster):
        nodes = cluster.start()
        save(cluster, nodes, 10)
        cluster.write(nodes[0].run, share(20, 0))
        nodes[0].terminate()
        cluster.pass_time(25)
        cluster.write(nodes[1].run, share(20, 1))
        nodes[1].terminate()
        assert cluster.end(nodes) == [143, 143] and mirrored_steps(cluster.mirror) == [10, 20]

    on_nodes(scenario)


@pytest.mark.parametrize("dying", [0, 1])
def test_a_node_whose_partner_has_died_ends_within_a_minute_or_so(on_nodes, dying):
    def scenario(cluster):
        nodes = cluster.start()
        save(cluster, nodes, 10)
        nodes[dying].kill()
        save(cluster, nodes, 20, commits=False)
        began, other = cluster.clock.elapsed, nodes[1 - dying]
        assert cluster.end([other]) == [75] and cluster.clock.elapsed < began + 90
        assert "lacks step_20" in other.log and steps_on(other) == [10, 20]

    on_nodes(scenario)


def test_one_node_commits_all_saves_although_another_has_more_files_of_a_later_one(on_nodes):
    def scenario(cluster):
        nodes = cluster.start()
        save(cluster, nodes, 10)
        cluster.write(nodes[1].run, {"step_20/notes.txt": b"seen"})
        save(cluster, nodes, 20)
        assert cluster.end(nodes) == [0, 0]
        assert len({commit["writer"] for commit in commits_in(cluster.mirror).values()}) == 1

    on_nodes(scenario)


def test_the_first_save_waits_for_a_node_that_is_minutes_late(on_nodes):
    def scenario(cluster):
        nodes = cluster.start()
        cluster.write(nodes[0].run, share(10, 0))
        cluster.pass_time(100)
        assert not commits_in(cluster.mirror)
        save(cluster, nodes[1:], 10)
        assert [len(commit["files"]) for commit in commits_in(cluster.mirror).values()] == [2]

    on_nodes(scenario)


def test_a_rank_that_saves_for_all_under_its_number_is_believed_at_its_second_save(on_nodes):
    def scenario(cluster):
        nodes = cluster.start()
        save(cluster, nodes[:1], 10, commits=False)
        save(cluster, nodes[:1], 20, commits=False)
        cluster.until(lambda: 10 in mirrored_steps(cluster.mirror))
        save(cluster, nodes[:1], 30)
        assert cluster.end(nodes) == [0, 0] and mirrored_steps(cluster.mirror) == [10, 20, 30]

    on_nodes(scenario)


@pytest.mark.parametrize("later", [(), (30,)])
@pytest.mark.parametrize("disks", [(0, 1), (1, 0)])
def test_earlier_saves_that_a_kill_has_left_unsent_follow_after_the_start(on_nodes, disks, later):
    def scenario(cluster):
        save(cluster, nodes := cluster.start(), 10, commits=False)
        save(cluster, nodes, 20)
        assert mirrored_steps(cluster.mirror) == [20]  # the first still waits to settle
        for node in nodes:
            node.kill()
        nodes = cluster.start(disks=disks)
        for step in later:
            save(cluster, nodes, step)
        assert cluster.end(nodes) == [0, 0] and mirrored_steps(cluster.mirror) == [10, 20, *later]

    on_nodes(scenario)
