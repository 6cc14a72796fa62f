"""A small process that ends the trainer if `ckptd exec` is killed. It is run as a script.

Left running, the trainer would write into the run beside the one that its scheduler starts next.
Its arguments are the job's marker and its series. Its input is the trainer's process id once that is
known, and then `ENDED` if all ends well.
"""

import sys

ENDED = "ended"
# Time to save on SIGTERM, as long as Slurm and Kubernetes give by default.
GRACE_S = 30.0


def _end_job(pid: int | None, marker: str, series: list[str]) -> None:
    # Imported here, since this process waits beside the trainer for weeks and seldom needs them.
    from ckptd.job.processes import JobProcesses

    JobProcesses(marker, pid).end(GRACE_S)

    from ckptd.job.end import record_end
    from ckptd.model.files import ReadOptions
    from ckptd.resume.target import locate

    record_end(locate(marker.partition(":")[2], ReadOptions(), in_a_hurry=True), series, finished=False)


if __name__ == "__main__":
    lines = sys.stdin.read().split()
    if ENDED not in lines:
        _end_job(int(lines[0]) if lines else None, sys.argv[1], sys.argv[2:])
