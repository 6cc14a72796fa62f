"""Implements systemd's notify protocol, which is datagrams to the socket that NOTIFY_SOCKET names."""

import os
import socket
import time
from contextlib import suppress


class Notifier:
    """Tells systemd the daemon's state. It does nothing if systemd has not asked for that."""

    def __init__(self, enabled: bool = True) -> None:
        """Read systemd's variables and remove them, so that no hook can notify in the daemon's name."""
        names = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
        address, watchdog, pid = (os.environ.pop(name, "") if enabled else "" for name in names)
        self._address = "\0" + address[1:] if address.startswith("@") else address
        is_watched = watchdog.isdigit() and int(watchdog) > 0 and pid in ("", str(os.getpid()))
        self.ping_every = int(watchdog) / 2e6 if is_watched else None

    def send(self, *lines: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.settimeout(1)
                channel.sendto("\n".join(lines).encode(), self._address)

    def reloading(self) -> None:
        self.send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self, within: float) -> None:
        """Announce the stop and ask for `within` seconds, or TimeoutStopSec would cut `drain` short."""
        self.send("STOPPING=1", f"EXTEND_TIMEOUT_USEC={round(within * 1e6)}")
