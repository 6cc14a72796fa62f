"""A small process that ends the trainer if `ckptd exec` is killed. It is run as a script.

Left running, the trainer would write into the run beside the one that its scheduler starts next.
Its input is the trainer's process id once that is known, and then `ENDED` if all ends well.
"""

import sys
from contextlib import suppress

MARKER = "CKPTD_EXEC_ID"
ENDED = "ended"
# Time to save on SIGTERM, as long as Slurm and Kubernetes give by default.
_GRACE_S = 30.0


def _end_job(pids: list[int], job: str) -> None:
    """End the processes `pids`, all that carry the job's marker in their environment, and their children."""
    import psutil

    def members() -> list[psutil.Process]:
        found = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process in known or process.environ().get(MARKER) == job:
                    found |= {process, *process.children(recursive=True)}
        return list(found)

    known: list[psutil.Process] = []
    for pid in pids:
        with suppress(psutil.Error):
            known.append(psutil.Process(pid))
    known = members()
    for process in known:
        with suppress(psutil.Error):
            process.terminate()
    psutil.wait_procs(known, timeout=_GRACE_S)
    for process in members():
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    lines = sys.stdin.read().split()
    if ENDED not in lines:
        _end_job(list(map(int, lines)), sys.argv[1])
