"""Has the other nodes send their shares of a save while this one sends its own, and waits for them."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress

from ckptd.errors import MirrorUnreachable, TryAgain
from ckptd.mirror.remote.node_records import RENEW_S, SILENT_S, Presence, Request, Roll, Room, is_overtaken
from ckptd.mirror.remote.pace import Pace
from ckptd.mirror.remote.parallel import Progress
from ckptd.mirror.remote.records import RunMirror
from ckptd.model.files import hashed_id
from ckptd.model.mirror import StoredFile
from ckptd.model.structs import replace
from ckptd.model.tasks import Upload
from ckptd.units import format_duration, format_nodes


def digest_of_list(files: Iterable[StoredFile]) -> str:
    return hashed_id(repr(sorted((file.name, file.digest) for file in files)))


class RequestToNodes:
    """The request for one upload. The other nodes stay for as long as they see it renewed."""

    def __init__(self, task: Upload, progress: Progress) -> None:
        assert task.marker
        self._task, self._progress = task, progress
        self._room = Room(task.place.root, task.marker.room)
        self._request = Request(os.urandom(8).hex())
        self._senders: dict[str, int] = {}  # by the names of the files that others send
        if whole := task.whole:
            senders = zip(whole.members, whole.senders, strict=True)
            self._senders = {file.name: rank for file, rank in senders if rank != task.marker.node.rank}
            self._request = replace(
                self._request,
                label=whole.label,
                identifier=task.commit.identifier,
                digest=digest_of_list(task.commit.files),
            )
        self._write(sorted(set(self._senders.values())))

    def progress(self, count: int) -> None:
        """Count this node's own bytes."""
        self._progress(count)
        if time.monotonic() > self._written_at + RENEW_S:
            self._write(self._absent())

    def wait(self) -> None:
        """Return once all files have arrived, and the attempt still stands. Raises TryAgain."""
        roll, path = Roll(self._room, Presence), self._task.commit.description.path
        pace, heard_at = Pace(), time.monotonic()
        while absent := self._absent():
            if roll.refresh() & {*absent} or tuple(absent) != self._request.waits_for:
                heard_at = time.monotonic()
                self._write(absent)
            if failed := [n for n in absent if roll.records.get(n, Presence()).failed == self._request.token]:
                raise TryAgain(f"{path} is not committed, since {format_nodes(failed)} could not send it")
            if time.monotonic() > heard_at + SILENT_S:
                silence = format_duration(SILENT_S)
                raise TryAgain(f"{path} waits for {format_nodes(absent)}, and nothing has come for {silence}")
            self._progress(0)
            time.sleep(pace.next_pause())
        if is_overtaken(self._room):
            raise TryAgain(f"{path} is not committed, since the job has been started again without this node")

    def close(self) -> None:
        """Tell the nodes that the save is committed."""
        with suppress(MirrorUnreachable):
            self._write(())

    def _absent(self) -> list[int]:
        if not self._senders:
            return []
        commit = self._task.commit
        wrong = RunMirror(self._task.place).wrong_sizes(commit.identifier, commit.files)
        return sorted({self._senders[file.name] for file in wrong if file.name in self._senders})

    def _write(self, waits_for: Iterable[int]) -> None:
        self._request = replace(self._request, waits_for=tuple(waits_for), beat=self._request.beat + 1)
        self._room.write("request", self._request)
        self._written_at = time.monotonic()
