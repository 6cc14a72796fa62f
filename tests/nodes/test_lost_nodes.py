"""Real torchrun jobs on two nodes lose disks, and come back with swapped ranks. No bit changes."""

import fcntl
import os
import re
import subprocess
import sys
import time

import pytest
import torch
from support.driving import spawn
from support.node_processes import Job, send_to
from support.processes import ROOT, until, with_only_loopback
from support.saves import assert_same_bits
from support.servers import BUCKET, Minio, free_port

# When the job is killed, which disks are lost, and whether the ranks are then swapped.
MOMENTS = [
    ("saving", 10, (1,), False),
    ("saving", 30, (0,), True),
    ("saving", 50, (0, 1), False),
    ("saving", 60, (1,), True),
    ("uploading", 10, (0,), False),
    ("uploading", 20, (1,), True),
    ("uploading", 40, (0, 1), False),
    ("committed", 10, (1,), False),
    ("committed", 30, (0,), True),
    ("committed", 40, (0, 1), False),
    ("uploading", 30, (), True),
]
IN_CI = {("dcp", "uploading", 20)}
LAST_FILE = {"trainer": "trainer_state.json", "each-node": "trainer_state.json", "dcp": ".metadata"}


def torchrun(kind, rank, port, run, weights):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    return [*launcher, "-m", "runs.long_job", kind, run, weights]


def train_without_ckptd(kind, folder, weights):
    port = free_port()
    commands = [torchrun(kind, rank, port, folder / "run", weights) for rank in range(2)]
    nodes = [subprocess.Popen(command, cwd=ROOT / "tests") for command in commands]
    assert [node.wait() for node in nodes] == [0, 0]


@pytest.fixture
def uninterrupted(tmp_path_factory, monkeypatch, kind):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    base, kind = tmp_path_factory.getbasetemp(), kind.replace("each-node", "trainer")
    weights = (base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / f"{kind}-on-nodes.pt"
    with weights.with_suffix(".lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not weights.exists():
            with_only_loopback(train_without_ckptd, kind, tmp_path_factory.mktemp("run"), weights)
    return weights


def steps_with(client, pattern):
    keys = [found["Key"] for found in client.list_objects_v2(Bucket=BUCKET).get("Contents", ())]
    return {int(match[1]) for key in keys if (match := re.search(pattern, key))}


def kill_at(nodes, has_come):
    """Kill every process of the job at a moment that is still there once they have been stopped."""
    family, listed_at = [], 0
    while all(node.process.poll() is None for node in nodes):
        if time.monotonic() > listed_at + 0.5:  # listing them takes longer than a save
            family, listed_at = [process for node in nodes for process in node.family()], time.monotonic()
        if has_come():
            send_to(family, "suspend")
            if has_come():
                return [node.kill() for node in nodes]
            send_to(family, "resume")
        time.sleep(0.002)
    raise AssertionError("the job ended before the moment came\n" + "\n".join(node.log for node in nodes))


def hold_trainers_until(nodes, is_committed):
    """Pause after the first save, since so short a job can end before the daemon's first upload."""
    until(lambda: " checked " in nodes[0].log + nodes[1].log, 120)
    trainers = [p for node in nodes for p in node.family()[1:] if "runs.long_job" in p.cmdline()]
    send_to(trainers, "suspend")
    until(is_committed, 120)
    send_to(trainers, "resume")


def lose_and_go_on(job, client, kind, when, step, lost, swaps):
    weights = job.folder / "weights.pt"

    def start(disks, *flags):
        port, flags = free_port(), ["--resume-flag=--resume_from_checkpoint", "--keep-latest=2", *flags]
        commands = [torchrun(kind, rank, port, job.run_on(disk), weights) for rank, disk in enumerate(disks)]
        return [
            job.node(rank, *flags, disk=disk, command=commands[rank], cwd=ROOT / "tests")
            for rank, disk in enumerate(disks)
        ]

    def committed():
        return steps_with(client, r"/commit-(\d+)")

    def has_come():
        if when == "saving":
            saves = (p for p in job.run_on(0).glob("checkpoint-*") if int(p.name.partition("-")[2]) >= step)
            return any(not (path / LAST_FILE[kind]).exists() for path in saves)
        time.sleep(0.02)
        newest = max(committed(), default=0)
        under_way = {sent for sent in steps_with(client, r"/saves/(\d+)") if sent > newest}
        return max(under_way if when == "uploading" else committed(), default=0) >= step

    nodes = start((0, 1), "--set", "mirror.limit=15MB/s")
    if step > 10:
        hold_trainers_until(nodes, committed)
    kill_at(nodes, has_come)
    job.lose(*lost)
    weights.unlink(missing_ok=True)
    before = max(committed(), default=0)
    # With many shares and no commit, a start from scratch takes a person's word.
    nodes = start((1, 0) if swaps else (0, 1), *["--allow-fresh-start"] * (not before))
    assert [node.wait() for node in nodes] == [0, 0], "\n".join(node.log for node in nodes)
    (point,) = {re.search(r"resuming from .*-(\d+)\n|from scratch", node.log)[1] for node in nodes}
    print(f"{kind}, killed while {when} at {step} or later with {before} committed, went on from {point}")
    assert int(point or 0) >= before + (not lost)
    assert 70 in committed()
    return weights


@pytest.mark.parametrize(
    ("kind", "when", "step", "lost", "swaps"),
    [
        pytest.param(*case, marks=pytest.mark.integration if case[:3] in IN_CI else pytest.mark.campaign)
        for case in ((kind, *moment) for kind in LAST_FILE for moment in MOMENTS)
    ],
)
def test_it_ends_on_the_weights_of_an_uninterrupted_run(
    tmp_path, uninterrupted, kind, when, step, lost, swaps
):
    def scenario():  # torchrun listens on every address, so it gets a network of its own
        server = Minio(tmp_path / "server")
        os.environ |= server.variables
        job = Job(tmp_path, f"{server.url}/gpt")
        try:
            weights = lose_and_go_on(job, server.client(), kind, when, step, lost, swaps)
            assert_same_bits(torch.load(weights), torch.load(uninterrupted))
            restored = spawn("restore", job.mirror, tmp_path / "laptop")
            assert restored.code == 0, restored.err
            verified = spawn("verify", tmp_path / "laptop/checkpoint-70")
            assert verified.code == 0 and "good" in verified.out, verified.out
        finally:
            job.kill()
            server.kill()
            sys.stdout.flush()

    with_only_loopback(scenario)
