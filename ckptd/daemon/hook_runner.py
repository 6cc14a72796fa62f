"""Runs a hook's command: with no shell, in a process group of its own, within its time limit."""

import os
import re
import signal
import subprocess
import threading
from contextlib import suppress

from ckptd.config.settings import Hook

_PLACEHOLDER = re.compile(r"\{(event|checkpoint|run|step|message|code)\}")
_TAIL_BYTES = 300


class HookRunner:
    """Starts hook commands, and keeps track of the running ones so that they can be killed."""

    def __init__(self) -> None:
        self._processes: set[subprocess.Popen[bytes]] = set()

    def kill_all(self) -> None:
        for process in list(self._processes):
            _kill(process)

    def run(self, hook: Hook, values: dict[str, str]) -> str | None:
        """Run the hook's command to its end. Return what went wrong, or None if it succeeded."""
        # In one pass, so that a run called `{step}` stays as it is.
        words = [_PLACEHOLDER.sub(lambda match: values[match[1]], word) for word in hook.run]
        environment = os.environ | {f"CKPTD_{name.upper()}": value for name, value in values.items()}
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                process_group=0,
            )
        except (OSError, ValueError) as error:
            return f"cannot be started: {error}"
        self._processes.add(process)
        tail = bytearray()
        reader = threading.Thread(target=_keep_tail, args=(process, tail), daemon=True)
        reader.start()
        try:
            code = process.wait(hook.timeout)
        except subprocess.TimeoutExpired:
            _kill(process)
            process.wait()
            return f"was stopped at its time limit of {hook.timeout:g} s"
        finally:
            self._processes.discard(process)
        reader.join(1)
        last_lines = " ".join(tail.decode(errors="replace").strip().splitlines()[-2:])
        return f"exited with {code}" + f": {last_lines}" * bool(last_lines) if code else None


def _keep_tail(process: subprocess.Popen[bytes], tail: bytearray) -> None:
    """Read the process's output to its end, and keep the last bytes in `tail`."""
    assert process.stdout
    with process.stdout:
        while chunk := os.read(process.stdout.fileno(), 1 << 16):
            tail[:] = (tail + chunk)[-_TAIL_BYTES:]


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
