"""Shows on a terminal, in one line that goes away again, how far a long command has come."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ckptd.units import format_count, format_size, printable

_SHOWN_AFTER_S = 1.0
_REDRAW_S = 0.2
_CLEAR = "\r\x1b[K"


class _Line:
    """The one line of this process."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_in_use = self.is_shown = False
        self.opened = self.read = 0  # the saves that were only probed, and those that were read whole
        self.reading: Callable[[], str] | None = None

    def describe(self) -> str:
        count, how = (self.read, "read") if self.read else (self.opened, "opened")
        done = f"{format_count(count, 'save')} {how}" if count else ""
        now = reading() if (reading := self.reading) else ""
        return "; ".join(filter(None, (done, now))) or "looking at the saves"

    def draw(self, text: str) -> None:
        with self.lock, suppress(OSError):
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            # A wide character takes two columns, and a line that wraps could not be cleared.
            sys.stderr.write(_CLEAR + text[: (width - 1) // (1 if text.isascii() else 2)])
            sys.stderr.flush()
            self.is_shown = bool(text)

    def clear(self) -> None:
        with self.lock:
            if self.is_shown:
                self.draw("")


_LINE = _Line()


@contextmanager
def showing_progress(describe: Callable[[], str] = _LINE.describe) -> Iterator[None]:
    """Keep the line up to date once the enclosed work proves to be long."""
    if _LINE.is_in_use or not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield
        return
    began, ended = time.monotonic(), threading.Event()

    def redraw() -> None:
        ended.wait(_SHOWN_AFTER_S)
        while not ended.is_set():
            _LINE.draw(printable(f"[{time.monotonic() - began:.0f}s] {describe()}"))
            ended.wait(_REDRAW_S)

    thread = threading.Thread(target=redraw, daemon=True)
    _LINE.is_in_use, _LINE.opened, _LINE.read = True, 0, 0
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        _LINE.clear()
        _LINE.is_in_use = False


@contextmanager
def without_progress() -> Iterator[None]:
    """Take the line away while something else is printed."""
    with _LINE.lock:
        _LINE.clear()
        yield


@contextmanager
def progress_bar(label: str, size: int) -> Iterator[Callable[[int], None]]:
    """Show how much of `size` bytes has been read. It yields the call that counts them."""
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count

    def describe() -> str:
        return f"{min(100, 100 * done // size)}% of {format_size(size)}: {label}" if size else label

    with showing_progress():
        _LINE.reading = describe
        try:
            yield advance
        finally:
            _LINE.reading = None
            if size:
                _LINE.read += 1
            else:
                _LINE.opened += 1
