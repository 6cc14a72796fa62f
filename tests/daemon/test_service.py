"""What an operator meets: systemd's protocol, reloading, status, metrics, hooks and doctor."""

import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
import urllib.request
from types import SimpleNamespace

import jsonschema
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from support.driving import Daemon, cli, index_of, spawn, tend
from support.processes import ROOT, until
from support.saves import save_file_at, steps_in, write_run
from support.schemas import FOLDER, schemas

from ckptd.cli.render.dashboard import _short_names
from ckptd.daemon import resources

AWKWARD = os.fsdecode(b'it\'s "a" run\n[bold]x[/] {step} $(touch pwned) \x1b[2J \xff')
RECORD = [
    sys.executable,
    "-c",
    "import json, sys; print(json.dumps(sys.argv[2:]), file=open(sys.argv[1], 'a'))",
]


def configured(tmp_path, **settings):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"settle": "0s"} | settings))
    return tmp_path / "config.yaml"


def calls(file):
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.integration
@pytest.mark.parametrize("is_abstract", [False, True])
def test_the_notify_protocol_and_reloading(run, tmp_path, is_abstract):
    import signal

    write_run(run, "1 2 3")
    config = configured(tmp_path, watch=[{"path": str(run)}])
    name = f"@ckptd-test-{os.getpid()}" if is_abstract else f"/tmp/ckptd-test-{os.getpid()}.socket"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        manager.bind(name.replace("@", "\0"))
        manager.settimeout(60)
        daemon = Daemon(
            tmp_path, "-c", config, environment={"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "200000"}
        )

        def expect(start):
            while True:
                message, ancillary, *_ = manager.recvmsg(4096, socket.CMSG_SPACE(12))
                assert struct.unpack("3i", ancillary[0][2])[0] == daemon.process.pid
                if any(line.startswith(start) for line in message.decode().splitlines()):
                    return message.decode()

        try:
            for line in ("READY=1", "WATCHDOG=1", "STATUS=ok: 1 run, 3 saves", "WATCHDOG=1"):
                expect(line)
            configured(tmp_path, watch=[{"path": str(run)}], keep={"latets": 1})
            daemon.process.send_signal(signal.SIGHUP)
            stamp = int(expect("RELOADING=1").split("MONOTONIC_USEC=")[1])
            assert 0 < time.monotonic() * 1e6 - stamp < 60e6
            expect("READY=1"), expect("STATUS=degraded")
            assert "did you mean keep.latest" in daemon.log and daemon.problems == {"reload-rejected"}

            configured(tmp_path, watch=[{"path": str(run)}], keep={"latest": 1})
            daemon.process.send_signal(signal.SIGHUP)
            expect("RELOADING=1"), expect("READY=1"), expect("STATUS=ok: 1 run, 1 save,")
            assert steps_in(run) == [3]
            daemon.process.terminate()
            assert "EXTEND_TIMEOUT_USEC=15000000" in expect("STOPPING=1")
        finally:
            manager.close()
            if not is_abstract:
                os.unlink(name)
            assert daemon.stop() == 0


def test_status_leads_with_the_free_space_and_groups_its_problems(run, tmp_path):
    for number in range(8):
        write_run(run / f"torn_{number}", "1 2:torn 3:torn 4")
    write_run(run / "zero", "1:torn")
    spawn("run", run, "--once", "--settle", 0, "--status-file", tmp_path / "status.json")
    lines = cli("status", "--status-file", tmp_path / "status.json").out.splitlines()
    firsts = [line.split()[0] for line in lines if line]
    assert firsts.index("VOLUME") < firsts.index("no-good-save") < firsts.index("incomplete")
    torn = [line for line in lines if line.startswith("incomplete")]
    assert len(torn) == 4 and f"(and 1 more like it in {run}/torn_0)" in torn[0]
    assert torn[3].startswith("incomplete in 6 more folders: torn_3, ") and torn[3].endswith(f"below {run}")


def test_status_tells_apart_runs_whose_folders_have_one_name(tmp_path):
    runs = [tmp_path / name / "checkpoints" for name in ("small", "large")]
    for run in runs:
        write_run(run, "1 2")
    with Daemon(tmp_path / "daemon", *runs, "--settle", "0") as daemon:
        rows = cli("status", "--status-file", daemon.status_file).out.splitlines()[-2:]
    assert {row.split()[0] for row in rows} == {"small/checkpoints", "large/checkpoints"}


def test_status_notices_a_dead_daemon_at_once_and_a_left_over_file_is_not_ready(run, tmp_path):
    write_run(run, "1:0.5 2:flip")
    probe = ["status", "--status-file", tmp_path / "status.json"]
    assert cli(*probe, "--live").code == 75
    with Daemon(tmp_path, run, "--settle", "0", "--metric", "loss:min") as daemon:
        until(lambda: daemon.status["state"] == "degraded")
        assert [cli(*probe, flag).code for flag in ("--live", "--ready", "--json")] == [0, 0, 0]
        shown = cli(*probe).out
        assert "degraded" in shown and "step_1.pt (0.5)" in shown and "fix: resume skips it" in shown
        assert (
            "another ckptd reports to it"
            in spawn("run", run, "--once", "--status-file", daemon.status_file).err
        )
        assert daemon.status["daemon"]["pid"] == daemon.process.pid
        for name, document in (("status", daemon.status), ("index", index_of(run))):
            jsonschema.validate(document, json.loads((FOLDER / f"{name}.json").read_text()))
    assert [cli(*probe, flag).code for flag in ("--live", "--ready")] == [75, 75]
    assert " dead " in cli(*probe).out and cli(*probe, "--json").json["alive"] is False

    from_another_host = json.loads(daemon.status_file.read_text()) | {"kernel": "another"}
    for age, live in ((0, 0), (60, 75)):
        daemon.status_file.write_text(json.dumps(from_another_host | {"updated": time.time() - age}))
        assert [cli(*probe, flag).code for flag in ("--live", "--ready")] == [live, 75]


def test_the_published_schemas_are_those_of_the_models():
    assert {path.name: path.read_text() for path in FOLDER.iterdir()} == schemas(), "run `make schemas`"
    example = yaml.safe_load((ROOT / "config.example.yaml").read_text())
    jsonschema.validate(example, json.loads(schemas()["config.json"]))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(example | {"kep": {}}, json.loads(schemas()["config.json"]))


def test_gpu_memory_is_reported_where_nvml_answers(monkeypatch):
    nvml = SimpleNamespace(
        NVMLError=KeyError,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex={0: "first"}.__getitem__,
        nvmlDeviceGetMemoryInfo=lambda device: SimpleNamespace(total=80, used=30),
        nvmlDeviceGetName=str,
    )
    sessions = []
    nvml.nvmlInit, nvml.nvmlShutdown = lambda: sessions.append("open"), lambda: sessions.append("shut")
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(resources, "_gpus", resources._gpus.__wrapped__)
    resources.host()
    assert sessions == ["open", "shut"], "an open session would block a reset of the GPU"
    assert [(gpu.name, gpu.memory_total, gpu.memory_used) for gpu in resources.host().gpus] == [
        ("first", 80, 30)
    ]


def test_metrics_as_a_file_and_on_loopback(run, tmp_path):
    import psutil

    write_run(run, "1:0.5 2:0.7 3:0.9 4:nan")
    port, file = free_port(), tmp_path / "ckptd.prom"
    config = configured(
        tmp_path, listen=port, metrics_file=str(file), keep={"latest": 1, "metric": "loss:min"}
    )

    def samples(text):
        every = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return {
            (sample.name, *sample.labels.values()): sample.value
            for sample in every
            if sample.timestamp is None
        }

    with Daemon(tmp_path, run, "-c", config) as daemon:
        until(
            lambda: samples(file.read_text()).get(("ckptd_volume_deleted_checkpoints_total", str(run))) == 1
        )
        listening = [
            connection.laddr
            for connection in psutil.Process(daemon.process.pid).net_connections()
            if connection.status == "LISTEN"
        ]
        assert listening == [("127.0.0.1", port)]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        served = samples(opener.open(f"http://127.0.0.1:{port}/metrics").read().decode())
        assert spawn("run", run, "-c", config).code == 2, "the port is taken"
    assert served["ckptd_series_resume_step", str(run), "checkpoint"] == 3
    assert served["ckptd_series_best_score", str(run), "checkpoint"] == 0.5
    assert (
        served["ckptd_problems", "nonfinite"] == served["ckptd_run_checkpoints", str(run), "nonfinite"] == 1
    )
    assert file.stat().st_mode & 0o777 == 0o644


@pytest.mark.integration
def test_each_event_runs_its_hook_once_even_across_restarts(run, tmp_path):
    write_run(run, "1:0.5 2:0.1 3:0.4:flip")
    hook = {
        "when": ["good", "best", "damage"],
        "run": [*RECORD, str(tmp_path / "calls"), "{event}", "at {step}"],
    }
    config = configured(tmp_path, hooks=[hook], keep={"metric": "loss:min"})
    assert spawn("run", run, "-c", config, "--once").code == 0
    first = [["best", "at 2"], ["damage", "at 3"], ["good", "at 1"], ["good", "at 2"]]
    assert sorted(calls(tmp_path / "calls")) == first
    spawn("run", write_run(run, "4:0.9"), "-c", config, "--once")
    assert calls(tmp_path / "calls")[4:] == [["good", "at 4"]]


def test_a_blocked_disk_runs_its_hook(run, tmp_path):
    hook = {"when": "blocked", "run": [*RECORD, str(tmp_path / "calls"), "{message}"]}
    assert (
        spawn(
            "run", write_run(run, "1"), "-c", configured(tmp_path, hooks=[hook]), "--once", "--budget", "1kB"
        ).code
        == 5
    )
    ((message,),) = calls(tmp_path / "calls")
    assert "short of the disk threshold" in message


def test_a_checkpoint_is_held_while_its_hook_runs(run, tmp_path):
    script = 'while [ ! -e "$0" ]; do sleep 0.02; done; test -e "$CKPTD_CHECKPOINT"'
    config = configured(tmp_path, hooks=[{"when": "good", "run": ["sh", "-c", script, str(tmp_path / "go")]}])
    with Daemon(tmp_path, write_run(run, "1"), "-c", config, "--keep-latest", "1") as daemon:
        write_run(run, "2")
        until(lambda: index_of(run)["resume"] == "step_2.pt")
        assert index_of(run)["checkpoints"][1]["held"]
        (tmp_path / "go").touch()
        until(lambda: steps_in(run) == [2] and daemon.log.count(" hook ") == 2)
        assert not daemon.problems


@pytest.mark.integration
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_hooks_that_a_reload_or_a_stop_cuts_off_run_before_their_saves_go(run, tmp_path, number):
    (uploads := tmp_path / "uploads").mkdir()
    script = 'while [ ! -e "$0/go" ]; do sleep 0.02; done; cp "$CKPTD_CHECKPOINT" "$0"'
    hook = {"when": "good", "run": ["sh", "-c", script, str(uploads)]}
    config = configured(tmp_path, hooks=[hook], keep={"latest": 1}, drain="100ms")
    with Daemon(tmp_path, write_run(run, "1"), "-c", config) as daemon:
        for step in (2, 3, 4):
            write_run(run, str(step))
            until(lambda n=step: sum(save["held"] for save in index_of(run)["checkpoints"]) == n)
        daemon.process.send_signal(number)
        if number == signal.SIGHUP:
            until(lambda: " reloaded" in daemon.log)
            (uploads / "go").touch()
            until(lambda: steps_in(run) == [4] and 4 in steps_in(uploads))
        else:
            assert daemon.process.wait(60) == 0
            (uploads / "go").touch()
            assert spawn("run", run, "-c", config, "--once").code == 0
    assert (steps_in(run), steps_in(uploads)) == ([4], [1, 2, 3, 4])


@pytest.mark.integration
@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["sh", "-c", "sleep 600 & sleep 600"], "stopped at its time limit"),
        (["sh", "-c", "echo no such bucket >&2; exit 3"], "exited with 3: no such bucket"),
        (["no-such-program"], "cannot be started"),
    ],
)
def test_a_hook_that_fails_is_a_problem_and_lets_its_checkpoint_go(run, tmp_path, command, message):
    config = configured(tmp_path, hooks=[{"when": "good", "run": command, "timeout": "1s"}])
    result = spawn("run", write_run(run, "1"), "-c", config, "--once")
    assert result.code == 0 and message in result.err
    assert not index_of(run)["checkpoints"][0]["held"]


@pytest.mark.integration
def test_the_evaluation_example_scores_saves_and_the_best_is_kept(run, tmp_path):
    hook = {"when": "good", "run": [sys.executable, str(ROOT / "examples/evaluate.py"), "{checkpoint}"]}
    config = configured(
        tmp_path, hooks=[hook], keep={"latest": 1, "metric": "largest_weight:max", "unscored": True}
    )
    write_run(run, "1 2 3")
    import torch

    largest = {
        step: torch.load(run / f"step_{step}.pt")["model"]["layer.weight"].abs().max() for step in (1, 2, 3)
    }
    assert spawn("run", run, "-c", config, "--once").code == 0
    assert steps_in(run) == sorted({max(largest, key=largest.get), 3})


@pytest.mark.integration
@pytest.mark.parametrize("log_format", ["text", "json"])
def test_an_awkward_name_stays_text_everywhere(tmp_path, log_format):
    run = write_run(tmp_path / "runs" / AWKWARD, "1 2 3:flip")
    hook = {"when": "damage", "run": [*RECORD, str(tmp_path / "calls"), "{run}"]}
    config = configured(
        tmp_path,
        hooks=[hook],
        log_format=log_format,
        metrics_file=str(tmp_path / "m.prom"),
        keep={"latest": 1},
    )
    status = ["--status-file", tmp_path / "status.json"]
    log = spawn("run", run.parent, "-c", config, "--once", *status, cwd=tmp_path).err
    assert calls(tmp_path / "calls") == [[str(run)]] and not (tmp_path / "pwned").exists()
    assert spawn("resume", run).path == run / "step_2.pt"
    assert cli("ls", run, "--json").json["runs"][0]["path"] == str(run)
    escaped = 'it\'s "a" run\\n[bold]x[/] {step} $(touch pwned) \\x1b[2J \\xff'
    shown = [
        cli(*command).out
        for command in (
            ["ls", run],
            ["status", *status],
            ["verify", run],
            ["doctor", run],
            ["why", run / "step_1.pt"],
        )
    ]
    for text in [*shown, *([log] if log_format == "text" else [])]:
        assert escaped in text and "\x1b" not in text
    if log_format == "json":
        assert all(json.loads(line)["path"].startswith(str(run)) for line in log.splitlines()[:-2])
    families = text_string_to_metric_families((tmp_path / "m.prom").read_text())
    assert {s.labels["run"] for f in families for s in f.samples if "run" in s.labels} == {
        f"{run.parents[1]}/{escaped}"
    }


def test_doctor_passes_a_sound_set_up_and_writes_nothing(run):
    result = cli("doctor", write_run(run, "1:0.5"), "--keep-latest", "1", "--metric", "loss:min")
    assert result.code == 0 and "locks work" in result.out and "scores found: loss" in result.out
    assert os.listdir(run) == ["step_1.pt"]


def test_doctor_gives_each_fault_its_fix(run, tmp_path, monkeypatch):
    from ckptd.commands import doctor

    (tmp_path / "limit").write_text("1\n")
    monkeypatch.setattr(doctor, "_WATCH_LIMIT", tmp_path / "limit")
    for step in range(1, 6):
        save_file_at(run, step, 0.5)
        (run / f"step_{step - 1}.pt").unlink(missing_ok=True)
        tend(run)
    watch = [{"path": str(run)}, {"path": str(tmp_path / "gone")}]
    config = configured(
        tmp_path,
        watch=watch,
        guard=False,
        keep={"latest": 2, "metric": "acc:max"},
        hooks=[{"when": "good", "run": ["nope"]}],
    )
    result = cli("doctor", "-c", config, "--json")
    found = {problem["code"] for problem in result.json["problems"] if problem["fix"]}
    assert (result.code, found) == (
        2,
        {"root-missing", "metric-missing", "hook-missing", "no-events", "rotation-competes"},
    )


def test_a_warning_of_watchdog_is_a_line_of_our_log():
    program = (
        "import logging, warnings, watchdog.observers.inotify as inotify;"
        "from ckptd.daemon.log import start_logging;"
        "start_logging('json'); logging.getLogger(inotify.__name__).warning('no watch for %s', 'a\\nb');"
        "warnings.warn('odd')"
    )
    log = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr
    logged, warned = (json.loads(line)["message"] for line in log.splitlines())
    assert logged == "no watch for a\nb" and "UserWarning: odd" in warned


def test_a_run_that_moves_into_a_new_folder_is_still_watched_and_nothing_is_warned_of(run, tmp_path):
    write_run(run, "1")
    moved = run.parent / "new/run"
    with Daemon(tmp_path, run.parent, "--rescan", "1h") as daemon:
        daemon.process.send_signal(signal.SIGSTOP)
        moved.parent.mkdir()
        run.rename(moved)
        daemon.process.send_signal(signal.SIGCONT)
        for step in (2, 3):
            save_file_at(moved, step)
            until(lambda name=f"step_{step}.pt": index_of(moved)["resume"] == name)
    assert "arning" not in daemon.log


def test_the_status_of_one_run_names_it_and_not_only_its_folder_of_saves():
    path = "/data/gpt/lightning_logs/version_0/checkpoints"
    assert _short_names([path]) == {path: "gpt/lightning_logs/version_0/checkpoints"}
