"""Runs the `console` blocks of the manual. `python transcripts.py` writes their real output into it.

A page's blocks share one shell. A comment that starts with `setup` has commands to run before them.
"""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
_BLOCK = re.compile(r"(?<=```console\n).*?(?=```)", re.DOTALL)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)", re.MULTILINE)
_SHOWN_FOLDER = "/tmp/practice"
_END = "end of one command's output"
# Times, ages, speeds and scores differ from one machine to the next.
_VARYING = re.compile(
    r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d)?"
    r"|-?\d+\.\d+(e-\d+|s\b)?|(\d+m ?)?\d+m?s\b|\d+m\b|[▁-█]+|[0-9a-f]{16}(-\d+)?"
    r"|\d+(?=\s+times\s+as\s+far)"  # how far a run diverges depends on the processor's rounding
)


def with_transcripts():
    return [page for page in PAGES if _BLOCK.search(page.read_text())]


def _output_in_a_terminal(script, folder):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CKPTD_")}
    environment |= {"COLUMNS": "80", "TERM": "xterm", "NO_COLOR": "1", "XDG_STATE_HOME": f"{folder}/.state"}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    screen, terminal = os.openpty()
    output = b""
    with subprocess.Popen(
        ["bash", "-c", script], cwd=folder, env=environment, stdout=terminal, stderr=terminal
    ):
        os.close(terminal)
        with contextlib.suppress(OSError):  # which is how a terminal says that it has been closed
            while piece := os.read(screen, 65536):
                output += piece
    os.close(screen)
    text = re.sub(r"(\r\x1b\[K[^\r\n]*)+\r\x1b\[K", "", output.decode())  # the line of progress
    text = re.sub(r"\x1b\[[\d;]*m|\r", "", text)
    return re.sub(r" +$", "", text, flags=re.MULTILINE)


def with_real_output(page):
    """Return the page's text with what its commands print now."""
    text = page.read_text()
    setup = "".join(re.findall(r"<!-- setup\n(.*?)-->", text, re.DOTALL))
    commands = [command for block in _BLOCK.findall(text) for command in _COMMAND.findall(block)]
    script = "".join(f'{typed}\necho "{_END}"\n' for typed in [setup, *commands])
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as folder:
        shutil.copy(ROOT / "examples/practice_trainer.py", f"{folder}/train.py")
        printed = _output_in_a_terminal(script, folder).replace(folder, _SHOWN_FOLDER)
    printed = re.sub(rf"(?<=\s){re.escape(socket.gethostname())}(?=\s)", "node1", printed)
    outputs = iter(printed.split(f"{_END}\n")[1:])
    return _BLOCK.sub(
        lambda block: "".join(f"$ {c}\n{next(outputs)}" for c in _COMMAND.findall(block[0])), text
    )


def words_of(text):
    """Return the words of each block. They are sorted, since a table's wrapping depends on its ages."""
    return [sorted(_VARYING.sub("#", block).split()) for block in _BLOCK.findall(text)]


if __name__ == "__main__":
    for manual_page in list(map(Path, sys.argv[1:])) or with_transcripts():
        manual_page.write_text(with_real_output(manual_page))
