"""A long command shows how far it has come, on a terminal only, and leaves nothing of that behind."""

import contextlib
import os
import re
import subprocess
import sys

import pytest
from support.saves import write_run

# Each read, pass and walk is slow, so that the line is drawn while it lasts.
SLOWED = """
import time, ckptd.cli.main, ckptd.cli.progress as progress, ckptd.engine.perform as perform
import ckptd.engine.reconciler as reconciler, ckptd.report.walk as walk
progress._SHOWN_AFTER_S, progress._REDRAW_S = 0, 0.01
def slowed(real):
    return lambda *given: (real(*given), time.sleep(0.1))[0]
perform.perform = slowed(perform.perform)
reconciler.Reconciler.reconcile = slowed(reconciler.Reconciler.reconcile)
walk.Walk.count = slowed(walk.Walk.count)
ckptd.cli.main.main()
"""
CLEAR = "\r\x1b[K"


def on_a_terminal(*arguments):
    ours, theirs = os.openpty()
    command, output = [sys.executable, "-c", SLOWED, *arguments], b""
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while piece := terminal.read(1 << 16):
                output += piece
    assert process.returncode == 0, output
    return output.decode()


@pytest.mark.integration
@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("ls", r"1 save read; \d+% of .*: step_\d.pt"),
        ("verify", r"1 save read; \d+% of .*: step_\d.pt"),
        ("report", r"step_\d.pt"),
        ("report", r".*measuring"),
        ("run --once --settle=0", "2 saves checked, 0 waiting, 0 deleted"),
    ],
)
def test_progress_is_shown_and_taken_away(run, command, shown):
    output = on_a_terminal(*command.split(), write_run(run, "1 2"))
    assert re.search(rf"\[\d+s\] {shown}", output)
    left = [line.rpartition(CLEAR)[2] for line in output.split("\r\n")]
    assert any(left) and not [line for line in left if re.match(r"\[\d+s\]", line)]


@pytest.mark.integration
def test_a_pipe_gets_no_progress(run):
    done = subprocess.run([sys.executable, "-c", SLOWED, "verify", write_run(run, "1")], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"") and done.stdout.startswith(b"good")
