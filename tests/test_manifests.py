"""What the shipped files tell Slurm, pip and node_exporter."""

import os
import re
import subprocess

import pytest
from support.driving import spawn
from support.processes import ROOT
from support.saves import write_run


def test_one_task_of_an_array_requeues_only_itself(run, tmp_path):
    for name, script in (("srun", "exit 143"), ("scontrol", 'echo "$@"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "3", "SLURM_ARRAY_JOB_ID": "3", "SLURM_ARRAY_TASK_ID": "0"}
    environment = os.environ | slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    script = ["bash", ROOT / "deploy/train.sbatch", run, "true"]
    assert subprocess.run(script, env=environment, capture_output=True, text=True).stdout == "requeue 3_0\n"


def test_nothing_says_to_install_the_unpublished_name():
    folders = ("deploy", "systemd", "docs", "examples", "ckptd")
    files = [*ROOT.glob("*.md"), *(path for folder in folders for path in (ROOT / folder).rglob("*"))]
    by_name = re.compile(rb"(install|inject|uv add|uvx|pipx run)( +-\S+)* +['\"`]?ckptd(?![\w@/*-]|\.\w| @)")
    texts = {path: path.read_bytes() for path in files if path.is_file() and path.suffix != ".pyc"}
    assert [path.name for path, text in texts.items() if by_name.search(text)] == []


@pytest.mark.integration
def test_the_metrics_files_of_two_users_share_no_series(tmp_path):
    series = []
    for user in ("alice", "bob"):
        file = tmp_path / f"{user}.prom"
        run = write_run(tmp_path / user, "1 2:flip")
        spawn("run", run, "--once", "--settle", "0", "--set", f"metrics_file={file}")
        series.append({line.rpartition(" ")[0] for line in file.read_text().splitlines() if line[0] != "#"})
    assert any(name.startswith("ckptd_problems{") for name in series[0]) and not series[0] & series[1]
