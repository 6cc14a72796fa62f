"""A small process that ends the trainer if `ckptd exec` is killed. It is run as a script.

Left running, the trainer would write into the run beside the one that its scheduler starts next.
Its input is the trainer's process id on one line, and then a second line if all ends well.
"""

import sys
from contextlib import suppress

MARKER = "CKPTD_EXEC_ID"
# Time to save on SIGTERM, as long as Slurm and Kubernetes give by default.
_GRACE_S = 30.0


def _end_job(pid: int, job: str) -> None:
    """End the process `pid`, all that carry the job's marker in their environment, and their children."""
    import psutil

    def members() -> list[psutil.Process]:
        found = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process in known or process.environ().get(MARKER) == job:
                    found |= {process, *process.children(recursive=True)}
        return list(found)

    known: list[psutil.Process] = []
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
    if len(lines) == 1:
        _end_job(int(lines[0]), sys.argv[1])
