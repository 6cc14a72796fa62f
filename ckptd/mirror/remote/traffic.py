"""Tells a transfer that hangs from a slow one, by what the kernel counts on this process's connections.

obstore takes in whole parts at once, and says nothing more until they have arrived.
"""

import os
import socket
import stat
import struct
import time
from contextlib import suppress

# Linux's `struct tcp_info`, up to `tcpi_bytes_acked` and `tcpi_bytes_received`.
_TCP_INFO = struct.Struct("120x2Q")
# The share of the patience after which the connections are worth a look.
_FIRST_LOOK = 0.1


class Traffic:
    """Remembers when the counts last changed."""

    def __init__(self) -> None:
        self._counts: dict[int, tuple[int, int]] = {}
        self._moved_at = self._looked_at = time.monotonic()

    def has_stood_still(self, last_progress: float, seconds: float) -> bool:
        """Whether there are connections, and no byte has passed for this long. Ask again and again."""
        now = time.monotonic()
        if now > max(last_progress, self._looked_at) + _FIRST_LOOK * seconds:
            before, self._counts, self._looked_at = self._counts, _counts_by_connection(), now
            # An idle connection that is closed meanwhile is no sign of life.
            if not (self._counts and self._counts.items() <= before.items()):
                self._moved_at = now
        return self._looked_at > max(last_progress, self._moved_at) + seconds


def _counts_by_connection() -> dict[int, tuple[int, int]]:
    """Return the bytes delivered and received, by inode. It is empty where the kernel does not say."""
    counts = {}
    with suppress(OSError):
        for fd in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError, struct.error):
                if stat.S_ISSOCK((info := os.fstat(fd)).st_mode):
                    counts[info.st_ino] = _TCP_INFO.unpack(_tcp_info(fd))
    return counts


def _tcp_info(fd: int) -> bytes:
    # Marked as non-blocking, it leaves the descriptor's own mode alone, whatever the default timeout is.
    view = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, fd)
    try:
        return view.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    finally:
        view.detach()
