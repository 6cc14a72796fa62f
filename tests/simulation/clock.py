"""A clock that moves only when told to, for this process and for the times of the files that it writes."""

import os
import time
from bisect import bisect_right
from contextlib import suppress
from multiprocessing.sharedctypes import RawValue

MINUTE, HOUR, DAY = 60, 3600, 86400
_NS = 1_000_000_000
# It lies years back, so a time that was set with `utime` is never taken for one of the kernel's.
_START_NS = 1_600_000_000 * _NS

real_stat, real_scandir, real_sleep = os.stat, os.scandir, time.sleep


class Clock:
    """The kernel goes on stamping files. Each stamp is translated to the time that this clock then showed."""

    def __init__(self, probe):
        self._probe = probe
        self._elapsed = RawValue("q", 0)  # shared, so that the time which a killed child has used is kept
        self._skew = self._file_skew = 0
        self._kernel_times, self._shown_times = [], []
        self._latest_stamp = 0
        probe.touch()
        self.advance(0)

    def install(self):
        time.time_ns, time.time = self._read, lambda: self._read() / _NS
        time.monotonic, time.thread_time, time.sleep = lambda: self.elapsed, lambda: 0.0, self.advance
        for name in ("stat", "lstat", "fstat"):
            setattr(os, name, self._translating(getattr(os, name)))
        os.supports_follow_symlinks.add(os.stat)
        os.scandir = lambda *path: _Entries(real_scandir(*path), self._translate)

    @property
    def elapsed(self):
        return self._elapsed.value / _NS

    @property
    def is_behind(self):
        """Whether some file has a later time than one that is written now would get."""
        return self._shown_times[-1] < self._latest_stamp

    def set_skew(self, seconds, of_files):
        """Put the clock ahead, and the times of new files further ahead, as a file server's clock may be."""
        self._skew, self._file_skew = seconds * _NS, of_files * _NS
        self.advance(0.01)

    def advance(self, seconds):
        self._elapsed.value += round(seconds * _NS)
        before = self._kernel_time()
        while (now := self._kernel_time()) == before:  # some kernels stamp files in ticks of 10 ms
            real_sleep(0.0005)
        self._kernel_times.append(now)
        self._shown_times.append(_START_NS + self._elapsed.value + self._skew + self._file_skew)
        self._latest_stamp = max(self._latest_stamp, self._shown_times[-1])

    def advance_unstamped(self, seconds):
        """Leave the times of new files as they are until the next `advance`."""
        self._elapsed.value += round(seconds * _NS)

    def _kernel_time(self):
        os.utime(self._probe)
        return real_stat(self._probe).st_mtime_ns

    def _read(self):
        self._elapsed.value += 1000  # no two readings are equal
        return _START_NS + self._elapsed.value + self._skew

    def _translating(self, function):
        return lambda *arguments, **options: self._translate(function(*arguments, **options))

    def _translate(self, info):
        fields, extra = info.__reduce__()[1]
        for name in ("st_mtime", "st_ctime"):
            if position := bisect_right(self._kernel_times, extra[f"{name}_ns"]):
                shown = self._shown_times[position - 1]
                extra[f"{name}_ns"], extra[name] = shown, shown / _NS
        return os.stat_result(fields, extra)


class _Entries:
    """What `os.scandir` returns, with translated times."""

    def __init__(self, entries, translate):
        self._entries, self._translate, self.close = entries, translate, entries.close

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self.close()

    def __iter__(self):
        return self

    def __next__(self):
        return _Entry(next(self._entries), self._translate)


class _Entry:
    def __init__(self, entry, translate):
        self._entry, self._translate = entry, translate

    def __getattr__(self, name):
        return getattr(self._entry, name)

    def __fspath__(self):
        return self._entry.path

    def stat(self, **options):
        return self._translate(self._entry.stat(**options))
