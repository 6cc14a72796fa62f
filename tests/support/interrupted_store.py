"""Sends or restores a run, and kills itself or the server at a chosen moment of its requests.

python -m support.interrupted_store send|restore RUN URL POSITION PID   A PID of 0 stands for this process.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

from ckptd.mirror.remote import bucket_store
from support.mirrors import resume, send

NOT_REACHED = 42


def main(work, run, url, position, pid):
    moments = itertools.count()

    def moment():
        if next(moments) == int(position):
            os.kill(int(pid) or os.getpid(), signal.SIGKILL)

    def in_mid_stream(pieces):
        for index, piece in enumerate(pieces):
            if index == 9:  # after the first part, and before the second
                moment()
            yield piece

    def interrupt(name):
        real = getattr(bucket_store.BucketStore, name)

        def call(store, key, *rest):
            moment()
            if name == "write_stream":
                return real(store, key, in_mid_stream(rest[0]), *rest[1:])
            return in_mid_stream(real(store, key, *rest)) if name == "read_range" else real(store, key, *rest)

        setattr(bucket_store.BucketStore, name, call)

    for name in (
        "children",
        "walk",
        "read",
        "read_range",
        "write",
        "create",
        "write_stream",
        "delete",
        "delete_below",
    ):
        interrupt(name)
    bucket_store._RETRIES["max_retries"] = 0
    if work == "send":
        send(Path(run), url, m_latest=1)
    else:
        assert resume(Path(run), url).code in (0, 75)
    sys.exit(0 if next(moments) > int(position) else NOT_REACHED)


if __name__ == "__main__":
    main(*sys.argv[1:])
