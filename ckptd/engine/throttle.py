"""Limits how fast ckptd reads or sends."""

import threading
import time


class Throttle:
    """Limits the bytes a second that all its callers read together."""

    def __init__(self, rate: int | None) -> None:
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

    def delay(self, size: int) -> float:
        """Count `size` bytes, and return how long the caller should wait."""
        if not self._rate:
            return 0.0
        with self._lock:
            now = time.monotonic()
            self._free_at = max(self._free_at, now - 0.25) + size / self._rate
            return max(0.0, self._free_at - now)
