"""Scores and pointers as people really write them give the same result as clean ones, or keep the save."""

import json

import numpy as np
import pytest
import torch
import yaml
from support.driving import cli, codes, listed, resumed, tend
from support.parts import Trainer, full, write
from support.saves import save_file_at, steps_in, write_run

BEST = {"latest": 1, "metric": "val_loss:min"}


def with_notes(run, name, best):
    """Four saves with a note each. The second, which is the best, gets `best`."""

    def files_at(step):
        clean = json.dumps({"val_loss": step / 10})  # which is YAML too
        return {f"step_{step}/model.pt": full(step), f"step_{step}/{name}": best if step == 2 else clean}

    return Trainer(run, files_at).save(1, 2, 3, 4)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("meta.yaml", "val_loss: 0.03  # best so far\n"),
        ("meta.yaml", "val_loss: 3.0E-02\n"),
        ("meta.yaml", "val_loss: 3e-2\r\n"),
        ("meta.yaml", "step: 2\rval_loss: .03\r"),
        ("meta.yaml", "# a title\n---\n\n'Val Loss': '0.03'\n"),
        ("meta.yaml", "metrics:\n  val_loss: +0.03\n"),
        ("meta.yaml", "validation: {loss: 0.03}\n"),
        ("meta.yaml", "val_loss: 0.03\n".encode("utf-16")),
        ("meta.yaml", "\ufeffval_loss: 0.03\nnote: " + "x" * 5000),
        ("meta.yaml", yaml.dump({"val_loss": 0.03, "lr": np.float64(0.1), "betas": (0.9, 0.99)})),
        ("Metrics.YML", "val_loss: 0.03"),
        ("metadata.json", '{"step": "2", "val_loss": "0.03"}'),
        ("metadata.json", '{"val_loss": 0.03}'.encode("utf-16")),
        ("eval_results.json", '\ufeff{\r\n\t"eval": {}, "val": {"loss": " 3e-2"}\r\n}'),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_other_spellings_of_a_score_in_a_save(run, name, content):
    assert codes(tend(with_notes(run, name, content), **BEST)) == set()
    assert steps_in(run) == [2, 4] and resumed(run, "--best") == "step_2"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("meta.yaml", "val_loss: 0,03\n", "meta.yaml gives it as '0,03'"),
        ("meta.yaml", "val_loss: 3%\n", "gives it as '3%'"),
        ("meta.yaml", "Results of step 2\nval_loss: 0.03\n", "meta.yaml is not valid YAML"),
        ("meta.yaml", "val_loss: 0.03\nval_loss: 0.9\n", "val_loss is given twice"),
        ("meta.yaml", "val_loss = 0.03\n", "holds no names with values"),
        ("meta.yaml", "summary:\n  val_loss: 0.03\n", "has it under summary"),
        ("meta.yaml", yaml.dump({"val_loss": np.float64(0.03)}), "gives it as a list"),
        ("meta.yaml", "val_loss: 0.03\n#" + "x" * 70_000, "is larger than 65536 bytes"),
        ("meta.yaml", "[" * 5000, "is not valid YAML"),
        ("metadata.json", '{"val_loss": "tensor(0.0300)"}', "gives it as 'tensor(0.0300)'"),
        ("metrics.json", "{'val_loss': 0.03}", "metrics.json is not valid JSON"),
        ("metrics.json", '{"val_loss": {"mean": 0.03, "std": 0.1}}', "gives it as a mapping"),
        ("metrics.json", '[{"val_loss": 0.03}]', "holds no names with values"),
        ("scores.pt", {"val_loss": torch.tensor([0.03, 0.04])}, "gives it as a list"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_score_that_cannot_be_read_keeps_its_save(run, name, content, cause):
    with_notes(run, name, content)
    for step in (1, 3, 4) if name == "scores.pt" else ():
        write(run / f"step_{step}/{name}", {"val_loss": step / 10})
    (problem,) = tend(run, **BEST).problems
    assert problem.code == "scores-unreadable" and cause in problem.message
    assert steps_in(run) == [1, 2, 4] and cause in cli("resume", run, "--best", "--hold", 0).err
    cli("score", run / "step_2", "val_loss=0.03")
    assert codes(tend(run, **BEST)) == set() and steps_in(run) == [2, 4]


@pytest.mark.parametrize(
    "content", ["val_loss: null", "val_loss: n/a", "val_loss: .nan", "best: {val_loss: 0.01}"]
)
def test_a_score_that_was_never_measured_keeps_nothing(run, content):
    assert codes(tend(with_notes(run, "meta.yaml", content), **BEST)) == set() and steps_in(run) == [1, 4]


def test_a_mistyped_marker_does_not_cost_the_best_its_tensors(run):
    report = tend(with_notes(run, "metadata.json", '{"val_loss": 0.03,}'), **BEST)
    assert codes(report) == {"incomplete", "scores-unreadable"} and steps_in(run) == [1, 2, 4]
    cli("reject", run / "step_2")
    assert codes(tend(run, **BEST)) == set() and steps_in(run) == [1, 4]


def test_yaml_in_a_save_is_never_executed(run, tmp_path):
    with_notes(run, "meta.yaml", f"val_loss: 0.03\nx: !!python/object/apply:os.mkdir ['{tmp_path}/ran']\n")
    tend(run, **BEST)
    assert steps_in(run) == [2, 4] and not (tmp_path / "ran").exists()


def test_a_trainers_state_with_numbers_in_quotes(real_run):
    run = real_run("hf_trainer plain")
    before = [row["metrics"] for row in listed(run)["checkpoints"]]
    for file in run.glob("*/trainer_state.json"):
        file.write_text(json.dumps(json.loads(file.read_text(), parse_float=str, parse_int=str)))
    assert [row["metrics"] for row in listed(run)["checkpoints"]] == before


def test_an_exported_config_keeps_its_text_as_text(run, tmp_path):
    write(run / "step_1.pt", full(1, args={"variant": "007", "hidden": 8}))
    cli("export", run, "-o", tmp_path / "out")
    (config,) = (file for file in (tmp_path / "out").glob("[!.]*.json") if "hidden" in file.read_text())
    assert '"007"' in config.read_text()


@pytest.mark.parametrize(
    "log",
    [
        "step,val_loss,acc\n1,0.5,0.6\nstep,acc,val_loss\n2,0.9,0.1\n3,0.8,0.3\n4,0.7,0.4\n",
        "step,val_loss\n1,0.5\n\nLaunch 2\n\ufeffVal_Loss,Step\n0.1,2\n0.3,3\n0.4,4\n",
        "step,val_loss,val_loss\n1,0.5,0.5\n2,0.1,\n3,,0.3\n4,0.4,0.4\n",
        "step,split,loss\n1,val,0.5\n2,val,0.1\n2,train,0.9\n3,val,0.3\n3,train,0.01\n4,val,0.4\n",
        "step,val_loss,every\n1,0.5,step\n2,0.1,step\n3,0.3,epoch\n4,0.4,step\n",
    ],
)
def test_a_log_whose_columns_change_or_repeat(run, log):
    (write_run(run, "1 2 3 4") / "eval.csv").write_text(log)
    assert codes(tend(run, **BEST, scores="eval.csv")) == set() and steps_in(run) == [2, 4]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("best.txt", "step_1.pt\nval_loss 0.25\n"),
        ("best.txt", '"step_1.pt"\r\n'),
        ("best.txt", "# best so far, 2025-11-10\rstep_1\r"),
        ("best.txt", "step_1.pt".encode("utf-16")),
        ("best.txt", "Best model: C:\\runs\\a\\STEP_1.PT (0.10)."),
        ("best.txt", "1 0.25\n"),
        ("best.txt", "0.25 @ 1\n"),
        ("best.csv", "val_loss,step\n0.25,1\n"),
        ("best.md", "Use `step_1.pt`."),
        ("best.jsonl", '{"step": 1}\n'),
        ("logs/best.txt", "step_1.pt"),
        ("BEST", "step_1.pt\n"),
        ("Latest.TXT", "'./step_1.pt'"),
        ("best_checkpoint.txt", "step_1.pt"),
        ("best_step.txt", "best step = 1"),
        ("best.json", '{"path": "\\u0073tep_1.pt", "epochs": 10, "val_loss": 10.5}'),
        ("best_metrics.json", '{"global_step": 1, "loss": 0.11}'),
        ("best_model.yaml", "checkpoint: step_1.pt  # so far\n"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_other_spellings_of_a_pointer(run, name, content):
    write(write_run(run, "1 10 11 12") / name, content)
    tend(run, latest=1)
    assert steps_in(run) == [1, 12]


@pytest.mark.parametrize("content", ['# the best\n"checkpoints/step_1.pt"\n', "step_1.pt 0.25"])
def test_a_typed_pointer_above_the_saves(run, content):
    write_run(run / "checkpoints", "1 2 3")
    write(run / "best_checkpoint.txt", content)
    tend(run, latest=1)
    assert steps_in(run / "checkpoints") == [1, 3]


@pytest.mark.parametrize("name", ["step_{}_val_loss_{:.2f}.pt", "step-{}-val_loss-{:.2f}.pt"])
def test_negative_scores_in_names(run, name):
    for step, loss in enumerate((0.3, -0.2, -0.1, 0.1), 1):
        save_file_at(run, step, name=name.format(step, loss))
    assert codes(tend(run, **BEST)) == set() and steps_in(run) == [2, 4]


def test_a_log_with_a_group_for_each_split(run):
    rows = (
        {"step": step, "val": {"loss": abs(step - 2.1)}, "train": {"loss": 1 / step}} for step in range(1, 5)
    )
    (write_run(run, "1 2 3 4") / "eval.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert codes(tend(run, **BEST, scores="eval.jsonl")) == set() and steps_in(run) == [2, 4]


def test_a_large_file_with_best_in_its_name_is_no_pointer(run):
    write(write_run(run, "1 2 3") / "best_predictions.txt", "1\n2\n" * 10_000)
    tend(run, latest=1)
    assert steps_in(run) == [3]


def test_repair_rewrites_no_note_of_a_persons(run):
    write(write_run(run, "1") / "LATEST", "step_2.pt")
    save_file_at(run, 2, nan=True)
    cli("repair", run, "--settle", 0)
    assert steps_in(run) == [1] and (run / "LATEST").read_text() == "step_2.pt"
