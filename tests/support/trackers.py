"""Writes W&B and MLflow stores by hand, with times that a test chooses. It shares no code with ckptd."""

import json
import math
import sqlite3
import struct
import sys
import zlib
from contextlib import closing

from support.events import START, append, nested, varint
from support.saves import set_mtime

_BLOCK = 32 << 10
_SCHEMA = """
CREATE TABLE IF NOT EXISTS runs (run_uuid TEXT, name, start_time, end_time, status, lifecycle_stage);
CREATE TABLE IF NOT EXISTS params (key, value, run_uuid);
CREATE TABLE IF NOT EXISTS tags (key, value, run_uuid);
CREATE TABLE IF NOT EXISTS metrics (key, value FLOAT, timestamp, run_uuid, step, is_nan);
CREATE INDEX IF NOT EXISTS index_metrics_run_uuid ON metrics (run_uuid);
"""


def chunked(records, at):
    """Return the bytes that these records add to a W&B log of `at` bytes."""
    data = bytearray()
    for record in records:
        is_first = True
        while record or is_first:
            if (room := _BLOCK - (at + len(data)) % _BLOCK) < 7:
                data += bytes(room)
                continue
            part, record = record[: room - 7], record[room - 7 :]
            kind = bytes([(2 if record else 1) if is_first else 3 if record else 4])
            data += struct.pack("<IH", zlib.crc32(kind + part), len(part)) + kind + part
            is_first = False
    return bytes(data)


def items(values):
    """A name with dots becomes a nested key."""
    keys = (b"".join(nested(2, part.encode()) for part in name.split(".")) for name in values)
    texts = (nested(16, json.dumps(value).encode()) for value in values.values())
    return b"".join(nested(1, key + text) for key, text in zip(keys, texts, strict=True))


def history(values, call, time):
    row = values | {"_step": call, "_timestamp": START + time}
    return b"\x08\x09" + nested(2, items(row) + nested(2, b"\x08" + varint(call)))


def step_metric(name, axis):
    return nested(12, nested(2 if name.endswith("*") else 1, name.encode()) + nested(4, axis.encode()))


def execute(database, sql, rows):
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("PRAGMA synchronous = OFF")
        connection.executemany(sql, rows)


class TrackedRun:
    """A run that has begun. `named` is what `scores` would say of it."""

    def __init__(self, project, letter="a", config=None, began=0):
        project.mkdir(parents=True, exist_ok=True)
        self.id = letter * self.id_length
        self.begin(project, config or {}, began)

    def log_rows(self, text, name="val_loss", delay=0):
        """`text` is like "10:0.5 20:0.3". Each row is logged as many seconds in as its step, plus `delay`."""
        for step, value in (word.split(":") for word in text.split()):
            self.log(name, float(value), int(step), int(step) + delay)
        return self


class Wandb(TrackedRun):
    id_length = 8

    def begin(self, project, config, began):
        self.store = project / "wandb"
        self.named = self.store / f"offline-run-20260101_{began:06}-{self.id}"
        self.named.mkdir(parents=True)
        self.file = self.named / f"run-{self.id}.wandb"
        self.file.write_bytes(b":W&B\xe1\xbe\x00")
        start = nested(17, b"\x08" + varint(START + began))
        self.write(began, nested(17, nested(1, self.id.encode()) + nested(4, items(config)) + start))

    def write(self, time, *records):
        append(self.file, chunked(records, self.file.stat().st_size))
        set_mtime(self.file, START + time)

    def log(self, name, value, step, time):
        self.write(time, history({name: value}, step, time))

    def finish(self, time):
        self.write(time, nested(18, b""))


class MlflowFiles(TrackedRun):
    id_length = 32

    def begin(self, project, config, began):
        self.store, self._began = project / "mlruns", began
        self.named = self.store / "0" / self.id
        for kind in ("params", "metrics"):
            (self.named / kind).mkdir(parents=True)
        for key, value in config.items():
            (self.named / "params" / key).parent.mkdir(exist_ok=True)
            (self.named / "params" / key).write_text(value)
        self._write_meta("null", 1, "active")

    def _write_meta(self, end, status, stage):
        meta = f"end_time: {end}\nlifecycle_stage: {stage}\nstart_time: {(START + self._began) * 1000}\n"
        (self.named / "meta.yaml").write_text(f"{meta}status: {status}\n")

    def log(self, name, value, step, time):
        self.file = self.named / "metrics" / name
        self.file.parent.mkdir(exist_ok=True)
        append(self.file, f"{(START + time) * 1000} {value} {step}\n".encode())
        set_mtime(self.file, START + time)

    def finish(self, time, stage="active"):
        self._write_meta((START + time) * 1000, 3, stage)


class MlflowDatabase(TrackedRun):
    id_length = 32

    def begin(self, project, config, began):
        self.store = self.file = project / "mlflow.db"
        self.named = f"{self.store}#{self.id}"
        with closing(sqlite3.connect(self.store)) as connection:
            connection.executescript(f"PRAGMA synchronous = OFF; {_SCHEMA}")
        run = self.id, (START + began) * 1000
        self.execute("INSERT INTO runs VALUES (?, '', ?, NULL, 'RUNNING', 'active')", run)
        self.execute("INSERT INTO params VALUES (?, ?, ?)", *((*pair, self.id) for pair in config.items()))

    def execute(self, sql, *rows):
        execute(self.store, sql, rows)

    def log(self, name, value, step, time):
        stored = 0.0 if math.isnan(value) else max(min(value, sys.float_info.max), -sys.float_info.max)
        row = name, stored, (START + time) * 1000, self.id, step, math.isnan(value)
        self.execute("INSERT INTO metrics VALUES (?, ?, ?, ?, ?, ?)", row)

    def finish(self, time, stage="active"):
        sql = "UPDATE runs SET end_time = ?, status = 'FINISHED', lifecycle_stage = ? WHERE run_uuid = ?"
        self.execute(sql, ((START + time) * 1000, stage, self.id))


TRACKERS = [Wandb, MlflowFiles, MlflowDatabase]
