"""A real job under `exec --watch --mirror` is killed, and its disk deleted. It ends as it would have."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch
from support.driving import spawn
from support.processes import CKPTD, ROOT
from support.saves import assert_same_bits
from support.servers import BUCKET, Minio

MOMENTS = [
    *(("saving", step) for step in (10, 30, 50, 60)),
    *(("uploading", step) for step in (10, 20, 40)),
    *(("committed", step) for step in (10, 30, 40)),
]
IN_CI = {("trainer", "uploading", 20)}
LAST_FILE = {"trainer": "trainer_state.json", "dcp": ".metadata"}


def job(kind, run, weights):
    return [sys.executable, "-m", "runs.long_job", kind, run, weights]


@pytest.fixture
def uninterrupted(tmp_path_factory, kind):
    base = tmp_path_factory.getbasetemp()
    weights = (base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / f"{kind}-weights.pt"
    with weights.with_suffix(".lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not weights.exists():
            subprocess.run(job(kind, tmp_path_factory.mktemp("run"), weights), cwd=ROOT / "tests", check=True)
    return torch.load(weights)


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = Minio(tmp_path / "server")
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    yield server
    server.kill()


def steps_with(client, pattern):
    keys = [
        stored_object["Key"] for stored_object in client.list_objects_v2(Bucket=BUCKET).get("Contents", ())
    ]
    return {int(match[1]) for key in keys if (match := re.search(pattern, key))}


def kill_at(process, has_come):
    """Kill the job and all its processes at a moment that is still there once they have been stopped."""
    while process.poll() is None:
        if has_come():
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            for act in ("suspend", None):
                act = act or ("kill" if has_come() else "resume")
                for relative in family:
                    with suppress(psutil.NoSuchProcess):
                        getattr(relative, act)()
            if act == "kill":
                return psutil.wait_procs(family, 5)
        time.sleep(0.002)
    raise AssertionError("the job ended before the moment came")


@pytest.mark.parametrize(
    ("kind", "when", "step"),
    [
        pytest.param(*case, marks=pytest.mark.integration if case in IN_CI else pytest.mark.campaign)
        for case in ((kind, *moment) for kind in LAST_FILE for moment in MOMENTS)
    ],
)
def test_it_ends_on_the_weights_of_an_uninterrupted_run(tmp_path, server, uninterrupted, kind, when, step):
    disk, weights, client = tmp_path / "disk", tmp_path / "weights.pt", server.client()
    run, line = (
        disk / "gpt",
        ["--watch", "--mirror", f"{server.url}/gpt", "--resume-flag=--resume_from_checkpoint"],
    )

    def committed():
        return steps_with(client, r"/commit-(\d+)")

    def has_come():
        if when == "saving":
            saves = (path for path in run.glob("checkpoint-*") if int(path.name.partition("-")[2]) >= step)
            return any(not (path / LAST_FILE[kind]).exists() for path in saves)
        time.sleep(0.02)
        under_way = {
            uploaded
            for uploaded in steps_with(client, r"/saves/(\d+)")
            if uploaded > max(committed(), default=0)
        }
        return max(under_way if when == "uploading" else committed(), default=0) >= step

    limit = ["--set", "mirror.limit=30MB/s"]
    command = [*CKPTD, "exec", run, *line, *limit, "--", *job(kind, run, weights)]
    kill_at(subprocess.Popen(command, cwd=ROOT / "tests"), has_come)
    shutil.rmtree(disk)
    weights.unlink(missing_ok=True)
    newest = max(committed(), default=None)
    result = spawn("exec", run, *line, "--", *job(kind, run, weights), cwd=ROOT / "tests")
    print(f"{kind}, killed while {when} at {step} or later, went on from {newest}")
    assert result.code == 0, result.err
    assert (f"resuming from {run}/checkpoint-{newest}\n" if newest else "from scratch") in result.err
    assert_same_bits(torch.load(weights), uninterrupted)
    assert 70 in committed()
