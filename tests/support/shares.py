"""Writes the shares of saves on the nodes of a `Cluster`."""

import io
import json

import torch

from support.mirrors import mirrored_steps
from support.parts import full


def serialised(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def share(step, rank, role="", **more):
    """The files of one rank in a layout that ckptd does not know."""
    return {f"step_{step}/rank_{rank}.pt": serialised(full(step, f"{role}{rank}", width=64, **more))}


def save(cluster, nodes, step, commits=True, **more):
    for node in nodes:
        cluster.write(node.run, share(step, node.rank, **more))
    if commits:
        cluster.until(lambda: step in mirrored_steps(cluster.mirror))
        cluster.pass_time(3)


def files_in(folder, save):
    paths = (path for path in (folder / save).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def steps_on(node):
    return sorted(int(path.name.partition("_")[2]) for path in node.run.glob("step_*"))


def quarantined_on(node):
    return sorted(
        json.loads(path.read_text())["path"] for path in node.run.glob(".ckptd/quarantine/*/record.json")
    )


def row_of(cluster, node, step):
    (run,) = cluster.command("ls", node.run, "--json").json["runs"]
    return next(row for row in run["checkpoints"] if row["step"] == step)
