"""Real processes, forked so that torch is imported only once."""

import ctypes
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CKPTD = [sys.executable, "-m", "ckptd"]
_SKIPPED = 77
NEW_MOUNTS, _NEW_USERS, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000


class Forked:
    def __init__(self, function, *arguments):
        self._report = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.pid = os.fork()
        if self.pid:
            return
        code = 1
        try:
            function(*arguments)
            code = 0
        except pytest.skip.Exception as skip:
            code = _SKIPPED
            self._report.write(str(skip))
        except BaseException:
            traceback.print_exc(file=self._report)
        finally:
            self._report.flush()
            os._exit(code)

    def wait(self, allowed=(0,), seconds=600):
        deadline = time.monotonic() + seconds
        while not (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            if time.monotonic() > deadline:
                self.kill()
            time.sleep(0.002)
        code = os.waitstatus_to_exitcode(ended[1])
        with self._report as report:
            report.seek(0)
            text = report.read()
        if code == _SKIPPED:
            pytest.skip(text)
        assert code in allowed, f"the child exited with {code}\n{text}"
        return code

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)


def forked(function, *arguments, allowed=(0,)):
    return Forked(function, *arguments).wait(allowed)


def run_script(path, *arguments):
    """In this process, as `python path arguments` would."""
    sys.argv = [str(path), *map(str, arguments)]
    runpy.run_path(str(path), run_name="__main__")


def on_ranks(count, function, *arguments):
    import torch.distributed as dist

    def rank_main(rank, rendezvous):
        os.environ |= {
            "GLOO_SOCKET_IFNAME": "lo",
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": str(count),
        }
        dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=count)
        function(*arguments)
        dist.barrier()

    with tempfile.TemporaryDirectory() as scratch:
        for rank in [Forked(rank_main, rank, Path(scratch, "rendezvous").as_uri()) for rank in range(count)]:
            rank.wait()


def _unshare(flags):
    if not enter_namespaces(flags):
        pytest.skip("this user may not make namespaces")


def enter_namespaces(flags):
    """Makes new ones, in which this process is root. Returns False if the user may not."""
    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None).unshare(flags | (_NEW_USERS if user else 0)):
        return False
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    return True


def mount_tmpfs(folder, options):
    folder.mkdir(parents=True, exist_ok=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", folder]).returncode:
        pytest.skip("this user may not mount a tmpfs")


def on_small_disk(folder, options, function, *arguments):
    """Calls `function` in a child that alone sees a tmpfs at `folder`."""

    def child():
        _unshare(NEW_MOUNTS)
        if subprocess.run(["mount", "--make-rprivate", "/"]).returncode:
            pytest.skip("this user may not mount")
        mount_tmpfs(folder, options)
        function(*arguments)

    forked(child)


def with_only_loopback(function, *arguments):
    """Calls `function` in a child from which nothing but its own loopback can be reached."""

    def child():
        import fcntl
        import socket
        import struct

        _unshare(_NEW_NETWORK)
        with socket.socket() as control:
            fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running
        function(*arguments)

    forked(child)


def as_another_user(function, *arguments):
    """Root may read anything, so it tests permissions as a user with no account."""

    def child():
        if os.getuid() == 0:
            os.setgroups([])
            os.setgid(61001)
            os.setuid(61001)
        function(*arguments)

    forked(child)


def until(condition, seconds=60):
    """The limit only ends a test that hangs; no test depends on being fast."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result
