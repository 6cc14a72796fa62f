"""Writes the log, with one line for each event, as text or as JSON."""

import json
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TextIO

from ckptd.events import log
from ckptd.units import printable


class _LineFormatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._to_journal = _stderr_is_the_journal()

    def format(self, record: logging.LogRecord) -> str:
        message, is_warning = record.getMessage(), record.levelno >= logging.WARNING
        fields = getattr(record, "fields", {"event": "warning" if is_warning else "info", "path": ""})
        if self._as_json:
            head = {"time": round(record.created, 3), "level": "warning" if is_warning else "info"}
            return json.dumps(head | fields | {"message": message})
        # journald adds the time itself, and reads the level from a prefix.
        if self._to_journal:
            start = "<4>" if is_warning else "<6>"
        else:
            start = time.strftime("%Y-%m-%d %H:%M:%S ", time.localtime(record.created))
        separator = ": " if fields["path"] else ""
        return printable(f"{start}{fields['event']} {fields['path']}{separator}{message}")


def start_logging(log_format: str, around: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
    """Send ckptd's log, watchdog's log and Python's warnings to stderr, each line inside `around`."""

    class Handler(logging.StreamHandler[TextIO]):
        def emit(self, record: logging.LogRecord) -> None:
            with around():
                super().emit(record)

    handler = Handler()
    handler.setFormatter(_LineFormatter(log_format == "json"))
    logging.captureWarnings(True)
    # A folder that moves into a new one is reported twice. That is harmless: it is watched once.
    warnings.filterwarnings("ignore", "Callback with id .* already exists", RuntimeWarning)
    # watchdog warns when it runs out of watches or loses events, and would do so in a form of its own.
    for logger in (log, logging.getLogger("watchdog"), logging.getLogger("py.warnings")):
        logger.handlers, logger.propagate = [handler], False
    log.setLevel(logging.INFO)


def _stderr_is_the_journal() -> bool:
    try:
        info = os.fstat(sys.stderr.fileno())
    except (OSError, ValueError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{info.st_dev}:{info.st_ino}"
