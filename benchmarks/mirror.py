"""Uploads and restores beside rclone and s5cmd, on a MinIO on loopback. `make servers` fetches all three."""

import itertools
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import psutil

from benchmarks.measure import CKPTD, REPEATS, cost_of, family_cost_of, warm, with_torch

sys.path.append(str(Path(__file__).parents[1] / "tests"))


def _start_server(scratch):
    from support.servers import Minio

    server = Minio(scratch / "server")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ |= server.variables
    return server


def twins(scratch):
    yield "On the disk", "Bytes over the network", "Time"
    server, run = _start_server(scratch), scratch / "run"
    try:
        run.mkdir()
        cost_of(with_torch("write_file", run / "epoch=1-step=10.ckpt", 1e9, 300, "float32"))
        for label, folder in (("One save of 1 GB", "one"), ("The same, and a copy as `last.ckpt`", "two")):
            once = [*CKPTD, "run", run, "--once", "--settle", "0", "--set", "export=none"]
            cost_of(once)
            before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
            seconds = cost_of([*once, "--mirror", f"{server.url}/{folder}"]).seconds
            sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before
            yield label, f"{sent / 1e9:.2f} GB", f"{seconds:.1f} s"
            shutil.rmtree(run / ".ckptd")
            shutil.copy(run / "epoch=1-step=10.ckpt", run / "last.ckpt")
    finally:
        server.kill()


def mirror(scratch):
    from support.servers import BUCKET

    yield "Work", "ckptd", "Its memory", "`rclone copy`", "`s5cmd cp`", "Times rclone's speed"
    server = _start_server(scratch)
    endpoint = server.variables["AWS_ENDPOINT_URL"]
    remote = {"TYPE": "s3", "PROVIDER": "Minio", "ENV_AUTH": "true", "ENDPOINT": endpoint}
    os.environ |= {f"RCLONE_CONFIG_M_{name}": value for name, value in remote.items()}
    rclone, s5cmd = (
        ["rclone", "--config", os.devnull, "copy"],
        ["s5cmd", "--log", "error", "--endpoint-url", endpoint],
    )
    run, target = scratch / "run", scratch / "restored"
    try:
        for label, shards in (("one 2 GB file", 1), ("64 shards, 2 GB", 64)):
            run.mkdir()
            subprocess.run(
                list(map(str, with_torch("write_shards", run / "step_1", 2e9, shards))), check=True
            )
            # The daemon verifies each save anyway, mirror or not.
            quiet = ["--once", "--settle", "0", "--set", "export=none"]
            subprocess.run([*CKPTD, "run", run, *quiet], check=True, stderr=subprocess.DEVNULL)
            save, bucket = run / "step_1", server.url
            uploads = {
                "ckptd": [*CKPTD, "run", run, *quiet, "--mirror", f"{bucket}/ckptd"],
                "rclone": [*rclone, save, f"m:{BUCKET}/rclone"],
                "s5cmd": [*s5cmd, "cp", f"{save}/", f"{bucket}/s5cmd/"],
            }
            restores = {
                "ckptd": [*CKPTD, "restore", f"{bucket}/ckptd", target],
                "rclone": [*rclone, f"m:{BUCKET}/rclone", target],
                "s5cmd": [*s5cmd, "cp", f"{bucket}/s5cmd/*", f"{target}/"],
            }
            costs = {"Upload": {name: [] for name in uploads}, "Restore": {name: [] for name in uploads}}
            for _, name in itertools.product(range(REPEATS), uploads):
                for work, command in (("Upload", uploads[name]), ("Restore", restores[name])):
                    warm(save)
                    os.sync()
                    costs[work][name].append(family_cost_of(command))
                shutil.rmtree(target)
                subprocess.run([*s5cmd, "rm", f"{bucket}/*"], check=True)
            for work, by_tool in costs.items():
                seconds = {name: statistics.median(c.seconds for c in runs) for name, runs in by_tool.items()}
                own, rival, other = (f"{duration:.1f} s" for duration in seconds.values())
                memory = f"{max(cost.memory for cost in by_tool['ckptd']):.0f} MB"
                yield (
                    f"{work}, {label}",
                    own,
                    memory,
                    rival,
                    other,
                    f"{seconds['rclone'] / seconds['ckptd']:.2f}",
                )
            shutil.rmtree(run)
    finally:
        server.kill()
