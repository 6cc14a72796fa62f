"""Filesystem events, as hints. Losing one only delays a save until the next scan."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import ObservedWatch

from ckptd.model.own_files import (
    HUB_CACHE_STATE_FOLDER,
    MISNAMED_RULES_FILE,
    RULES_FILE,
    STATE_FOLDER,
    UNPUBLISHED_STATE_FOLDER,
)
from ckptd.model.problems import Problem, ProblemCode
from ckptd.scores.trackers.paths import is_written_at_each_row
from ckptd.scores.unread_logs import is_event_file
from ckptd.store.state import ANNOTATION, HOLDS

# Not `modified`, which costs an event for each write of a large save.
_WANTED: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.DirCreatedEvent,
    events.FileMovedEvent,
    events.DirMovedEvent,
    events.FileDeletedEvent,
    events.DirDeletedEvent,
    events.FileClosedEvent,
    events.EventsLostEvent,
]


class Watcher(events.FileSystemEventHandler):
    """Calls `hint` with the path that has changed, or with None if any may have."""

    def __init__(self, hint: Callable[[Path | None], None]) -> None:
        self._hint = hint
        self._observer = Observer()
        self._observer.start()
        self._watches: dict[Path, tuple[tuple[int, int] | None, ObservedWatch | None]] = {}
        self.problems: dict[Path, Problem] = {}

    def follow(self, root: Path) -> bool:
        """Watch `root`. Return True if it is another folder than before."""
        try:
            info = os.stat(root)
            folder = info.st_dev, info.st_ino
        except OSError:
            folder = None
        known, watch = self._watches.get(root, (None, None))
        is_dead = watch and not any(
            emitter.watch == watch and emitter.is_alive() for emitter in self._observer.emitters
        )
        if folder == known and not is_dead:
            return False
        if watch:
            with suppress(KeyError, OSError):
                self._observer.unschedule(watch)
        watch = None
        self.problems.pop(root, None)
        try:
            watch = (
                self._observer.schedule(self, str(root), recursive=True, event_filter=_WANTED)
                if folder
                else None
            )
        except OSError as error:
            message = f"new saves are noticed only at each rescan: {error.strerror or error}"
            fix = "raise fs.inotify.max_user_watches and max_user_instances, or lower `rescan`"
            self.problems[root] = Problem(ProblemCode.NO_EVENTS, str(root), message, fix)
        self._watches[root] = folder, watch
        return True

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        if isinstance(event, events.EventsLostEvent):
            self._hint(None)
        # torch and MLflow close their files after each scalar. The next save or rescan reads what was added.
        source, is_closed = os.fsdecode(event.src_path), isinstance(event, events.FileClosedEvent)
        if (is_closed and is_event_file(os.path.basename(source))) or is_written_at_each_row(source):
            return
        for path in map(os.fsdecode, filter(None, (event.src_path, event.dest_path))):
            in_usual_place = path.replace(f"/{UNPUBLISHED_STATE_FOLDER}/", f"/{STATE_FOLDER}/", 1)
            in_usual_place = in_usual_place.replace(f"/{HUB_CACHE_STATE_FOLDER}/", f"/{STATE_FOLDER}/", 1)
            outside, is_ours, inside = in_usual_place.partition(f"/{STATE_FOLDER}")
            # Of the state folder, only what other processes write matters: notes, holds and the index.
            if (
                not is_ours
                or ANNOTATION in inside
                or HOLDS in inside
                or inside.endswith(("/index.json", "/job.json", "-pause"))
                or os.path.basename(path) in (RULES_FILE, MISNAMED_RULES_FILE)
            ):
                beside = inside[1:].partition("/")[0] if inside.startswith("-") else ""
                self._hint(Path(outside, beside))

    def close(self) -> None:
        self._observer.stop()
