"""A best that cannot be known blocks pruning, and one that can be known does not."""

import shutil

import pytest
from support.driving import cli, codes, listed, reconciler_of, resumed, settle, spawn, tend
from support.saves import save_file_at, steps_in, write_run

BOTH = ["loss:min", "acc:max"]


@pytest.fixture
def sweep(tmp_path):
    write_run(tmp_path / "sweep/a", "1:0.5 2:0.1 3:0.6 4:0.7")
    for step, accuracy in enumerate((0.9, 0.2, 0.3), 1):
        save_file_at(tmp_path / "sweep/b", step, name=f"step_{{}}-acc={accuracy}.pt")
    return tmp_path / "sweep"


def test_each_series_ranks_by_the_metrics_that_it_has(sweep):
    assert codes(tend(sweep, latest=1, metric=BOTH)) == set()
    assert (steps_in(sweep / "a"), steps_in(sweep / "b")) == ([2, 4], [1, 3])
    assert resumed(sweep / "b", "--best") == "step_1-acc=0.9.pt"


def test_a_metric_that_no_series_has_blocks_pruning(sweep):
    report = tend(sweep, latest=1, metric=[*BOTH, "los:min"])
    assert (steps_in(sweep / "a"), steps_in(sweep / "b")) == ([1, 2, 3, 4], [1, 2, 3])
    assert codes(report) == {"metric-missing"} and "called los;" in report.problems[0].message


def test_a_series_with_none_of_the_metrics_is_kept_whole(sweep):
    for step in (1, 2, 3):
        save_file_at(sweep / "c", step, name="step_{}-f1=0.5.pt")
    (problem,) = tend(sweep, latest=1, metric=BOTH).problems
    assert problem.path == str(sweep / "c")
    assert (steps_in(sweep / "a"), steps_in(sweep / "c")) == ([2, 4], [1, 2, 3])


@pytest.mark.parametrize(
    "log",
    [
        "wandb/run-20250101_000000-abc/run-abc.wandb",
        "../wandb/offline-run-1/run-1.wandb",
        "events.out.tfevents.1.host",
        "logs/train/events.out.tfevents.1.host",
        "../tb_logs/name/version_0/events.out.tfevents.1.host",
        "../mlruns/0/meta.yaml",
        "Results.CSV",
        "../log/history.jsonl",
    ],
)
def test_scores_in_a_log_that_is_not_read_keep_the_saves(run, log):
    (write_run(run, "1 2 3") / log).parent.mkdir(parents=True, exist_ok=True)
    (run / log).write_text("x")
    assert codes(tend(run, latest=1, metric="loss:min")) == {"metric-missing"}
    assert steps_in(run) == [1, 2, 3]
    assert codes(tend(run, latest=1, metric="loss:min", best=0)) == set()
    assert steps_in(run) == [3]


def test_a_log_that_appears_later_is_noticed(run):
    daemon = reconciler_of(write_run(run, "1"), latest=1, metric="loss:min")
    assert codes(settle(daemon)) == set()
    (run / "wandb").mkdir()
    assert codes(settle(daemon)) == {"metric-missing"}
    daemon.close()


def test_scores_that_all_round_to_zero_keep_the_saves(run):
    for step in (1, 2, 3):
        save_file_at(run, step, name="step_{}-loss=0.00.pt")
    assert codes(tend(run, latest=1, metric="loss:min")) == {"metric-missing"}
    assert steps_in(run) == [1, 2, 3]


def test_doctor_does_not_pass_a_best_with_no_scores(run):
    checked = cli("doctor", write_run(run, "1 2 3"), "--keep-latest", 1, "--metric", "loss:min", "--json")
    assert checked.code == 2 and [problem["code"] for problem in checked.json["problems"]] == [
        "metric-missing"
    ]


@pytest.mark.integration
@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("budget", ["3MB", "5.2MB", "6.4MB"])
def test_a_dry_run_shows_what_will_be_deleted(run, guard, budget):
    write_run(run, "1 2 3 4 5 6", size=100_000)
    flags = ("--keep-latest", 1, "--budget", budget, "--set", f"guard={guard}")
    shown = [save["step"] for save in listed(run, *flags)["checkpoints"] if save["plan"] != "delete"]
    spawn("run", run, "--once", "--settle", 0, *flags)
    assert steps_in(run) == sorted(shown)


def test_a_best_that_is_to_be_archived_must_be_known_too(run, tmp_path):
    report = tend(write_run(run, "1:0.1 2:0.5 3:0.6"), latest=1, archive__to=tmp_path / "a", archive__best=1)
    assert codes(report) == {"metric-missing"} and steps_in(run) == [1, 2, 3]


def test_a_score_in_a_fixed_name_alone_does_not_hide_an_unread_log(run):
    save_file_at(write_run(run, "1 2 3"), 3, 0.5, name="last.pt")
    (run / "results.csv").write_text("step,loss")
    assert codes(tend(run, latest=1, metric="loss:min")) == {"metric-missing"}
    assert steps_in(run) == [1, 2, 3]


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_log_that_starts_afresh_does_not_lose_the_known_best(run, is_copied):
    settings = {"latest": 1, "metric": "loss:min", "scores": "eval.csv"}
    (write_run(run, "1 2 3") / "eval.csv").write_text("step,loss\n1,0.9\n2,0.1\n3,0.5\n")
    tend(run, **settings)
    (write_run(run, "4 5") / "eval.csv").write_text("step,loss\n4,0.7\n5,0.8\n")
    if is_copied:
        run = shutil.copytree(run, run.with_name("copy"), copy_function=shutil.copy)
    assert codes(tend(run, **settings)) == set()
    assert steps_in(run) == [2, 5] and resumed(run, "--best") == "step_2.pt"


def test_a_corrected_row_another_log_or_another_save_replaces_a_remembered_score(run):
    settings = {"metric": "loss:min", "scores": "eval.csv"}
    (log := write_run(run, "1 2 3") / "eval.csv").write_text("step,loss\n1,0.1\n2,0.2\n3,0.05\n")
    tend(run, **settings)
    log.write_text("step,loss\n1,0.9\n")
    save_file_at(run, 3, seed=99)
    tend(run, **settings)
    assert resumed(run, "--best") == "step_2.pt"
    (run / "other.csv").write_text("step,loss\n1,0.9\n")
    tend(run, **settings | {"scores": "other.csv"})
    assert resumed(run, "--best") == "step_1.pt"
