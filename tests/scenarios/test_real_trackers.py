"""Real trainers that log to the real W&B and MLflow packages, under the daemon."""

import json
import os
import signal
import subprocess
import sys

import pytest
from runs import tracked
from runs.tracked import ENVIRONMENT, SAVES, STEPS_PER_SAVE, URIS, error_at
from support.driving import Daemon, cli, listed, spawn
from support.processes import ROOT, until
from support.saves import save_file_at, steps_in

from ckptd.formats.wandb_log import WandbLog
from ckptd.scores.names import is_score

pytestmark = pytest.mark.trainers
TRACKERS = ["wandb", *URIS]
KEEP = ["--keep-latest", "1", "--metric", "val_error:min"]
LAST = SAVES * STEPS_PER_SAVE


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for name, value in (ENVIRONMENT | {"HOME": str(tmp_path), "CKPTD_RESCAN": "1s"}).items():
        monkeypatch.setenv(name, value)
    return tmp_path / "project"


def command(*arguments):
    return [sys.executable, tracked.__file__, *map(str, arguments)]


def python(code):
    return subprocess.run([sys.executable, "-c", code], check=True)


def folder_of(project, loop, name):
    if loop != "lightning":
        return project / name
    (folder,) = project.rglob(f"{(project / name).read_text()}/checkpoints")
    return folder


def scores_in(folder):
    saves = (save for save in listed(folder, "--quick")["checkpoints"] if save["series"] != "final")
    return {save["step"]: save["metrics"].get("val_error") for save in saves}


@pytest.mark.parametrize("tracker", TRACKERS)
@pytest.mark.parametrize("loop", ["plain", "trainer", "lightning"])
def test_each_run_of_a_sweep_keeps_its_best_through_a_kill_and_a_resume(project, tmp_path, loop, tracker):
    best_and_stop = {"out/a": (2, 5), "out/b": (6, 4), "out/c": (4, 0)}
    if tracker in URIS:  # three at once would race to make the store
        python(f"import mlflow; mlflow.MlflowClient({URIS[tracker]!r}).create_experiment('lightning_logs')")
    with Daemon(tmp_path / "daemon", project, *KEEP) as daemon:
        jobs = [subprocess.Popen(command(loop, tracker, name, *pair)) for name, pair in best_and_stop.items()]
        assert [job.wait() for job in jobs] == [-signal.SIGKILL, -signal.SIGKILL, 0]
        jobs = [subprocess.Popen(command(loop, tracker, n, best_and_stop[n][0])) for n in ("out/a", "out/b")]
        assert [job.wait() for job in jobs] == [0, 0]
        for name, (best, stop) in best_and_stop.items():
            folder = folder_of(project, loop, name)
            # The rows that W&B had not flushed are lost with the kill, so their saves may be the best.
            unflushed = {n * STEPS_PER_SAVE for n in range(stop - 2, stop + 1) if tracker == "wandb" and stop}
            wanted = {step: pytest.approx(error_at(step, best)) for step in (best * STEPS_PER_SAVE, LAST)}

            def is_pruned(folder=folder, unflushed=unflushed, wanted=wanted):
                scores = scores_in(folder)
                lost = {step for step in unflushed & scores.keys() if scores[step] is None}
                assert scores.keys() >= wanted.keys()
                return {step: scores[step] for step in scores.keys() - lost} == wanted

            until(is_pruned)
        assert until(lambda: not daemon.problems)
    for log in project.glob("wandb/offline-run-*/*.wandb"):
        assert_read_as_by_wandb(log)


def assert_read_as_by_wandb(path):
    history = [sys.executable, "-m", "wandb", "leet", "history", path, "--keys", "*", "--limit", "1000"]
    theirs = json.loads(subprocess.run(history, capture_output=True, check=True).stdout)
    (log := WandbLog(path)).update()
    curves = log.launches[0].curves
    assert not theirs["has_more"] and curves.keys() == set(theirs["keys"]) >= {"val_error"}
    for name in filter(is_score, curves):
        curve, axis = curves[name], theirs["axes"][name]
        rows = [(row.get(axis, row["_step"]), row[name]) for row in theirs["rows"] if name in row]
        expected = [(step, repr(float(value))) for step, value in rows]
        assert list(zip(curve.steps, map(repr, curve.values), strict=True)) == expected


def test_exec_sees_which_wandb_run_is_its_trainers(project):
    jobs = [
        subprocess.Popen(
            ["ckptd", "exec", name, "--watch", *KEEP, "--", *command("without_config", "wandb", name, best)]
        )
        for name, best in (("a", 2), ("b", 5))
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    assert spawn("run", "--once", project, *KEEP).code == 0
    assert (steps_in(project / "a"), steps_in(project / "b")) == ([8, LAST], [20, LAST])


@pytest.mark.parametrize("tracker", URIS)
def test_exec_finds_the_store_of_a_run_that_saves_elsewhere(project, tmp_path, tracker):
    far = tmp_path / "scratch"
    tag = {"MLFLOW_RUN_CONTEXT": json.dumps({"ckptd.run": str(far)})}
    job = spawn("exec", far, "--", *command("without_config", tracker, far, 3), env=os.environ | tag)
    assert job.code == 0 and spawn("run", "--once", far, *KEEP).code == 0
    assert steps_in(far) == [12, LAST]


def test_a_nan_that_mlflow_stores_as_0_does_not_rank(project):
    subprocess.run(command("plain", "mlflow-sqlite", "out", 3), check=True)
    metrics = [save["metrics"] for save in listed(project / "out")["checkpoints"]]
    assert [scores["diverged"] for scores in metrics] == [None] * SAVES


def test_a_database_is_read_while_three_trainers_log_as_fast_as_they_can(project):
    subprocess.run(command("plain", "mlflow-sqlite", "out", 3), check=True)
    flood = (
        "import mlflow, os; mlflow.set_tracking_uri('sqlite:///mlflow.db')\n"
        "mlflow.start_run(); print(flush=True)\n"
        "while not os.path.exists('stop'): mlflow.log_metric('loss', 1)"
    )
    jobs = [subprocess.Popen([sys.executable, "-c", flood], stdout=subprocess.PIPE) for _ in range(3)]
    try:
        assert all(job.stdout.readline() for job in jobs)
        listings = [spawn("ls", "out", "--json").json["runs"][0]["checkpoints"] for _ in range(5)]
    finally:
        (project / "stop").touch()
    assert [job.wait() for job in jobs] == [0, 0, 0]
    assert all(
        save["metrics"]["val_error"] == error_at(save["step"], 3) for saves in listings for save in saves
    )


def test_the_manuals_hook_takes_a_score_through_mlflows_client(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", URIS["mlflow-sqlite"].replace("mlflow.db", "elsewhere.db"))
    python(
        "import mlflow; mlflow.start_run(run_name='gpt'); mlflow.log_metric('val_loss', 0.25, step=10);"
        "mlflow.log_metric('val_loss', 0.5, step=20)"
    )
    save = save_file_at(project / "gpt", 10)
    hook = [sys.executable, ROOT / "examples/mlflow_hook.py", save, project / "gpt", "10", "val_loss"]
    subprocess.run(hook, check=True)
    assert cli("why", save, "--json").json["scores"] == {"val_loss": 0.25}
