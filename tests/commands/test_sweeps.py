"""`ls --summary`, and the best of several runs."""

import shutil
import sys

import pytest
from support.driving import cli, tend
from support.saves import flip_bit, write_run

import ckptd
from ckptd.cli.render import summary, tables

LOSS = ("--metric", "loss:min")


@pytest.fixture
def sweep(tmp_path):
    for name, history in {"a": "1:0.5 2:0.3 3:0.4", "b": "1:0.6 2:0.2 3:0.1:nan", "c": "5 6"}.items():
        write_run(tmp_path / "sweep" / name, history)
    return tmp_path / "sweep"


def test_the_summary_ranks_runs_and_counts_ckptds_own_files(sweep, monkeypatch):
    before = ckptd.list_runs(sweep)
    assert [(run.path.name, run.best_score, run.step, run.health) for run in before] == [
        ("b", 0.2, 2, "nonfinite"),
        ("a", 0.3, 3, "good"),
        ("c", None, 6, "good"),
    ]
    assert [run.path.name for run in ckptd.list_runs(sweep, metric="loss:max")] == ["b", "a", "c"]
    tend(sweep)
    monkeypatch.chdir(sweep)
    after = cli("ls", "--summary", "--json", "--keep-latest", 1, *LOSS).json["runs"]
    assert after[1]["bytes"] > before[1].bytes + 8192 and after[1]["prunable_bytes"] == before[1].bytes // 3
    assert [line.split()[0] for line in cli("ls", "a", "c", "--summary").out.splitlines()[1:-2]] == [
        "RUN",
        "a",
        "c",
    ]


def test_200_runs_fit_80_columns_and_a_pipe_gets_whole_names(tmp_path, monkeypatch, capsys):
    names = [f"gpt-small-openwebtext-warmup=2000-seed={n}-lr=0.0003-weight-decay=0.1" for n in range(200)]
    runs = [
        ckptd.RunSummary(
            tmp_path / name / "checkpoints",
            "eval_loss:min",
            1 + n / 7,
            None,
            120_000,
            None,
            1e9,
            "incomplete",
            3,
            10**11,
            10**10,
        )
        for n, name in enumerate(names)
    ]
    summary.print_summary(runs)
    piped = capsys.readouterr().out.splitlines()[2:-1]
    assert [line.split()[0] for line in piped] == names and piped == [line.rstrip() for line in piped]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    summary.print_summary(runs)
    shown = [tables.click.unstyle(line) for line in capsys.readouterr().out.splitlines()[2:-1]]
    assert max(map(len, shown)) <= 80 and len({line.split()[0] for line in shown}) == len(shown) == 200


def test_the_winner_of_a_sweep_is_verified_and_unscored_runs_are_named(sweep, tmp_path):
    result = cli("resume", sweep, "--best", "--across-runs", *LOSS)
    assert result.path == sweep / "b/step_2.pt" and "were not compared: c" in result.err
    flip_bit(sweep / "b/step_2.pt", keep_mtime=True)
    result = cli("export", sweep, "--best", "--across-runs", *LOSS, "-o", tmp_path / "out")
    assert (
        result.code == 0 and f"of {sweep}/a/step_2.pt" in result.err and "b/step_2.pt: corrupt" in result.err
    )


def test_asking_a_sweep_for_its_best_names_the_missing_flag(sweep, tmp_path):
    for command in (["resume"], ["export", "-o", tmp_path / "out"]):
        result = cli(*command, sweep, "--best", *LOSS)
        assert result.code == 2 and f"{sweep}/a" in result.err and "add --across-runs" in result.err
    assert "--across-runs" not in cli("resume", sweep).err


def test_a_sweep_has_no_winner_without_one_metric(sweep):
    assert (
        cli("resume", sweep, "--across-runs").code
        == cli("resume", sweep, "--best", "--across-runs").code
        == 2
    )
    tend(sweep / "a", metric="loss:min"), tend(sweep / "b", metric="loss:max")
    assert "different scores" in cli("resume", sweep, "--best", "--across-runs").err


def test_a_retired_winner_is_not_passed_over(sweep, tmp_path):
    shutil.rmtree(sweep / "c")
    assert cli("retire", sweep / "b", "-o", tmp_path / "kept", "--idle", 0, "--yes").code == 0
    result = cli("resume", sweep, "--best", "--across-runs", *LOSS)
    assert result.code == 4 and f"{tmp_path}/kept/b/step_2/model.safetensors" in result.err
    assert [(run.path.name, run.health) for run in ckptd.list_runs(sweep)] == [
        ("b", "retired"),
        ("a", "good"),
    ]
    assert cli("retire", sweep / "a", "-o", tmp_path / "kept", "--idle", 0, "--yes").code == 0
    assert f"{sweep}/b has the best loss" in cli("resume", sweep, "--best", "--across-runs").err
