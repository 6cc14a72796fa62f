"""Holds against deletion. Each side announces first and looks second, so at least one sees the other.

A reader writes its hold and then looks for a mark; a mover makes its mark and then looks for holds.
Both have just changed the folder that they look in, which makes an NFS client drop what it had cached.
"""

import errno
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from ckptd.layouts.sidecars import is_sidecar
from ckptd.rights import rights_of
from ckptd.store import documents
from ckptd.store.locks import OUT_OF_SPACE
from ckptd.store.state import DELETION_MARKER, HOLDS, MANIFEST, StateFolder, entries_of

PIN = "pin"
# For a holder that stays alive to renew it. Long enough for clocks that differ and for a slow server.
RENEWED_LEASE_S = 300.0


class BeingMoved(Exception):
    """The save is marked for deletion or quarantine."""


class Refused(Exception):
    """A save stays where it is, for the reason given."""


class Overtaken(Refused):
    """A save stays for a reason that arose after the plan was made."""


class HoldRecord(Struct, frozen=True):
    """The contents of a hold's file."""

    reason: str
    until: float | None = None  # a pin has no end


class Hold:
    """A lease or a pin on one checkpoint, which stops its deletion."""

    def __init__(self, state: StateFolder, key: str, reason: str, seconds: float | None) -> None:
        """Take a lease of `seconds`, or a pin. The caller must then check that the save is still there."""
        self._state, self._reason, self.seconds = state, reason, seconds
        self._name = PIN if seconds is None else os.urandom(8).hex()
        self._files = [state.file_of(key, HOLDS) / self._name]
        self._stopped, self._changing, self._is_released = threading.Event(), threading.Lock(), False
        was_pinned = os.path.lexists(self._files[0])
        self.renew()
        # A mover sees an earlier pin for certain, and giving way would remove that pin.
        if os.path.lexists(state.file_of(key, DELETION_MARKER)) and not was_pinned:
            self.release()
            raise BeingMoved

    def extend_to(self, key: str) -> None:
        """Hold a folder that was made from the checkpoint as well, since it may have to outlast that."""
        with self._changing:
            self._files.append(self._state.file_of(key, HOLDS) / self._name)
            self._write(self._files[-1])

    def renew(self) -> None:
        for file in self._files:
            self._write(file)

    def _write(self, file: Path) -> None:
        until = None if self.seconds is None else time.time() + self.seconds
        content = documents.encode(HoldRecord(self._reason, until))
        for tries_left in reversed(range(100)):
            try:
                with rights_of(self._state.run):
                    self._state.make_folder(file.parent)
                    documents.replace_file(file, content, sync=until is None, staging=self._state.saves)
                return
            except FileNotFoundError:  # a mover, or another reader's release, removed the empty folder
                if not tries_left or not self._state.exists():
                    raise

    def keep_alive(self) -> None:
        """Renew until released. If this process dies, the lease runs out by itself."""

        def renew_until(stopped: threading.Event, period: float) -> None:
            while not stopped.wait(period):
                with self._changing, suppress(OSError):
                    if not stopped.is_set():
                        self.renew()

        if self.seconds and not self._is_released:
            self._stopped.set()
            self._stopped = threading.Event()
            period = min(self.seconds / 4, threading.TIMEOUT_MAX / 2)
            threading.Thread(target=renew_until, args=(self._stopped, period), daemon=True).start()

    def stop_renewing(self) -> None:
        """Renew one last time, so that a whole lease is left."""
        with self._changing, suppress(OSError):
            self._stopped.set()
            self.renew()

    def release(self) -> None:
        with self._changing:
            self._stopped.set()
            self._is_released = True
            for file in self._files:
                _remove(file)


def holder(purpose: str) -> str:
    return f"held by {purpose} on {socket.gethostname()}"


def is_pinned(state: StateFolder, key: str) -> bool:
    return os.path.lexists(state.file_of(key, HOLDS) / PIN)


def unpin(state: StateFolder, key: str) -> bool:
    file = state.file_of(key, HOLDS) / PIN
    was_pinned = file.exists()
    state.remove_file(file)
    _remove(file)
    return was_pinned


def move_pin(state: StateFolder, key: str, to: str) -> None:
    """Move a pin, if there is one, from one key to another."""
    folder = state.file_of(key, HOLDS)
    if pin := read_holds(state, folder).get(folder / PIN):
        with suppress(BeingMoved):
            Hold(state, to, pin.reason, None)
            unpin(state, key)


def read_holds(state: StateFolder, folder: Path) -> dict[Path, HoldRecord]:
    holds = {}
    for name in entries_of(folder):
        try:
            holds[folder / name] = documents.read(folder / name, HoldRecord)
        except FileNotFoundError:
            continue
        except (OSError, ValueError, documents.NewerSchema):
            holds[folder / name] = HoldRecord(
                f"held by {state.relative(folder / name)}, which cannot be read"
            )
    return holds


def drop_expired(state: StateFolder, folder: Path) -> None:
    for file, hold in read_holds(state, folder).items():
        if hold.until is not None and hold.until < time.time():
            _remove(file)


def check_not_held(state: StateFolder, key: str) -> None:
    """Raise Overtaken if it is held. rmdir asks the server, where a listing could come from a cache."""
    folder = state.file_of(key, HOLDS)
    drop_expired(state, folder)
    with suppress(OSError):
        for name in (name for name in os.listdir(folder) if is_sidecar(folder, name)):
            os.unlink(folder / name)
    try:
        os.rmdir(folder)
    except FileNotFoundError:
        pass
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            raise Overtaken("it is held") from None
        raise


def _check_has_no_lease(state: StateFolder, key: str) -> None:
    drop_expired(state, folder := state.file_of(key, HOLDS))
    if read_holds(state, folder).keys() - {folder / PIN}:
        raise Overtaken("it is held")


@contextmanager
def deletion_marker(
    state: StateFolder, key: str, despite_leases: bool = False, despite_pin: bool = False
) -> Iterator[None]:
    """Mark a checkpoint, so that no reader can take a hold on it. Raises Refused if one has.

    `despite_leases` and `despite_pin` each overlook that kind of hold. The caller must have `move_lock`.
    This needs no free space.
    """
    mark = state.file_of(key, DELETION_MARKER)
    try:
        os.close(os.open(mark, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666))
    except OSError as error:
        if error.errno not in OUT_OF_SPACE and state.exists():
            raise
        # With no manifest either, the second look for holds, after the move, is the one that counts.
        with suppress(FileNotFoundError):
            os.rename(state.file_of(key, MANIFEST), mark)
    try:
        if despite_leases:
            if is_pinned(state, key) and not despite_pin:
                raise Refused("it is pinned")
        elif despite_pin and is_pinned(state, key):
            _check_has_no_lease(state, key)
        else:
            check_not_held(state, key)
        yield
    finally:
        with suppress(OSError):
            clear_marker(mark)


def clear_marker(mark: Path) -> None:
    manifest = mark.with_suffix(MANIFEST)
    if os.lstat(mark).st_size and not os.path.lexists(manifest):
        os.rename(mark, manifest)
    else:
        os.unlink(mark)


def _remove(hold: Path) -> None:
    with rights_of(hold.parent):
        with suppress(OSError):
            os.unlink(hold)
        with suppress(OSError):
            os.rmdir(hold.parent)
