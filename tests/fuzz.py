"""python fuzz.py PARSER [libFuzzer flags]. Every input must end in a reading, and never in an exception."""

import contextlib
import json
import logging
import math
import os
import pickle
import random
import shutil
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import atheris
from support import events, trackers

with atheris.instrument_imports(include=["ckptd"]):
    from ckptd.cli import ls, resume
    from ckptd.discover.members import list_candidate
    from ckptd.errors import CkptdError
    from ckptd.export.convert import ExportRequest, export
    from ckptd.formats import limits
    from ckptd.formats.defects import Defect, OverLimit
    from ckptd.formats.event_file import EventFile
    from ckptd.formats.wandb_log import WandbLog
    from ckptd.layouts.layout import layouts
    from ckptd.model.files import CheckpointName, Naming
    from ckptd.model.records import CheckpointInfo, VerifyRequest
    from ckptd.scores.run_scores import LoggedScores
    from ckptd.store.documents import encode
    from ckptd.verify.blocks import read_block
    from ckptd.verify.examine import examine

    layouts()

parser = sys.argv.pop(1)
scratch = tempfile.TemporaryDirectory(dir="/dev/shm")
run, corpus = Path(scratch.name), Path(scratch.name, "corpus")
save = run / "step_1"
records = {}


def seeds():
    import argparse

    import numpy as np
    import torch
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import save

    base = torch.arange(12.0).view(3, 4)
    weights = {"a.weight": base.t(), "b.weight": base[1].bfloat16(), "c.bias": base.to(torch.float8_e5m2)}
    state = {"model": weights, "optimizer": {"param_groups": [], "state": {0: {"m": base}}}, "step": 1}
    extras = {
        "net": torch.nn.Linear(1, 1),
        "args": argparse.Namespace(a=[1]),
        "loss": np.float32(1),
        "s": base.to_sparse(),
    }
    if parser == "events":
        yield (Path(__file__).parent / "fixtures/tensorflow.tfevents").read_bytes()
        merged = events.event(3, 3, events.nested(5, events.image(300) + events.double("a", 0.1)))
        log = [events.header(), events.scalar("a", 1, 0.5), events.restart(2, 1), merged]
        yield from (b"".join(log), b"\xff\xff".join(record[12:-4] for record in (*log, log[1])))
    elif parser == "wandb":
        real = (Path(__file__).parent / "fixtures/run.wandb").read_bytes()
        row = {"val.loss": 0.5, "epoch": 1, "train/global_step": 2, "image._type": "a", "old": {"a": 1}}
        config = events.nested(17, events.nested(4, trackers.items({"output_dir": "."})))
        log = [
            config,
            trackers.step_metric("*", "epoch"),
            trackers.history(row, 0, 1),
            events.nested(18, b""),
        ]
        yield from (real[:3000], b"\xff\xff".join([*log, trackers.history({"a": 1}, 3, 2)]))
    elif parser == "commits":
        with tarfile.open(Path(__file__).parent / "fixtures/state-0.2.0.tar.gz") as archive:
            archive.extractall(run, filter="data")
        records.update({path: path.read_bytes() for path in sorted(run.glob("mirror/*/records/*.json"))})
        yield from (bytes([index]) + content for index, content in enumerate(records.values()))
    elif parser == "containers":
        with tarfile.open(Path(__file__).parent / "fixtures/containers.tar.gz") as archive:
            yield from (archive.extractfile(member).read() for member in archive if member.size < 20_000)
        arrays = {"a.weight": base.numpy().T, "net": extras["net"]}
        yield from (pickle.dumps(arrays, protocol) for protocol in (2, 4, 5))
        for savez in (np.savez, np.savez_compressed):
            savez(run / "seed.npz", **{"a.weight": base.numpy()})
            yield (run / "seed.npz").read_bytes()
    elif parser == "safetensors":
        yield save({name: weight.contiguous() for name, weight in weights.items()}, {"format": "pt"})
    elif parser == "dcp":
        dcp.save(state, checkpoint_id=run / "step_1", no_dist=True)
        yield (run / "step_1/.metadata").read_bytes()
    for protocol in (2, 4) if parser in ("pickle", "zip", "legacy") else ():
        options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": parser != "legacy"}
        torch.save(state | extras, run / "seed", **options)
        if parser != "pickle":
            yield (run / "seed").read_bytes()
            continue
        with zipfile.ZipFile(run / "seed") as archive:
            records.update({name: archive.read(name) for name in archive.namelist()})
        yield from (records["seed/data.pkl"], pickle.dumps({"a": [1, 2.0, {3}]}, protocol - 2))


def rows_of(file):
    curves = (curve for launch in file.launches for curve in launch.curves.items())
    return [(tag, curve.steps, repr(curve.values)) for tag, curve in curves]


def look_up_scores(setting, step):
    """Each call opens the stores anew, since a store reads the start of a log only once."""
    (logs := LoggedScores(run)).locate(setting, math.inf)
    logs.read(())
    for numbers in ((step, None), (None, 1), (3, 0)):
        logs.lookup(CheckpointInfo("", "", has_weights=True), *numbers, events.START + 2)
    logs.advice([events.START + 2])


def read_events(data):
    """Read it as a file and as the contents of sound records. Three ways of reading must agree."""
    path = run / "events.out.tfevents.1"
    for content in (data, b"".join(map(events.record, filter(None, data.split(b"\xff\xff"))))):
        path.write_bytes(content[: len(content) // 2])
        growing, whole = EventFile(path), EventFile(path)
        with contextlib.suppress(OverLimit):
            growing.update()
            events.append(path, content[len(content) // 2 :])
            growing.update(), whole.update()
            with mock.patch.object(EventFile, "_learn"):
                (decoded := EventFile(path)).update()
            assert rows_of(growing) == rows_of(whole) == rows_of(decoded)
        look_up_scores(None, step=1)


def read_wandb(data):
    """Read it as a file and as the contents of sound records, at once and as it grows. Then rank by it."""
    (path := run / "wandb/run-20260101_000000-a/run-a.wandb").parent.mkdir(parents=True, exist_ok=True)
    for content in (data, b":W&B\xe1\xbe\x00" + trackers.chunked(data.split(b"\xff\xff"), 7)):
        path.write_bytes(content[: len(content) // 2])
        growing, whole = WandbLog(path), WandbLog(path)
        with contextlib.suppress(Defect):
            growing.update()
            events.append(path, content[len(content) // 2 :])
            growing.update(), whole.update()
            assert rows_of(growing) == rows_of(whole)
        path.write_bytes(content)
        for setting in (None, "wandb#a"):
            look_up_scores(setting, step=2)


def with_another_value(data, max_size, seed):
    """Change one value of the JSON, since few changes of bytes would get past its parser."""
    chance, places = random.Random(seed), []

    def collect(parent):
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            if isinstance(parent[key], dict | list):
                collect(parent[key])

    with contextlib.suppress(ValueError, TypeError, IndexError, RecursionError):
        collect(document := json.loads(data[1:]))
        (parent, key), (other, other_key) = chance.choices(places, k=2)
        odd = [
            None,
            True,
            0,
            -1,
            2**70,
            1e308,
            float("nan"),
            "",
            "..",
            "../../x",
            "/x",
            "\0",
            "\ud800",
            [],
            {},
        ]
        if chance.random() < 0.9:
            parent[key] = chance.choice([*odd, json.loads(json.dumps(other[other_key]))])
            return (data[:1] + json.dumps(document).encode())[:max_size]
    return atheris.Mutate(data, max_size)


def read_mirror(data):
    """Put it in the place of one record, then list the mirror and resume from it on an empty disk."""
    if not data:
        return
    disk, before = run / "machine/disk", set(run.iterdir())
    shutil.rmtree(disk.parent, ignore_errors=True)
    for index, (path, content) in enumerate(records.items()):
        path.write_bytes(data[1:] if index == data[0] % len(records) else content)
    for command, flags in ((ls.command, ["--json"]), (resume.command, [])):
        with (
            contextlib.suppress(CkptdError, SystemExit),
            open(os.devnull, "w") as out,
            contextlib.redirect_stdout(out),
        ):
            command([*flags, str(disk), "--mirror", str(run / "mirror")], standalone_mode=False)
    assert set(run.iterdir()) <= before | {disk.parent}, "something was written outside the run's parent"


def read(data):
    if parser == "pickle":  # inside a zip with the right CRCs, or the parser would never see it
        with zipfile.ZipFile(save / "model.pt", "w") as archive:
            for name, content in (records | {"seed/data.pkl": data}).items():
                archive.writestr(name, content)
    else:
        (save / {"dcp": ".metadata", "safetensors": "model.safetensors"}.get(parser, "model.pt")).write_bytes(
            data
        )
    candidate = list_candidate(run, "step_1", CheckpointName("checkpoint", Naming.STEPPED, 1), ("step_1",))
    reading = examine(VerifyRequest(candidate, loose=True), lambda blocks: map(read_block, blocks))
    encode(reading)
    if reading.verified_at and not reading.findings and (reading.description.export_bytes or 0) < 1 << 20:
        with contextlib.suppress(CkptdError):
            export(ExportRequest(candidate, run / "out"))


limits.EVENT_BLOCK_BYTES = 256  # so that small inputs reach the code for long records
save.mkdir()
corpus.mkdir()
for number, seed in enumerate(seeds()):
    (corpus / str(number)).write_bytes(seed)
logging.disable()
atheris.Setup(
    [*sys.argv, "-timeout=30", "-rss_limit_mb=3000", str(corpus)],
    {"events": read_events, "wandb": read_wandb, "commits": read_mirror}.get(parser, read),
    **({"custom_mutator": with_another_value} if parser == "commits" else {}),
)
atheris.Fuzz()
