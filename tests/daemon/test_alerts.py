"""Stalls, runs that vanish, and the hooks that tell someone of a problem."""

import json
import logging
import shutil
import signal
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support.driving import Daemon, cli, codes, reconciler_of, settle, spawn
from support.processes import ROOT, until
from support.saves import save_file_at, write_run

from ckptd.job.end import record_end
from ckptd.model.files import ReadOptions
from ckptd.resume.target import locate


@pytest.fixture
def later(monkeypatch):
    """Return the problems of a daemon two hours on."""

    def codes_later(daemon):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda now=time.time: now() + 7200)
            return codes(settle(daemon))

    return codes_later


def watching(root, **settings):
    daemon = reconciler_of(root, stall_after="1h", **settings)
    time.sleep(0.02)  # files are dated by a coarser clock
    daemon.volume.watched_since = time.time()
    time.sleep(0.02)
    return daemon


def test_only_a_run_that_saved_while_watched_can_stall(run, later):
    daemon = watching(write_run(run, "1"))
    assert later(daemon) == set()
    write_run(run, "2")
    assert (codes(settle(daemon)), later(daemon)) == (set(), {"stalled"})


@pytest.mark.parametrize("finished", [True, False])
def test_a_run_that_exec_saw_finish_is_not_stalled_until_it_saves_again(run, later, finished):
    daemon = watching(run.parent)
    settle(daemon)
    record_end(locate(write_run(run, "1"), ReadOptions()), (), finished)
    assert later(daemon) == (set() if finished else {"stalled"})
    time.sleep(0.02)
    write_run(run, "2")
    assert later(daemon) == {"stalled"}


@pytest.mark.parametrize(
    ("first", "second"),
    [("lightning_logs/version_0/checkpoints", "lightning_logs/version_1/checkpoints"), (".", "checkpoints")],
)
def test_training_that_has_gone_on_in_another_folder_stalls_only_there(run, later, first, second):
    daemon = watching(run)
    for step, folder in enumerate((first, second), 1):
        save_file_at(run / folder, step, name="epoch=0-step={}.ckpt")
        time.sleep(0.02)
    later(daemon)
    assert [problem.path for problem in daemon.report.problems] == [str(run / second)]


def test_a_run_that_vanishes_is_logged(run, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ckptd"), "propagate", True)
    daemon = reconciler_of(write_run(run, "1 2 3").parent, latest=2)
    settle(daemon)
    shutil.rmtree(run)
    settle(daemon), settle(daemon)
    assert [record.message for record in set(caplog.records) if record.fields["event"] == "vanished"] == [
        "the run is gone, and ckptd did not remove its 2 saves"
    ]


@pytest.fixture
def webhook():
    """A server that refuses its first request."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.texts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(200 if server.texts[1:] else 503)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.texts = []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def hooks(when, *command):
    return "--set", f"hooks={json.dumps([{'when': when, 'run': list(map(str, command))}])}"


@pytest.mark.integration
def test_a_stall_reaches_a_webhook_that_fails_at_first_and_accept_ends_it(tmp_path, webhook):
    (runs := tmp_path / "runs").mkdir()
    flags = [*hooks("problem", sys.executable, ROOT / "examples/slack_hook.py"), "--set", "stall_after=1s"]
    environment = {"SLACK_WEBHOOK_URL": f"http://127.0.0.1:{webhook.server_port}/hook", "no_proxy": "*"}
    with Daemon(tmp_path, runs, *flags, environment=environment) as daemon:
        run = write_run(runs / '<!channel> "a"', "1")
        until(lambda: len(webhook.texts) == 2 and daemon.problems == {"stalled"})
        assert "has finished" in cli("accept", run).out
        until(lambda: not daemon.problems)
    first, second = webhook.texts
    assert first == second and first.startswith("stalled on ")
    assert f'{runs}/&lt;!channel&gt; "a": has saved nothing for' in first


def test_each_problem_runs_its_hook_with_its_code(run, tmp_path):
    flags = hooks("problem", "sh", "-c", 'echo "$1 $CKPTD_CHECKPOINT" >> "$0"', tmp_path / "calls", "{code}")
    assert (
        spawn("run", write_run(run, "1 2:nan"), "--once", "--budget", "1kB", "--settle", "0", *flags).code
        == 5
    )
    assert sorted((tmp_path / "calls").read_text().splitlines()) == [
        "disk-blocked ",
        f"nonfinite {run}/step_2.pt",
    ]


@pytest.mark.integration
def test_a_reload_repeats_no_problem_and_a_rejected_one_is_itself_reported(run, tmp_path):
    calls, config = tmp_path / "calls", tmp_path / "config.yaml"
    config.write_text("settle: 0")
    flags = hooks("problem", "sh", "-c", 'echo "$CKPTD_CODE" >> "$0"', calls)
    with Daemon(tmp_path, write_run(run, "1 2:nan"), "-c", config, *flags) as daemon:
        until(calls.exists)
        daemon.process.send_signal(signal.SIGHUP)
        until(lambda: " reloaded" in daemon.log)
        config.write_text("setle: 0")
        daemon.process.send_signal(signal.SIGHUP)
        until(lambda: "reload-rejected" in calls.read_text())
        assert daemon.stop() == 0
    assert calls.read_text().split() == ["nonfinite", "reload-rejected"]


@pytest.mark.integration
def test_a_failed_hook_of_a_checkpoint_is_tried_again(run, tmp_path):
    script = 'echo try >> "$0"; test $(wc -l < "$0") = 2'
    with Daemon(
        tmp_path, write_run(run, "1"), "--settle", "0", *hooks("good", "sh", "-c", script, tmp_path / "tries")
    ) as daemon:
        until(lambda: "has run for `good`" in daemon.log and not daemon.problems)
    assert "hook-failed" in daemon.log and (tmp_path / "tries").read_text() == "try\ntry\n"
