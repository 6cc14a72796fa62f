"""python with_trackers.py FUNCTION ARGUMENT...   The parts of `scores.py` that need the tests' writers."""

import json
import os
import statistics
import struct
import sys
import time
from pathlib import Path

import google_crc32c
from runs.tracked import ENVIRONMENT
from support import events, trackers
from support.driving import reconciler_of, settle
from support.saves import save_file_at, set_mtime

_SAVES = 20
_CONFIG = {"output_dir": "out"}


def _masked_crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _wandb_records(step):
    """The real package writes two summaries along with each row."""
    values = {"val_loss": 1 / step, "_runtime": step + 0.123456789}
    summary = trackers.items(values | {"_step": step, "_timestamp": events.START + step + 0.1234567})
    runtime = trackers.items({"_wandb.runtime": step, "_runtime": step})
    yield from (b"\x08\x09" + events.nested(3, content) for content in (runtime, summary))
    yield trackers.history(values, step, step + 0.1234567)


def _append_rows(kind, project, steps):
    if kind == "TensorBoard":
        events.masked_crc = _masked_crc
        (path,) = project.glob("out/events.*")
        events.append(path, b"".join(events.scalar("val_loss", step, 1 / step) for step in steps))
    elif kind == "W&B":
        (path,) = project.glob("wandb/*/*.wandb")
        records = (record for step in steps for record in _wandb_records(step))
        events.append(path, trackers.chunked(records, path.stat().st_size))
    elif kind == "MLflow files":
        lines = (f"{(events.START + step) * 1000} {1 / step} {step}\n" for step in steps)
        events.append(project / "mlruns/0" / ("a" * 32) / "metrics/val_loss", "".join(lines).encode())
    else:
        rows = (("val_loss", 1 / step, (events.START + step) * 1000, "a" * 32, step, 0) for step in steps)
        trackers.execute(project / "mlflow.db", "INSERT INTO metrics VALUES (?, ?, ?, ?, ?, ?)", rows)


def write_log(kind, folder, count):
    project, count = Path(folder), int(count)
    project.mkdir()
    if kind == "TensorBoard":
        events.write_log(project / "out")
    elif kind == "MLflow SQLite":
        import mlflow

        mlflow.MlflowClient(f"sqlite:///{project}/mlflow.db").search_experiments()
        columns = "run_uuid, start_time, status, lifecycle_stage, experiment_id"
        run = "a" * 32, events.START * 1000, "RUNNING", "active", 0
        trackers.execute(project / "mlflow.db", f"INSERT INTO runs ({columns}) VALUES (?, ?, ?, ?, ?)", [run])
        trackers.execute(
            project / "mlflow.db", "INSERT INTO params VALUES ('output_dir', 'out', ?)", [run[:1]]
        )
    else:
        (trackers.Wandb if kind == "W&B" else trackers.MlflowFiles)(project, config=_CONFIG)
    _append_rows(kind, project, range(1, count + 1))
    for step in range(count // _SAVES, count + 1, count // _SAVES):
        set_mtime(save_file_at(project / "out", step, size=8), events.START + step + 0.5)


def time_rescans(kind, folder, count):
    """Print the median time of a daemon's full pass after the log has gained ten rows."""
    daemon, times = reconciler_of(Path(folder, "out"), latest=_SAVES, metric="val_loss:min"), []
    assert not settle(daemon).problems
    for first in range(int(count) + 1, int(count) + 300, 10):
        _append_rows(kind, Path(folder), range(first, first + 10))
        began = time.perf_counter()
        settle(daemon)
        times.append(time.perf_counter() - began)
    daemon.close()
    print(statistics.median(times))


def log_steadily(folder):
    """Print the number of calls, and the times of the median and the slowest. It saves twice a second."""
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
    with mlflow.start_run():
        mlflow.log_param("output_dir", "live")
        began, times = time.perf_counter(), []
        for step in range(1, 3001):
            time.sleep(max(0, began + step / 100 - time.perf_counter()))
            called = time.perf_counter()
            mlflow.log_metric("val_loss", abs(step - 1000) + 1, step=step)
            times.append(time.perf_counter() - called)
            if step % 50 == 0:
                save_file_at(Path(folder, "live"), step, size=8)
    rate = len(times) / (time.perf_counter() - began)
    time.sleep(3)  # for the last save to be verified
    print(json.dumps([f"{len(times)}, at {rate:.0f} a second", statistics.median(times), max(times)]))


os.environ |= ENVIRONMENT
globals()[sys.argv[1]](*sys.argv[2:])
