"""How the time and the requests of `exec --nodes` grow with the number of nodes, on a folder mirror."""

import importlib
import json
import os
import pkgutil
import statistics
import subprocess
import time

from benchmarks.measure import CKPTD, with_torch

COUNTS, TRIALS = (4, 32), 5
_REQUESTS = ("children", "read", "write", "create", "write_stream", "delete", "delete_below")


def nodes(scratch):
    import ckptd

    # The nodes are forked with all modules loaded, so that Python's start-up does not count.
    for module in pkgutil.walk_packages(ckptd.__path__, "ckptd."):
        if not module.name.startswith(("ckptd.torch", "ckptd.__main__")):
            importlib.import_module(module.name)
    yield "Start", "Nodes", "Agreeing", "Times that of 4", "Requests of node 0", "Of each other node"
    for start in ("From scratch", "From a commit, on empty disks"):
        times = []
        for count in COUNTS:
            folders = (scratch / f"{start}-{count}-{trial}" for trial in range(TRIALS))
            trials = [_agree(_with_mirror(folder, start != "From scratch"), count) for folder in folders]
            times.append(statistics.median(seconds for seconds, _ in trials))
            first = statistics.median(requests[0] for _, requests in trials)
            others = statistics.median(number for _, requests in trials for number in requests[1:])
            yield start, count, f"{times[-1]:.2f} s", f"{times[-1] / times[0]:.1f}", first, others


def _with_mirror(folder, has_a_commit):
    (folder / "mirror").mkdir(parents=True)
    if has_a_commit:
        if not (source := folder.parent / "source").exists():
            source.mkdir()
            subprocess.run(list(map(str, with_torch("write_shards", source / "step_1", 1e5, 1))), check=True)
        flags = ["--once", "--settle=0", "--set=export=none", f"--mirror={folder / 'mirror'}"]
        subprocess.run([*CKPTD, "run", source, *flags], check=True, stderr=subprocess.DEVNULL)
    return folder


def _agree(folder, count):
    """Return the time from the nodes' common start until the last may launch, and each node's requests."""
    gate, opener = os.pipe()
    children = []
    for rank in range(count):
        if not (child := os.fork()):
            os.close(opener)
            _be_a_node(folder, rank, count, gate)
        children.append(child)
    time.sleep(1)
    began = time.time()
    os.close(opener)
    assert not any(os.waitpid(child, 0)[1] for child in children)
    os.close(gate)
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]
    return max(when for when, _ in reports) - began, [requests for _, requests in reports]


def _be_a_node(folder, rank, count, gate):
    """Run the command up to the point at which it would launch its trainer."""
    from ckptd.cli.main import main
    from ckptd.job.node_job import NodeJob
    from ckptd.mirror.remote.folder_store import FolderStore

    requests, agree = [], NodeJob._agree

    def counting(method):
        return lambda *arguments: requests.append(1) or method(*arguments)

    def agree_and_report(job, holds):
        os.read(gate, 1)
        agree(job, holds)
        (folder / f"{rank}.json").write_text(json.dumps([time.time(), len(requests)]))
        os._exit(0)

    for name in _REQUESTS:
        setattr(FolderStore, name, counting(getattr(FolderStore, name)))
    NodeJob._agree = agree_and_report
    os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    try:
        flags = [f"--nodes={count}", f"--node-rank={rank}", f"--mirror={folder / 'mirror'}", "--weights"]
        main(["exec", str(folder / f"disk{rank}/run"), *flags, "--", "true"])
    finally:
        os._exit(1)
