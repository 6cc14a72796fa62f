import errno
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support.driving import cli, resumed, tend
from support.processes import Forked, as_another_user, until
from support.saves import (
    assert_same_bits,
    flip_bit,
    save_file_at,
    save_folder_at,
    set_mtime,
    snapshot,
    state_at,
    steps_in,
    truncate,
    write_run,
)

import ckptd
from ckptd.resume.hold_and_verify import Chooser
from ckptd.verify import blocks


@pytest.mark.parametrize(
    ("history", "code"),
    [
        ("", 3),
        ("1:torn", 3),
        ("1:flip", 4),
        ("1:nan", 4),
        ("1:torn 2:torn", 4),
        ("1:weights", 4),
        ("1 2:torn", 0),
    ],
)
def test_exit_codes_tell_no_checkpoints_yet_from_damage(run, history, code):
    result = cli("resume", write_run(run, history))
    assert (result.code, bool(result.out), bool(result.err)) == (code, code == 0, True)


def test_a_torn_save_after_a_good_one_that_is_gone_is_damage_until_the_run_is_emptied(run):
    tend(write_run(run, "1"), guard=False)
    write_run(run, "2:torn")
    (run / "step_1.pt").unlink()
    assert cli("resume", run).code == 4
    (run / "step_2.pt").unlink()
    assert cli("resume", run).code == 3
    assert cli("resume", write_run(run, "1:torn")).code == 3


def test_a_torn_fixed_name_is_never_a_fresh_start(run):
    truncate(save_file_at(run, 5000, name="ckpt.pt"))
    assert cli("resume", run).code == 4


def test_it_verifies_in_full_unless_told_to_be_quick(run):
    tend(write_run(run, "1 2"))
    flip_bit(run / "step_2.pt", keep_mtime=True)
    assert resumed(run, "--quick") == "step_2.pt"
    result = cli("resume", run)
    assert result.path == run / "step_1.pt"
    assert "step_2.pt: corrupt: the CRC fails for data/" in result.err


def test_a_passing_error_exits_75_rather_than_roll_training_back(run, monkeypatch):
    write_run(run, "1 2")
    real = os.preadv

    def failing(fd, *arguments):
        if os.readlink(f"/proc/self/fd/{fd}").endswith("step_2.pt"):
            raise OSError(errno.EIO, "Input/output error")
        return real(fd, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", failing)
        assert cli("resume", run)[:2] == (75, "")
        tend(run, latest=1)
    assert (steps_in(run), resumed(run)) == ([1, 2], "step_2.pt")


def test_one_bad_read_is_no_verdict(run, monkeypatch):
    write_run(run, "1")
    real, calls = blocks.isal_zlib.crc32, iter(range(10**6))
    monkeypatch.setattr(blocks.isal_zlib, "crc32", lambda *given: real(*given) ^ (next(calls) == 0))
    assert resumed(run) == "step_1.pt"


@pytest.fixture
def open_run(tmp_path_factory):
    """One that another user can reach."""
    import tempfile

    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    cli("resume", write_run(tmp_path_factory.mktemp("warm"), "1"))  # that user may be unable to import
    yield folder / "run"
    subprocess.run(["chmod", "-R", "u+rwx", folder], check=True)
    shutil.rmtree(folder)


def test_without_leave_to_write_it_warns_and_answers(open_run):
    write_run(open_run, "1 2").chmod(0o555)

    def scenario():
        result = cli("resume", open_run)
        assert result.path.name == "step_2.pt" and "no hold could be written" in result.err
        assert {problem.code for problem in tend(open_run, latest=1).problems} == {"cannot-own"}

    as_another_user(scenario)
    assert steps_in(open_run) == [1, 2]


@pytest.mark.parametrize("locked", ["step_2.pt", "."])
def test_without_leave_to_read_it_says_so_and_never_starts_afresh(open_run, locked):
    write_run(open_run, "1 2").chmod(0o777)
    (open_run / locked).chmod(0)

    def scenario():
        assert cli("resume", open_run).code == 75
        (problem,) = tend(open_run, latest=1).problems
        assert problem.fix == "run ckptd as the user who trains"

    as_another_user(scenario)


def test_best_takes_its_metric_from_the_daemon_unless_given_one(run):
    write_run(run, "1:0.9 2:0.1 3:0.5")
    assert "scores found: loss" in cli("resume", run, "--best").err
    tend(run, metric="loss:min")
    assert (resumed(run, "--best"), resumed(run, "--best", "--metric", "loss:max")) == (
        "step_2.pt",
        "step_1.pt",
    )


def test_weights_are_converted_on_demand_and_outlast_a_newer_save_while_held(run):
    path = cli("resume", write_run(run, "1 2:weights"), "--weights").path
    tend(write_run(run, "3 4"), latest=1)
    assert_same_bits(path, state_at(2)["model"])


def test_a_series_is_found_by_any_name_in_the_newest_run_that_has_a_usable_one(tmp_path):
    for age, (launch, name, history) in enumerate(
        [("c", "lam", "7:flip"), ("d", "slam", "9"), ("b", "my_latent_actions", "1 2"), ("a", "lam", "50")]
    ):
        folder = write_run(tmp_path / launch / "checkpoints", history, save_folder_at, name=name + "_step_{}")
        set_mtime(folder, time.time() - 100 * age)
    assert resumed(tmp_path, "--series", "lam", "--series", "latent_actions") == "my_latent_actions_step_2"
    assert resumed(tmp_path, "--series", "LAM") == "lam_step_50"
    unknown, unrelated = cli("resume", tmp_path, "--series", "lamb"), cli("resume", tmp_path)
    assert unknown.code == 2 and "found: lam, my_latent_actions, slam" in unknown.err
    assert unrelated.code == 2 and str(tmp_path / "b/checkpoints") in unrelated.err


def test_it_crosses_lightnings_versions(tmp_path):
    for version, history in ((2, "5"), (9, "7"), (10, "9:torn")):
        write_run(tmp_path / f"lightning_logs/version_{version}/checkpoints", history, name="step={}.ckpt")
    assert resumed(tmp_path) == "step=7.ckpt"


def test_wait_returns_once_there_is_a_checkpoint(run):
    assert cli("resume", run, "--wait", "10ms").code == 3
    threading.Timer(0.2, save_file_at, (run, 1)).start()
    assert resumed(run, "--wait", "1m") == "step_1.pt"


def test_when_many_nodes_ask_at_once_one_verifies(run, tmp_path):
    from ckptd.resume.hold_and_verify import Chooser
    from ckptd.verify import examine

    write_run(run, "1 2 3:flip")
    nodes = 6

    def node(number):
        real_sweep, real_choose = examine.sweep, Chooser.hold_and_verify

        def sweep(sizes, *rest):
            with (tmp_path / "reads").open("a") as reads:
                reads.write(f"{next(iter(sizes)).name}\n")
            return real_sweep(sizes, *rest)

        def choose_together(*arguments):
            (tmp_path / f"asked-{number}").touch()
            until(lambda: len(list(tmp_path.glob("asked-*"))) == nodes)
            return real_choose(*arguments)

        examine.sweep, Chooser.hold_and_verify = sweep, choose_together
        assert resumed(run) == "step_2.pt"

    for child in [Forked(node, number) for number in range(nodes)]:
        child.wait()
    assert (tmp_path / "reads").read_text().split() == ["step_3.pt", "step_3.pt", "step_2.pt"]


def test_the_python_calls(run):
    assert (ckptd.resume_point(run), ckptd.list_checkpoints(run), ckptd.best_score(run, "loss:min")) == (
        None,
        [],
        None,
    )
    write_run(run, "1:0.5 2:0.2 3:0.4 4:0.1:nan")
    before = snapshot(run, with_state=True)
    listing = [(save.step, save.state, save.problem) for save in ckptd.list_checkpoints(run)]
    assert listing[:2] == [(4, "nonfinite", "model.layer.weight has 1 NaN"), (3, "good", None)]
    assert snapshot(run, with_state=True) == before
    assert ckptd.best_score(run, "loss:min") == 0.2
    with ckptd.resume_point(run) as point:
        assert (os.fspath(point), point.step, point.metrics) == (str(run / "step_3.pt"), 3, {"loss": 0.4})
        tend(write_run(run, "5"), latest=1)
        assert point.path.exists()
    tend(run, latest=1)
    assert not point.path.exists()
    flip_bit(run / "step_5.pt")
    with pytest.raises(ckptd.Damaged, match="CRC"):
        ckptd.resume_point(run)
    with pytest.raises(ckptd.UsageError, match="loss:min"):
        ckptd.best_score(run, "loss")


def test_a_lease_runs_out_unless_its_holder_is_inside_with(run):
    kept = ckptd.resume_point(write_run(run, "1"), hold=2)
    with kept:
        ckptd.resume_point(write_run(run, "2"), hold=0.05)
        time.sleep(2.2)
        tend(write_run(run, "3"), latest=1)
    assert steps_in(run) == [1, 3]


def test_an_evaluator_gets_each_good_checkpoint_once_and_in_order(run):
    write_run(run, "1 2:nan 3")
    threading.Timer(0.3, save_file_at, (run, 4)).start()
    seen, point = [], None
    while len(seen) < 3:
        point = ckptd.wait_for_checkpoint(run, after=point, timeout=60)
        seen.append(point.step)
    assert seen == [1, 3, 4]
    assert ckptd.wait_for_checkpoint(run, after=1).step == 3
    assert ckptd.wait_for_checkpoint(run, after=point, timeout=0) is None


def test_the_library_is_light_to_import(run):
    tend(write_run(run, "1"))
    heavy = "{'torch', 'numpy', 'pydantic', 'rich'}"
    call = "ckptd.resume_point(sys.argv[1], quick=True).step"
    code = f"import sys, ckptd; print({call}, {heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code, run], text=True) == "1 set()\n"


def test_runs_that_share_a_series_name_are_listed_without_advice_that_cannot_choose(tmp_path):
    runs = [write_run(tmp_path / name, "1") for name in ("a", "b")]
    result = cli("resume", tmp_path)
    assert (result.code, result.err.split()[-2:]) == (2, list(map(str, runs)))
    assert "--series" not in result.err


@pytest.mark.parametrize(
    ("older", "locked"),
    [
        ("lightning_logs/version_0/checkpoints", "lightning_logs/version_1/checkpoints"),
        ("lightning_logs/version_0/checkpoints", "lightning_logs/version_1"),
        (".", "checkpoints"),
    ],
)
def test_it_does_not_go_back_because_a_later_folder_cannot_be_listed(open_run, older, locked):
    write_run(open_run / older, "1").chmod(0o777)
    (open_run / locked).mkdir(mode=0, parents=True)

    def scenario():
        result = cli("resume", open_run)
        assert result.code == 75 and f"{locked} cannot be listed" in result.err

    as_another_user(scenario)


def test_any_other_folder_that_cannot_be_listed_is_named(open_run):
    write_run(open_run, "1").chmod(0o777)
    (open_run / "private").mkdir(mode=0)

    def scenario():
        result = cli("resume", open_run)
        assert result.path.name == "step_1.pt" and "private: it cannot be listed" in result.err

    as_another_user(scenario)


def test_a_run_that_the_catalog_lists_anew_during_the_choice_is_still_resumed(run, monkeypatch):
    hold = Chooser._hold

    def hold_and_drop_the_run(self, listed, checkpoint):
        del self._target.catalog.runs[listed.path]
        self._target.catalog.scan()
        return hold(self, listed, checkpoint)

    monkeypatch.setattr(Chooser, "_hold", hold_and_drop_the_run)
    assert cli("resume", write_run(run, "1 2")).path.name == "step_2.pt"
