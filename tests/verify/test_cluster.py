"""A real two-node Ray cluster, in a network namespace that has only loopback."""

import importlib
import logging
import os
import threading

import pytest
import torch
from support.driving import cli, index_of, spawn
from support.processes import with_only_loopback
from support.saves import flip_bit, state_at

from ckptd.model.files import ReadOptions
from ckptd.planner.reads import request_for
from ckptd.resume.target import locate
from ckptd.verify import cluster
from ckptd.verify.examine import examine


def write_shards(run):
    for step, fault in ((1, None), (2, "nan"), (3, "flip")):
        (folder := run / f"step_{step}").mkdir(parents=True)
        for rank in range(48):
            torch.save(
                state_at(step, size=200_000, seed=100 * step + rank, nan=fault == "nan" and rank == 40),
                folder / f"rank_{rank}.pt",
            )
    flip_bit(folder / "rank_33.pt")
    return run


def essence(reading):
    return reading.findings, reading.digests, reading.nonfinite, reading.checks


def test_an_unreachable_cluster_is_no_verdict(run):
    def scenario():
        result = cli("resume", write_shards(run), "--ray", "127.0.0.1:6379")
        assert result.path.name == "step_1" and "reading on this host" in result.err

    with_only_loopback(scenario)


@pytest.mark.integration
def test_verdicts_equal_the_local_ones_also_when_a_node_is_killed(run):
    def scenario():
        import ray
        from ray.cluster_utils import Cluster

        target = locate(write_shards(run), ReadOptions())
        requests = [
            request_for(candidate) for _, candidate in sorted(target.runs[0].snapshot().candidates.items())
        ]
        local = [essence(examine(request)) for request in requests]
        assert [(bool(findings), bool(nonfinite)) for findings, _, nonfinite, _ in local] == [
            (False, False),
            (False, True),
            (True, False),
        ]

        nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        try:
            second = nodes.add_node(num_cpus=1)
            nodes.wait_for_nodes()
            for command in (["resume", run], ["run", run, "--once", "--set", "export=none"]):
                result = spawn(*command, "--ray", nodes.address)
                assert result.code == 0 and "on this host" not in result.err, result.err
            assert [entry["state"] for entry in index_of(run)["checkpoints"]] == [
                "corrupt",
                "nonfinite",
                "good",
            ]

            def never_here(blocks):
                assert not list(blocks), "the cluster must do the reading"
                return iter(())

            started = run.parent / "started"
            victim = second.node_id

            def read_and_hang_on_the_second_node(*arguments):
                if os.path.exists(f"{started}.armed") and ray.get_runtime_context().get_node_id() == victim:
                    started.touch()
                    threading.Event().wait()
                return importlib.import_module("ckptd.verify.cluster").read_batch(
                    *arguments
                )  # the node's own

            cluster.read_batch = read_and_hang_on_the_second_node
            logging.getLogger("ckptd").handlers = [logging.StreamHandler()]
            cluster.in_threads, on_cluster = never_here, cluster.executor_for(nodes.address)
            assert [essence(examine(request, on_cluster)) for request in requests] == local

            def kill_midway():
                while not started.exists():
                    threading.Event().wait(0.05)
                nodes.remove_node(second, allow_graceful=False)

            open(f"{started}.armed", "w").close()
            threading.Thread(target=kill_midway, daemon=True).start()
            assert [essence(examine(request, on_cluster)) for request in requests] == local
            assert started.exists()
        finally:
            ray.shutdown()
            nodes.shutdown()

    with_only_loopback(scenario)
