"""Follows a W&B run log as it grows, and collects its scalars under the trainer's steps."""

import math
import os
import re
from collections.abc import Collection
from typing import NamedTuple

from msgspec import Struct

from ckptd.formats import limits
from ckptd.formats import wandb_messages as messages
from ckptd.formats.curves import Curve, Numbering
from ckptd.formats.defects import Malformed, OverLimit, Unsupported
from ckptd.formats.scalar_log import LATEST_TIME, GrowingFile
from ckptd.formats.wandb_records import read_records
from ckptd.formats.window import open_to_read

# The keys that hold a row's step, the surest first. A `val/step` may as well count the evaluations.
_STEP_KEYS = (
    (re.compile(r"(.*[/.])?global[_ ]step", re.IGNORECASE), Numbering.GIVEN),
    (re.compile(r"(train(er)?[/._])?(steps?|iter(ation)?s?(_num)?)", re.IGNORECASE), Numbering.GIVEN),
    (re.compile(r".*[/._](step|iter(ation)?)", re.IGNORECASE), Numbering.UNPROVEN),
)
_EPOCH_KEY = re.compile(r"(.*[/.])?epoch", re.IGNORECASE)
_MOST_KINDS_OF_ROW = 1000


class WandbHead(Struct):
    """What a log says before its first row."""

    began: float | None = None
    name: str = ""
    config: dict[str, object] = {}
    is_whole: bool = False


def read_head(path: str) -> WandbHead:
    """Raises OSError and `Defect`."""
    head, end = WandbHead(), 0
    with open(path, "rb", buffering=0, opener=open_to_read) as file:
        try:
            for end, record in read_records(file.fileno(), 0, os.fstat(file.fileno()).st_size):
                kind, content = messages.content_of(record)
                if kind == messages.RUN:
                    run = messages.decode_run(content)
                    head.began, head.name, content = head.began or run.began, run.name, run.config
                if kind in (messages.RUN, messages.CONFIG):
                    head.config.update(messages.decode_config(content))
                if kind in (messages.HISTORY, messages.EXIT) or end > limits.WANDB_HEAD_BYTES:
                    head.is_whole = True
                    break
        except ValueError:
            raise Malformed(f"is damaged before byte {end}") from None
    return head


class _Column(NamedTuple):
    """A score in some kind of row, with the keys that number it there."""

    tag: str
    step_key: str
    epoch_key: str | None


class WandbLog(GrowingFile):
    """The scalars of one `run-ID.wandb` file, which is one launch."""

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._decoder = messages.RowDecoder()
        self._step_metrics: dict[str, str] = {}  # as declared, by a name or a prefix with `*`
        self._columns: dict[frozenset[str], list[_Column]] = {}  # by the keys of a row
        self._numbering: dict[str, Numbering] = {}
        self._repeated_in_an_epoch: set[str] = set()
        # Without `step=`, W&B counts the calls from 0. None stands for any number, in a resumed run.
        self._next_call: float | None = 0
        self._may_count_calls = True

    def _read(self, fd: int, size: int) -> None:
        if size > limits.WANDB_LOG_BYTES:
            raise OverLimit(f"is larger than {limits.WANDB_LOG_BYTES} bytes")
        try:
            for end, record in read_records(fd, self._offset, size):
                kind, content = messages.content_of(record)
                if kind == messages.HISTORY:
                    self._add_row(self._decoder.decode(content))
                elif kind:
                    self._enter(kind, content, fd)
                self._offset = end
        except ValueError:
            raise Malformed(f"is damaged at byte {self._offset}") from None
        for tag, curve in self.launches[0].curves.items():
            is_count = self._may_count_calls and self._numbering[tag] is Numbering.CARRIED
            curve.numbering = Numbering.UNPROVEN if is_count else self._numbering[tag]

    def _enter(self, kind: int, content: bytes, fd: int) -> None:
        launch = self.launches[0]
        if kind == messages.RUN and launch.began > launch.ended:
            run = messages.decode_run(content)
            if run.began and run.began < LATEST_TIME:
                launch.began = launch.ended = run.began
            self._next_call = None if run.is_resumed else 0
        elif kind == messages.METRIC:
            name, step_metric = messages.decode_metric(content)
            if step_metric and len(self._step_metrics) < limits.LOG_TAGS:
                self._step_metrics[name], self._columns = step_metric, {}
        elif kind == messages.EXIT:
            launch.closed = os.fstat(fd).st_mtime

    def _add_row(self, row: dict[str, float]) -> None:
        time, call = row.get("_timestamp", math.nan), row.get("_step")
        if call is None or not 0 <= time < LATEST_TIME:
            raise Unsupported(f"has a row without a time or a step at byte {self._offset}")
        if call != self._next_call and self._next_call is not None:
            self._may_count_calls = False
        self._next_call = call + 1
        if (columns := self._columns.get(keys := frozenset(row))) is None:
            if len(self._columns) == _MOST_KINDS_OF_ROW:
                self._columns = {}
            columns = self._columns[keys] = self._columns_of(keys)
        for tag, step_key, epoch_key in columns:
            if (step := row[step_key]) % 1 == 0:
                self._add(tag, int(step), row[tag], time)
            if epoch_key and tag not in self._repeated_in_an_epoch:
                self._add_to_epoch(tag, row[epoch_key], row[tag], time)

    def _add_to_epoch(self, tag: str, epoch: float, value: float, time: float) -> None:
        """Collect the scores that have one row in each epoch, for saves that do not say their step."""
        curves = self.launches[0].epoch_curves
        curve = curves.get(tag) or curves.setdefault(tag, Curve(time))
        if epoch % 1 == 0 and 0 <= epoch < 1 << 32 and not (curve.steps and curve.steps[-1] == epoch):
            curve.add(int(epoch), value, time)
        else:
            self._repeated_in_an_epoch.add(tag)
            del curves[tag]

    def _columns_of(self, keys: Collection[str]) -> list[_Column]:
        usual = _step_key_among(keys) or ("_step", Numbering.CARRIED)
        epoch_key = min(filter(_EPOCH_KEY.fullmatch, keys), key=len, default=None)
        columns = []
        for tag in (key for key in keys if not key.startswith("_") and self._is_wanted(key)):
            declared = self._step_metric_of(tag)
            if declared in keys and declared not in (epoch_key, "_step"):
                key, numbering = _step_key_among([declared]) or (declared, Numbering.UNPROVEN)
                # A score may be plotted against tokens or seconds, and still be logged with its step.
                if numbering is Numbering.UNPROVEN and usual[1] is Numbering.GIVEN:
                    key, numbering = usual
            else:
                key, numbering = usual
            self._numbering[tag] = max(numbering, self._numbering.get(tag, numbering))
            if len(self._numbering) > limits.LOG_TAGS:
                raise OverLimit(f"has more than {limits.LOG_TAGS} tags")
            columns.append(_Column(tag, key, epoch_key))
        return columns

    def _step_metric_of(self, tag: str) -> str:
        globs = (name for name in self._step_metrics if name.endswith("*") and tag.startswith(name[:-1]))
        return self._step_metrics.get(tag) or self._step_metrics.get(max(globs, key=len, default=""), "")


def _step_key_among(keys: Collection[str]) -> tuple[str, Numbering] | None:
    logged = sorted(key for key in keys if not key.startswith("_"))
    found = (
        (key, numbering) for pattern, numbering in _STEP_KEYS for key in logged if pattern.fullmatch(key)
    )
    return next(found, None)
