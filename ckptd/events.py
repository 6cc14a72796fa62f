"""Logs what ckptd does, one event at a time. The daemon chooses how the lines look."""

import logging
from pathlib import Path

log = logging.getLogger("ckptd")


def log_event(event: str, path: Path | str, message: str, warning: bool = False, **fields: object) -> None:
    extra = {"fields": {"event": event, "path": str(path), **fields}}
    log.log(logging.WARNING if warning else logging.INFO, "%s", message, extra=extra)
