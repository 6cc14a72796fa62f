"""`ckptd why`."""

from support.driving import cli, tend
from support.mirrors import send
from support.saves import write_run

from ckptd.store.usage import bytes_under


def test_why_answers_after_the_deletion_and_knows_what_was_not_its_doing(run):
    tend(write_run(run, "1 2 3"), latest=2)
    (run / "step_2.pt").unlink()
    (run / "notes.txt").touch()
    assert "deleted step_1.pt: no rule keeps it" in cli("why", run / "step_1.pt").out
    assert "ckptd did not delete it" in cli("why", run / "step_2.pt").out
    assert "not a save" in cli("why", run / "notes.txt").out
    assert cli("why", run / "step_9.pt").code == 2


def test_why_measures_a_budget_over_all_that_the_config_watches(tmp_path):
    first, second = (write_run(tmp_path / name / "run", "1 2 3 4") for name in ("a", "b"))
    tend(first), tend(second)
    config = tmp_path / "ckptd.yaml"
    budget = bytes_under([first.parent, second.parent]) * 9 // 10
    config.write_text(
        f"watch: [{first.parent}, {second.parent}]\n"
        f"keep: {{latest: 1}}\nsettle: 0\ndisk: {{budget: {budget}B}}\n"
    )
    saves = sorted(tmp_path.glob("*/run/step_*.pt"))
    plans = {save: cli("why", save, "--config", config, "--json").json["plan"] for save in saves}
    assert "delete" in plans.values()
    assert cli("run", "--once", "--config", config).code == 0
    assert {save for save in saves if not save.exists()} == {s for s in saves if plans[s] == "delete"}


def test_why_plans_a_run_alone_if_the_config_does_not_watch_it(run, tmp_path):
    tend(write_run(run, "1 2"))
    config = tmp_path / "ckptd.yaml"
    config.write_text(f"watch: {tmp_path / 'elsewhere'}\nkeep: {{latest: 1}}\n")
    assert cli("why", run / "step_1.pt", "--config", config, "--json").json["plan"] == "delete"


def test_why_says_that_its_answer_may_change_while_saves_are_unverified(run):
    write_run(run, "1 2")
    assert "not verified yet" in cli("why", run / "step_1.pt").out
    tend(run)
    assert cli("why", run / "step_1.pt", "--json").json["advice"] is None


def test_why_explains_a_whole_run(run):
    tend(write_run(run, "1 2 3 4:nan"), latest=2)
    said = cli("why", run).out
    assert "a run with 3 saves" in said and "keep step_3.pt: resume point" in said
    assert "nonfinite: " in said and "deleted step_1.pt" in said
    assert cli("why", write_run(run.with_name("other"), "1").parent).code == 2


def test_why_owns_up_to_a_deletion_that_the_mirror_has_repeated(run, tmp_path):
    (mirror := tmp_path / "mirror").mkdir()
    send(write_run(run, "1 2 3"), mirror, latest=1)
    send(run, mirror, latest=1, m_latest=1)
    told = cli("why", run / "step_1.pt").out
    assert "deleted-in-mirror" in told and "did not delete it" not in told
