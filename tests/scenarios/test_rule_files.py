"""A `.ckptd.yaml` sets the rules of its folder, and nothing beyond it."""

import os

import pytest
from support.driving import Daemon, cli, codes, index_of, listed, reconciler_of, resumed, settle, tend
from support.mirrors import mirrored_steps
from support.processes import until
from support.saves import save_file_at, snapshot, steps_in, write_run

HISTORY = "10:0.5 20:0.1 30:0.4 40:0.3 50:0.6"
ALL = [10, 20, 30, 40, 50]


def rules(folder, text):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".ckptd.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / ".ckptd.yaml"


@pytest.fixture
def lab(tmp_path):
    for run in ("alice/a", "alice/b", "bob/a"):
        write_run(tmp_path / "lab" / run, HISTORY)
    return tmp_path / "lab"


def left_in(lab):
    return [steps_in(lab / run) for run in ("alice/a", "alice/b", "bob/a")]


def test_each_setting_comes_from_the_nearest_file_that_names_it(lab):
    rules(lab / "alice", "keep: {latest: 2, metric: 'loss:min'}")
    rules(lab / "alice/b", "keep: {latest: 1, every_steps: }")
    planned = [[c["step"] for c in run["checkpoints"] if c["plan"] == "keep"] for run in dry_run(lab)]
    assert codes(tend(lab, latest=1, keep__every_steps=30)) == set()
    assert left_in(lab) == [[20, 30, 40, 50], [20, 50], [30, 50]] == list(map(sorted, planned))


def dry_run(lab):
    return cli("ls", lab, "--json", "--settle=0", "--keep-latest=1", "--set=keep.every_steps=30").json["runs"]


@pytest.mark.parametrize("text", ["keep:", "keep: {latest: null}"])
def test_an_empty_value_turns_the_daemons_rule_off(lab, text):
    rules(lab / "alice", text)
    tend(lab, latest=1)
    assert left_in(lab) == [ALL, ALL, [50]]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffkeep:\r\n  latest: 2\r\n",
        "keep:\n  latest: 2\n".encode("utf-16"),
        "# mine\n\nKeep:\n    Latest: '2'\n",
        "---\nkeep.latest: 2",
    ],
)
def test_it_may_be_saved_as_people_save_files(lab, text):
    rules(lab / "bob", text)
    assert codes(tend(lab)) == set() and left_in(lab) == [ALL, ALL, [40, 50]]


def test_a_running_daemon_follows_each_change(lab):
    daemon = reconciler_of(lab)
    settle(daemon)
    for text, left in (("keep: {latest: 4}", ALL[1:]), ("keep: {latest: 3}", ALL[2:])):
        settle(daemon, [rules(lab / "alice", text).parent])
        assert left_in(lab) == [left, left, ALL]
    (lab / "alice/.ckptd.yaml").unlink()
    write_run(lab / "alice/a", "60")
    settle(daemon, [lab / "alice/a"])
    assert steps_in(lab / "alice/a") == [30, 40, 50, 60]
    daemon.close()


def test_the_real_daemon_notices_it_without_a_rescan(lab, tmp_path):
    with Daemon(tmp_path / "daemon", lab, "--settle=0", "--set=rescan=1h"):
        until(lambda: index_of(lab / "bob/a")["resume"])
        rules(lab / "bob", "keep: {latest: 1}")
        until(lambda: steps_in(lab / "bob/a") == [50])
    assert left_in(lab) == [ALL, ALL, [50]]


def test_a_change_that_no_event_told_of_is_seen_before_anything_goes(lab):
    rules(lab / "alice", "keep: {latest: 5}")
    daemon = reconciler_of(lab)
    settle(daemon)
    rules(lab / "alice", "keep: {latest: 9}")
    write_run(lab / "alice/a", "60")
    settle(daemon, [lab / "alice/a"])
    assert steps_in(lab / "alice/a") == [*ALL, 60]
    daemon.close()


FAULTY = {
    "keep: {latest: two}": "keep.latest",
    "keep: {lastest: 2}": "did you mean keep.latest",
    "keep: {lastest: }": "keep.lastest",
    "latest: 2": "did you mean keep.latest",
    "keep: 2": "must be a section",
    "keep:\n\tlatest: 2": "indent with spaces",
    "- keep": "key: value",
    "": "is empty",
    "#" * 70_000: "larger than",
    "hooks: {when: good, run: 'touch ran'}": "may set only",
    "mirror: /tmp": "may set only",
    "archive.to: /tmp": "may set only",
    "prune: always": "may set only",
    "scores: /etc/passwd": "leads out of",
    "scores: ../../bob/a/scores.csv": "leads out of",
    "scores: ~/scores.csv": "leads out of",
    "scores: ../../mlflow.db": "leads out of",
    "scores: ../away/scores.csv": "leads out of",
}


@pytest.mark.parametrize("text", FAULTY, ids=lambda text: text[:30])
def test_below_a_faulty_file_nothing_is_deleted(lab, text):
    rules(lab / "alice", text), rules(lab / "alice/b", "keep: {latest: 2}")
    (lab / "alice/away").symlink_to(lab / "bob")
    (problem,) = tend(lab, latest=1).problems
    assert (problem.code, problem.path) == ("rules-faulty", str(lab / "alice"))
    assert FAULTY[text] in problem.message
    assert left_in(lab) == [ALL, ALL, [50]]
    assert FAULTY[text] in cli("why", lab / "alice/a/step_10.pt", "--json").json["advice"]


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("../bob/.ckptd.yaml")])
def test_it_must_be_an_ordinary_file(lab, make):
    rules(lab / "bob", "keep: {latest: 2}")
    make(lab / "alice/.ckptd.yaml")
    assert codes(tend(lab, latest=1)) == {"rules-faulty"} and left_in(lab) == [ALL, ALL, [40, 50]]


def test_the_other_usual_ending_stops_deletion(lab):
    (lab / "alice/.ckptd.yml").write_text("keep: {latest: 9}")
    assert codes(tend(lab, latest=1)) == {"rules-faulty"} and left_in(lab) == [ALL, ALL, [50]]


def test_a_new_link_beside_a_typed_folder_is_seen_before_anything_goes(lab):
    daemon = reconciler_of(lab / "bob", latest=1, watch=[str(lab)])
    try:
        daemon.reconcile()
        (lab / "alice/a/start").symlink_to(lab / "bob/a/step_20.pt")
        settle(daemon, hints=())
    finally:
        daemon.close()
    assert left_in(lab) == [ALL, ALL, [20, 50]] and not list((lab / "alice").rglob(".ckptd"))


def test_a_faulty_file_keeps_the_trash_the_guard_copies_and_the_mirror_too(run, tmp_path):
    (mirror := tmp_path / "mirror").mkdir()
    rules(run, "keep: {latest: 1, best: 2, metric: 'loss:min'}\nguard: true")
    for step, loss in ((10, 0.1), (20, 0.2), (30, 0.3)):
        save_file_at(run, step, loss, name="last.pt")
        tend(run, mirror__to=mirror)
    before = set(snapshot(run / ".ckptd/guard"))
    rules(run, "keep: {")
    tend(run, latest=1, mirror__to=mirror, mirror__keep__latest=1)
    assert len(before) > 2 and set(snapshot(run / ".ckptd/guard")) >= before
    assert mirrored_steps(mirror) == [10, 20, 30]
    refused = cli("retire", run, "-o", tmp_path / "weights", "--idle=0", "--yes")
    assert refused.code == 2 and "is faulty" in refused.err


def test_scores_layouts_and_ignore_are_its_own_beside_the_daemons(lab):
    for step in (1, 2, 3):
        save_file_at(lab / "alice/c", step, name="snap{}x.bin")
    (lab / "alice/a/scores.csv").write_text("step,acc\n10,0.9\n20,0.1\n30,0.1\n40,0.1\n50,0.1\n")
    rules(lab / "alice", "ignore: b/\nlayouts: {name: mine, pattern: 'snap{step}x.bin'}")
    rules(lab / "alice/a", "scores: scores.csv\nkeep.metric: acc:max")
    write_run(lab / "alice/old", HISTORY)
    assert codes(tend(lab, latest=1, ignore="old/")) == set()
    assert left_in(lab) == [[10, 50], ALL, [50]] and steps_in(lab / "alice/old") == ALL
    assert [(c["path"], c["layout"]) for c in listed(lab / "alice/c")["checkpoints"]] == [
        ("snap3x.bin", "mine")
    ]


def test_why_names_the_file_of_each_rule_and_ls_shows_an_edit_at_once(lab):
    outer, inner = (
        rules(lab / "alice", "keep: {latest: 5, best: 0}"),
        rules(lab / "alice/a", "keep.latest: 6"),
    )
    tend(lab)
    for path in (lab / "alice/a", lab / "alice/a/step_10.pt"):
        assert cli("why", path, "--json").json["rule_files"] == {
            "keep.latest": str(inner),
            "keep.best": str(outer),
        }
        assert f"{outer} sets keep.best" in " ".join(cli("why", path).out.split())
    rules(lab / "alice", "keep: {latest: 2}")
    assert [c["step"] for c in listed(lab / "alice/b")["checkpoints"] if c["plan"] == "keep"] == [50, 40]


def test_files_count_from_the_watched_path_on_even_if_a_folder_below_it_is_typed(lab, tmp_path):
    rules(tmp_path, "keep: {latest: 1}"), rules(lab / "alice", "keep: {latest: 4}")
    (config := tmp_path / "config.yaml").write_text(f"watch: [{lab}]\nkeep: {{latest: 2}}\nsettle: 0")
    for run, kept in (("alice/a", 4), ("bob/a", 2)):
        shown = cli("ls", "--json", "-c", config, lab / run).json["runs"][0]
        assert sum(c["plan"] == "keep" for c in shown["checkpoints"]) == kept


def test_a_typed_metric_ranks_a_command_and_a_configured_one_gives_way(run, tmp_path):
    write_run(run, HISTORY), rules(run, "keep.metric: loss:min")
    (config := tmp_path / "config.yaml").write_text("keep.metric: loss:max")
    assert resumed(run, "--best") == resumed(run, "--best", "-c", config) == "step_20.pt"
    assert resumed(run, "--best", "--metric=loss:max") == "step_50.pt"


def test_retire_exports_the_best_by_the_files_metric_whatever_its_other_rules(run, tmp_path):
    write_run(run, HISTORY), rules(run, "keep: {latest: , metric: 'loss:min'}")
    (run / "favourite").symlink_to("step_10.pt")
    (done,) = cli("retire", run, "-o", tmp_path / "weights", "--idle=0", "--yes", "--json").json["runs"]
    assert sorted(export["step"] for export in done["exports"]) == [20, 50] and steps_in(run) == [10]
