"""The units, the manifest, the batch script and the alert rules, checked without starting an init."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
import yaml
from support.driving import index_of, spawn
from support.processes import CKPTD, ROOT, until
from support.saves import save_file_at, steps_in, write_run
from support.servers import Minio

POD = yaml.safe_load((ROOT / "deploy/job.yaml").read_text())["spec"]["template"]["spec"]
UNITS = ["ckptd.service", "ckptd@.service", "ckptd-once@.service", "ckptd-once@.timer", "user/ckptd.service"]


def tool(name):
    """CI installs them all, so there a missing one is a failure."""
    found = shutil.which(name)
    if not found and not os.environ.get("CI"):
        pytest.skip(f"{name} is not installed")
    return found


def passes(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.integration
@pytest.mark.parametrize("unit", UNITS)
def test_units_verify_and_are_hardened(tmp_path, unit):
    (tmp_path / "user").mkdir()
    for name in UNITS:
        text = (ROOT / "systemd" / name).read_text()
        (tmp_path / name).write_text(re.sub(r"=\S+/bin/ckptd ", f"={sys.executable} -m ckptd ", text))
    path = tmp_path / unit
    passes(tool("systemd-analyze"), "verify", "--man=no", "--generators=no", "--recursive-errors=no", path)
    if unit.endswith("@.service"):
        passes("systemd-analyze", "security", "--offline=true", "--threshold=25", "--no-pager", path)


@pytest.mark.integration
@pytest.mark.parametrize("name", ["job.yaml", "job-mirror.yaml", "job-nodes.yaml"])
def test_the_manifest_fits_kubernetes_schema(name):
    passes(tool("kubernetes-validate"), "--strict", "-k", "1.34", ROOT / "deploy" / name)


@pytest.mark.integration
def test_the_mirror_jobs_own_command_line_goes_on_in_a_new_pod(tmp_path):
    (trainer,) = yaml.safe_load((ROOT / "deploy/job-mirror.yaml").read_text())["spec"]["template"]["spec"][
        "containers"
    ]
    server = Minio(tmp_path / "server")
    variables = {variable["name"]: variable["value"] for variable in trainer["env"]} | server.variables
    variables |= {
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
        "HOME": str(tmp_path),
        "CKPTD_SETTLE": "0",
    }
    command = [
        word.replace("/checkpoints", f"{tmp_path}/volume") for word in trainer["command"] + trainer["args"]
    ]
    try:
        passes(*command, env=variables, cwd=ROOT / "examples")
        shutil.rmtree(tmp_path / "volume")
        again = subprocess.run(command, env=variables, cwd=ROOT / "examples", capture_output=True, text=True)
    finally:
        server.kill()
    assert again.returncode == 0 and f"resuming from {tmp_path}/volume/run/checkpoint-6" in again.stderr


def test_what_that_schema_cannot_see():
    (sidecar,), (trainer,) = POD["initContainers"], POD["containers"]
    assert (sidecar["restartPolicy"], POD["restartPolicy"]) == ("Always", "Never")
    assert "readinessProbe" not in sidecar and POD["securityContext"]["runAsUser"] > 0
    mounted = {mount["name"] for container in (sidecar, trainer) for mount in container["volumeMounts"]}
    assert mounted == {volume["name"] for volume in POD["volumes"]}


@pytest.mark.integration
def test_the_manifests_own_command_lines_as_an_unprivileged_user():
    (sidecar,), (trainer,) = POD["initContainers"], POD["containers"]
    pod = Path(tempfile.mkdtemp())
    shutil.copy(ROOT / "examples/hf_trainer.py", pod)
    as_user = []
    if os.getuid() == 0:
        os.chown(pod, 61001, 61001)
        # Python and this checkout may lie in root's home folder, which that user could not read otherwise.
        read = "+dac_read_search"
        as_user = [
            "setpriv",
            "--reuid=61001",
            "--regid=61001",
            "--clear-groups",
            f"--inh-caps={read}",
            f"--ambient-caps={read}",
        ]

    def mounted(text):
        return re.sub("^(/checkpoints|/run/ckptd)", rf"{pod}\1", text)

    def start(container, words):
        variables = {variable["name"]: mounted(variable["value"]) for variable in container.get("env", ())}
        variables |= {
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
            "HOME": str(pod),
            "USER": "trainer",
        }
        return subprocess.Popen([*as_user, *map(mounted, words)], env=variables, cwd=pod)

    def probe(name):
        return start(sidecar, sidecar[name]["exec"]["command"]).wait()

    assert probe("startupProbe") != 0
    daemon = start(sidecar, sidecar["command"])
    try:
        until(lambda: probe("startupProbe") == 0)
        assert start(trainer, trainer["command"] + trainer["args"]).wait() == 0
        assert probe("livenessProbe") == 0
    finally:
        daemon.terminate()
    assert daemon.wait(60) == 0 and probe("livenessProbe") != 0
    run = pod / "checkpoints/run"
    assert index_of(run)["resume"] == "checkpoint-6"
    assert (
        (run / ".ckptd/index.json").stat().st_uid
        == (run / "checkpoint-6/model.safetensors").stat().st_uid
        != 0
    )
    shutil.rmtree(pod)


def test_as_pid_1_it_ends_on_sigterm(run):
    import psutil

    namespace = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*namespace, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    with subprocess.Popen(
        [*namespace, *CKPTD, "run", write_run(run, "1"), "--status-file", run / "status.json"]
    ) as outer:
        until(lambda: index_of(run)["resume"])
        save_file_at(run, 2)
        psutil.Process(outer.pid).children()[0].terminate()
        assert outer.wait(60) == 0
    assert '"pid": 1,' in (run / "status.json").read_text() and index_of(run)["resume"] == "step_2.pt"


@pytest.mark.integration
def test_the_batch_script_requeues_after_sigterm_and_then_resumes(run, tmp_path):
    """Slurm's own two commands are stand-ins."""
    for name, body in {
        "srun": f'echo $$ > {tmp_path}/step; exec "$@"',
        "scontrol": f'echo "$@" >> {tmp_path}/asked',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    path = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    options = {
        "env": os.environ | {"PATH": path, "SLURM_JOB_ID": "7", "CKPTD_SETTLE": "0"},
        "stdout": subprocess.PIPE,
        "text": True,
    }
    script = ["bash", ROOT / "deploy/train.sbatch", run]
    with subprocess.Popen(
        [*script, "sh", "-c", "trap 'exit 0' TERM; echo; while :; do sleep 0.05; done"], **options
    ) as job:
        job.stdout.readline()
        write_run(run, "1 2 3 4")
        os.kill(int((tmp_path / "step").read_text()), signal.SIGTERM)
        assert job.wait(60) == 143
    again = subprocess.run([*script, "echo"], **options)
    assert (again.returncode, again.stdout) == (0, f"--resume_from_checkpoint {run}/step_4.pt\n")
    assert ((tmp_path / "asked").read_text(), steps_in(run)) == ("requeue 7\n", [2, 3, 4])


@pytest.mark.integration
def test_metrics_and_rules_pass_promtool(run, tmp_path):
    for history in ("1:0.5 2:0.4", "3:0.3 4:nan"):
        write_run(run / os.fsdecode(b'a "b"\n\xff'), history)
    metrics = tmp_path / "ckptd.prom"
    (mirror := tmp_path / "mirror").mkdir()
    spawn(
        "run", run, "--once", "--metric", "loss:min", "--mirror", mirror, "--set", f"metrics_file={metrics}"
    )
    passes(tool("promtool"), "check", "metrics", input=metrics.read_text())
    rules = ROOT / "deploy/alerts.yaml"
    passes("promtool", "check", "rules", rules)
    assert set(re.findall(r"ckptd_\w+", rules.read_text())) <= set(
        re.findall(r"^# TYPE (ckptd_\w+)", metrics.read_text(), re.MULTILINE)
    )

    labels = '{run="r", series="s"}'
    values = {"last_good_timestamp_seconds": 0, "interval_seconds": 600, "live": 1}
    firing = {
        "exp_labels": {"severity": "warning", "run": "r", "series": "s"},
        "exp_annotations": {"summary": "r has had no good checkpoint for three intervals"},
    }
    case = {
        "input_series": [
            {"series": f"ckptd_series_{name}{labels}", "values": f"{value}+0x60"}
            for name, value in values.items()
        ],
        "alert_rule_test": [
            {"eval_time": when, "alertname": "CkptdNoGoodSave", "exp_alerts": alerts}
            for when, alerts in (("35m", []), ("45m", [firing]))
        ],
    }
    others = {
        'ckptd_mirror_behind_seconds{run="r"}': 3600,
        'ckptd_mirror_current{run="r"}': 0,
        'ckptd_mirror_behind_seconds{run="current"}': 0,
        'ckptd_mirror_current{run="current"}': 1,
        'ckptd_problems{code="mirror-behind"}': 1,
        'ckptd_series_suspect_step{run="r"}': 70,
    }
    case["input_series"] += [{"series": name, "values": f"{value}+0x60"} for name, value in others.items()]
    for name, summary in {
        "CkptdMirrorBehind": "Losing the disk of r would cost 1h 0m 0s of training",
        "CkptdSuspect": "r may have diverged at step 70; see `ckptd status`",
    }.items():
        alert = {"exp_labels": {"severity": "warning", "run": "r"}, "exp_annotations": {"summary": summary}}
        case["alert_rule_test"].append({"eval_time": "10m", "alertname": name, "exp_alerts": [alert]})
    (tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(rules)], "tests": [{"interval": "1m", **case}]})
    )
    passes("promtool", "test", "rules", tmp_path / "test.yaml")


@pytest.mark.integration
@pytest.mark.parametrize("dependencies", ["newest", "oldest"])
def test_the_wheel_does_the_main_job_without_torch(run, tmp_path, dependencies):
    pins = []
    if dependencies == "oldest":
        if sys.version_info >= (3, 12):
            pytest.skip("the oldest dependencies have wheels only for the oldest Python")
        declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        pins = [requirement.replace(">=", "==") for requirement in declared]
    passes(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    passes(sys.executable, "-m", "venv", tmp_path / "venv")
    passes(tmp_path / "venv/bin/pip", "install", "-q", *tmp_path.glob("*.whl"), *pins)
    assert (
        subprocess.run([tmp_path / "venv/bin/python", "-c", "import torch"], capture_output=True).returncode
        == 1
    )
    write_run(run, "1:0.1 2:0.5 3:0.4 4:flip")
    flags = ["--keep-latest", "1", "--metric", "loss:min", "--settle", "0"]
    passes(tmp_path / "venv/bin/ckptd", "run", run, "--once", *flags, cwd=tmp_path)
    assert (steps_in(run), index_of(run)["resume"]) == ([1, 3, 4], "step_3.pt") and (
        run / index_of(run)["weights"]
    ).exists()
