"""How the time and the requests of `exec --nodes` grow with the number of nodes, on a folder mirror."""

import importlib
import itertools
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
    yield "Start", "Nodes", "Together", "Each by itself", "Requests of node 0", "Of each other node"
    for start, count in itertools.product(("From scratch", "From a commit, on empty disks"), COUNTS):
        folders = (
            _with_mirror(scratch / f"{start}-{count}-{trial}", start != "From scratch")
            for trial in itertools.count()
        )
        trials = [_start(next(folders), count, True) for _ in range(TRIALS)]
        together = statistics.median(seconds for seconds, _ in trials)
        # The nodes share this machine's cores, so even their own work takes longer when there are more.
        alone = statistics.median(_start(next(folders), count, False)[0] for _ in range(TRIALS))
        first = statistics.median(requests[0] for _, requests in trials)
        others = statistics.median(number for _, requests in trials for number in requests[1:])
        yield start, count, f"{together:.2f} s", f"{alone:.2f} s", first, others


def _with_mirror(folder, has_a_commit):
    (folder / "mirror").mkdir(parents=True)
    if has_a_commit:
        if not (source := folder.parent / "source").exists():
            source.mkdir()
            subprocess.run(list(map(str, with_torch("write_shards", source / "step_1", 1e5, 1))), check=True)
        flags = ["--once", "--settle=0", "--set=export=none", f"--mirror={folder / 'mirror'}"]
        subprocess.run([*CKPTD, "run", source, *flags], check=True, stderr=subprocess.DEVNULL)
    return folder


def _start(folder, count, is_together):
    """Return the time from the nodes' common start until the last may launch, and each node's requests."""
    gate, opener = os.pipe()
    children = []
    for rank in range(count):
        if not (child := os.fork()):
            os.close(opener)
            _be_a_node(folder, rank, count if is_together else None, gate)
        children.append(child)
    time.sleep(1)
    began = time.time()
    os.close(opener)
    assert not any(os.waitpid(child, 0)[1] for child in children)
    os.close(gate)
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]
    return max(when for when, _ in reports) - began, [requests for _, requests in reports]


def _be_a_node(folder, rank, count, gate):
    """Run the command up to the point at which it would launch its trainer. `count` is for --nodes."""
    from ckptd.cli.main import main
    from ckptd.job import exec as job
    from ckptd.job import node_job
    from ckptd.mirror.remote.folder_store import FolderStore

    requests = []

    def counting(method):
        return lambda *arguments: requests.append(1) or method(*arguments)

    def report(*_):
        (folder / f"{rank}.json").write_text(json.dumps([time.time(), len(requests)]))
        os._exit(0)

    for name in _REQUESTS:
        setattr(FolderStore, name, counting(getattr(FolderStore, name)))
    job.wait_for_old_trainers = node_job.wait_for_old_trainers = lambda *_: os.read(gate, 1)
    job.Job._launch = report
    os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    try:
        flags = [f"--nodes={count}", f"--node-rank={rank}"] if count else []
        flags += [f"--mirror={folder / 'mirror'}", "--weights"]
        main(["exec", str(folder / f"disk{rank}/run"), *flags, "--", "true"])
    finally:
        os._exit(1)
