"""Notices a thread that an exception has ended, which Python would only print."""

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def reporting_thread_deaths(report: Callable[[str], None]) -> Iterator[None]:
    """Call `report`, with the end of its traceback, for any thread of this process that dies meanwhile."""
    earlier = threading.excepthook

    def hook(death: threading.ExceptHookArgs) -> None:
        report(describe_bug(death.exc_value))
        earlier(death)

    threading.excepthook = hook
    try:
        yield
    finally:
        threading.excepthook = earlier


def describe_bug(error: BaseException | None) -> str:
    """Return the last frames of its traceback, on one line."""
    return " ".join("".join(traceback.format_exception(error, limit=-3)).split())
