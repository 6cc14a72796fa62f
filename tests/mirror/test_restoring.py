"""What comes back from a mirror after the disk is lost, and what `resume` chooses between the two."""

import json
import os
import shutil
import subprocess
import tarfile
import time
import zipfile

import pytest
import torch
from safetensors.torch import save_file
from support.driving import cli, codes, listed, reconciler_of, resumed, settle, spawn
from support.mirrors import commits_in, folder_of, lose, mirrored_steps, resume, send
from support.processes import CKPTD, ROOT, on_small_disk
from support.saves import (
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
import ckptd.torch
from ckptd.store import journal
from ckptd.store.state import StateFolder


@pytest.mark.parametrize("save", [save_file_at, save_folder_at])
def test_the_resume_point_comes_back_as_it_was(run, mirror, save):
    write_run(run, "10 20 30:torn 40:nan 50:flip", save)
    before = snapshot(run)
    send(run, mirror)
    assert mirrored_steps(mirror) == [10, 20]
    path = resume(lose(run), mirror).path
    after = snapshot(run)
    assert path.stem == "step_20" and after and after.items() <= before.items() and steps_in(run) == [20]


def test_a_run_below_the_path_lies_below_the_url(run, mirror):
    write_run(run / "a b/50%25", "10")
    send(run.parent, mirror)
    assert mirrored_steps(mirror / "run/a b/50%25") == [10]
    for path, url in ((run.parent, mirror), (run / "a b", mirror / "run/a b")):
        lose(run.parent)
        assert resume(path, url).path == run / "a b/50%25/step_10.pt"


def test_a_config_files_mirror_moves_down_with_the_path(run, mirror, tmp_path):
    send(write_run(run, "10").parent, mirror)
    (config := tmp_path / "ckptd.yaml").write_text(f"watch: [{run.parent}]\nMirror: {{To: {mirror}}}\n")
    assert cli("resume", lose(run), "-c", config).path == run / "step_10.pt"
    elsewhere = cli("resume", tmp_path / "other", "-c", config)
    assert elsewhere.code == 2 and "give --mirror" in elsewhere.err


def test_only_an_empty_mirror_allows_a_fresh_start(run, mirror, tmp_path):
    assert resume(run, mirror).code == 3
    absent = resume(run, tmp_path / "not mounted")
    assert absent.code == 75 and not (tmp_path / "not mounted").exists()
    write_run(mirror, "10")
    foreign = resume(run, mirror)
    assert foreign.code == 4 and "step_10.pt" in foreign.err


def test_without_the_mirror_the_disks_save_is_used_with_a_warning(run, tmp_path):
    result = resume(write_run(run, "10"), tmp_path / "not mounted")
    assert result.path.name == "step_10.pt" and "may have a later one" in result.err
    truncate(run / "step_10.pt")
    assert resume(run, tmp_path / "not mounted").code == 75


@pytest.mark.parametrize("damage", [flip_bit, truncate, os.unlink])
def test_a_damaged_copy_is_passed_over_and_sent_again(run, mirror, tmp_path, damage):
    send(write_run(run, "10 20"), mirror)
    damage(folder_of(mirror, 20) / "step_20.pt")
    result = resume(tmp_path / "new", mirror)
    assert result.path.name == "step_10.pt" and "skipped step_20.pt" in result.err
    assert steps_in(tmp_path / "new") == [10]
    send(run, mirror)
    assert resume(tmp_path / "newer", mirror).path.name == "step_20.pt"


@pytest.mark.parametrize("record", ["files", "commit", "note"])
def test_a_mirror_of_which_nothing_is_usable_is_no_fresh_start(run, mirror, record):
    send(write_run(run, "10"), mirror)
    folder = folder_of(mirror, 10)
    if record == "files":
        shutil.rmtree(folder)
    else:
        (mirror / f"ckptd-mirror/records/{record}-{folder.name}.json").write_text("{")
    assert resume(lose(run), mirror).code == 4


def test_a_later_versions_mirror_is_not_guessed_at(run, mirror):
    send(write_run(run, "10"), mirror)
    (mirror / "ckptd-mirror/records/commit-1.json").write_text('{"schema": 2}')
    result = resume(lose(run), mirror)
    assert result.code == 75 and "upgrade" in result.err


def test_a_save_that_rotted_on_the_disk_is_replaced(run, mirror):
    send(write_run(run, "10 20"), mirror)
    whole = (run / "step_20.pt").read_bytes()
    flip_bit(run / "step_20.pt", keep_mtime=True)
    assert resume(run, mirror).path.read_bytes() == whole
    assert len(list(run.glob(".ckptd/quarantine/*"))) == 1


def test_the_disks_later_save_wins(run, mirror):
    send(write_run(run, "10 20"), mirror)
    assert resume(write_run(run, "30"), mirror).path.name == "step_30.pt"
    assert resume(write_run(run, "15"), mirror).path.name == "step_15.pt"


@pytest.mark.parametrize("name", ["step_{}.pt", "last.pt"])
def test_a_reused_disk_is_brought_up_to_date(run, mirror, tmp_path, name):
    send(write_run(run, "10", name=name), mirror)
    write_run(run, "40", name=name)  # never uploaded
    resume(other := tmp_path / "other", mirror)
    send(write_run(other, "20", name=name), mirror)
    assert "mirror-behind" in codes(send(run, mirror, m_latest=1))
    assert torch.load(resume(tmp_path / "third", mirror).path)["step"] == 20
    assert torch.load(resume(run, mirror).path)["step"] == 20
    assert not codes(send(write_run(run, "30", name=name), mirror)) - {"rollback"}
    assert torch.load(resume(other, mirror).path)["step"] == 30


def test_a_disk_that_trained_on_from_behind_does_not_take_the_run_back(run, mirror, tmp_path):
    send(write_run(run, "10"), mirror)
    resume(other := tmp_path / "other", mirror)
    send(write_run(other, "500"), mirror)
    send(write_run(run, "20"), mirror, m_latest=1)
    assert resume(tmp_path / "third", mirror).path.name == "step_500.pt"


def test_a_rollback_is_remembered(run, mirror):
    send(write_run(run, "10 20 30"), mirror)
    send(write_run(run, "15"), mirror)
    result = resume(lose(run), mirror)
    assert result.path.name == "step_15.pt" and "step_30.pt" in result.err and "came after it" in result.err
    assert cli("restore", mirror, lose(run), "--all").code == 0
    assert (steps_in(run), resumed(run)) == ([10, 15, 20, 30], "step_15.pt")


def test_marks_and_late_scores_come_back(run, mirror):
    send(write_run(run, "10:0.5 20:0.4 30:0.3"), mirror)
    cli("pin", run / "step_10.pt", "--reason", "paper")
    cli("score", run / "step_10.pt", "loss=0.1")
    cli("reject", run / "step_30.pt", "--reason", "bad data")
    send(run, mirror)
    assert resume(lose(run), mirror).path.name == "step_20.pt"
    assert resume(run, mirror, "--best", "--metric", "loss:min").path.name == "step_10.pt"
    assert "you rejected it: bad data" in cli("restore", mirror, run, "--step", 30).err
    by_step = {save["step"]: save for save in listed(run, "--keep-latest", 1)["checkpoints"]}
    assert "pinned: paper" in by_step[10]["keep"] and by_step[10]["metrics"] == {"loss": 0.1}
    assert by_step[30]["rejected"] and resumed(run) == "step_20.pt"


def test_scores_outlast_their_log(run, mirror):
    write_run(run, "10 20 30")
    (run.parent / "log.csv").write_text("step,loss\n10,0.5\n20,0.1\n30,0.3\n")
    send(run, mirror, scores="../log.csv", metric="loss:min")
    lose(run.parent)
    assert resume(run, mirror, "--best").path.name == "step_20.pt"
    assert listed(run)["checkpoints"][0]["metrics"] == {"loss": 0.1}


def test_marks_from_two_machines_are_joined(run, mirror, tmp_path):
    send(write_run(run, "10 20"), mirror)
    resume(other := tmp_path / "other", mirror)
    cli("reject", other / "step_20.pt")
    send(other, mirror)
    cli("score", run / "step_20.pt", "loss=0.1")
    assert resume(run, mirror).path.name == "step_10.pt"
    cli("accept", run / "step_20.pt")
    send(run, mirror)
    result = resume(other, mirror, "--json").json
    assert (result["step"], result["metrics"]) == (20, {"loss": 0.1})


def test_reject_after_reaches_saves_that_are_only_in_the_mirror(run, mirror, tmp_path):
    send(write_run(run, "10 20 30 40"), mirror)
    resume(lose(run), mirror)
    cli("reject", run, "--after", 20)
    assert resume(run, mirror).path.name == "step_20.pt"
    send(run, mirror)
    assert resume(tmp_path / "new", mirror).path.name == "step_20.pt"
    cli("accept", run, "--after", 20)
    assert resume(run, mirror).path.name == "step_40.pt"


def test_the_rejection_of_a_save_that_was_then_removed_counts(run, mirror):
    send(write_run(run, "10 20"), mirror)
    cli("reject", run / "step_20.pt")
    (run / "step_20.pt").unlink()
    send(run, mirror)
    assert resume(lose(run), mirror).path.name == "step_10.pt"


def test_the_rejection_of_a_save_that_was_pruned_in_an_outage_counts(run, mirror, tmp_path):
    send(write_run(run, "10 20"), mirror)
    cli("reject", run / "step_20.pt")
    away = mirror.rename(tmp_path / "away")
    send(write_run(run, "30:nan"), mirror, latest=1)
    assert steps_in(run) == [10, 30]
    send(run, away.rename(mirror), latest=1)
    assert resume(lose(run), mirror).path.name == "step_10.pt"


def test_a_suspicion_and_its_way_back_outlast_the_disk(run, mirror):
    weights = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    run.mkdir(parents=True)
    for step in range(1, 11):
        weights = weights + torch.randn(64, 64) * (0.001 if step < 8 else 5)
        optimizer = {"state": {0: {"exp_avg": torch.ones(4)}}, "param_groups": []}
        torch.save({"model": {"w": weights}, "optimizer": optimizer, "step": step}, run / f"step_{step}.pt")
        send(run, mirror, latest=1, m_latest=1)
    assert mirrored_steps(mirror) == [7, 10]
    result = resume(lose(run), mirror)
    assert "suspect" in result.err and "--after 7" in result.err
    send(write_run(run, ""), mirror, m_latest=1)
    cli("reject", run, "--after", 7)
    assert resume(run, mirror).path.name == "step_7.pt"


@pytest.mark.parametrize(
    ("name", "text"),
    [("latest", "step_{}"), ("last_checkpoint", "RUN/step_{}"), ("latest_checkpointed_iteration.txt", "{}")],
)
def test_pointers_name_the_restored_save(run, mirror, tmp_path, name, text):
    write_run(run, "10 20 30", save_folder_at)
    (run / name).write_text(text.format(30).replace("RUN", str(run)) + "\n")
    (run / "newest").symlink_to(run / "step_30")
    cli("reject", run / "step_30")
    send(run, mirror)
    path = resume(new := tmp_path / "new", mirror).path
    assert (new / name).read_text() == text.format(20).replace("RUN", str(new))
    assert (new / "newest").resolve() == path


def test_the_trainers_best_and_its_fixed_names_come_too(real_run, mirror):
    run = real_run("hf_trainer plain")
    send(run, mirror, m_latest=1)
    assert resume(lose(run), mirror).path.name == "checkpoint-12"
    assert sorted(path.name for path in run.glob("checkpoint-*")) == ["checkpoint-12", "checkpoint-6"]


def test_last_is_restored_beside_its_numbered_twin(run, mirror):
    for step in (10, 20):
        shutil.copy(save_file_at(run, step, name="step_{}.ckpt"), run / "last.ckpt")
        send(run, mirror)
    resume(lose(run), mirror)
    assert (run / "last.ckpt").read_bytes() == (run / "step_20.ckpt").read_bytes()


def test_an_older_save_never_takes_the_name_of_a_later_one(run, mirror, tmp_path):
    for step in (10, 20):
        send(write_run(run, str(step), name="last.pt"), mirror)
    result = cli("restore", mirror, run, "--step", 10)
    assert result.code == 4 and "another folder" in result.err
    assert torch.load(cli("restore", mirror, tmp_path / "new", "--step", 10).path)["step"] == 10
    assert "found: 20, 10" in cli("restore", mirror, run, "--step", 15).err


def test_a_restored_old_save_is_not_the_latest_and_is_not_pruned_at_once(run, mirror):
    send(write_run(run, "10 20 30"), mirror, latest=1)
    assert cli("restore", mirror, run, "--step", 10).path == run / "step_10.pt"
    send(run, mirror, latest=1)
    assert (steps_in(run), resumed(run), mirrored_steps(mirror)) == ([10, 30], "step_30.pt", [10, 20, 30])


@pytest.mark.parametrize(
    "name", ["../out.pt", "../etc/out.pt", "/tmp/out.pt", ".bashrc", "a/../../out.pt", "link/out.pt"]
)
@pytest.mark.parametrize("field", ["files", "assets"])
def test_a_path_from_the_store_never_leaves_the_run(run, mirror, tmp_path, name, field):
    send(write_run(run, "10"), mirror)
    ((folder, commit),) = commits_in(mirror).items()
    commit[field] = [[name, *commit["files"][0][1:]]]
    commit["entries"] = [name] if field == "files" else commit["entries"]
    (mirror / f"ckptd-mirror/records/commit-{folder.name}.json").write_text(json.dumps(commit))
    for stored in ("ckptd-parent/out.pt", "ckptd-parent/etc/out.pt", ".bashrc", "link/out.pt"):
        (folder / stored).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "step_10.pt", folder / stored)
    lose(run).mkdir()
    (tmp_path / "outside").mkdir()
    (run / "link").symlink_to(tmp_path / "outside")
    is_only_left_out = field == "assets" and name in ("../out.pt", "../etc/out.pt", "link/out.pt")
    assert resume(run, mirror).code == (0 if is_only_left_out else 4)
    written = [*run.parent.rglob("out.pt"), *run.rglob(".bashrc"), *(tmp_path / "outside").iterdir()]
    assert not written and not os.path.exists("/tmp/out.pt")


def test_many_ranks_share_one_download(run, mirror):
    send(write_run(run, "10", save_folder_at, size=2_000_000), mirror)
    command = [*CKPTD, "resume", lose(run), "--mirror", mirror]
    ranks = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(4)
    ]
    outputs = [rank.communicate() for rank in ranks]
    assert {out for out, _ in outputs} == {f"{run}/step_10\n"}
    assert sum(err.count("restoring") for _, err in outputs) == 1


def test_a_save_that_does_not_fit_is_no_reason_to_go_back(run, mirror, tmp_path):
    write_run(run, "10")
    send(write_run(run, "20", size=200_000), mirror)

    def restore():
        assert resume(tmp_path / "small/run", mirror).code == 5

    on_small_disk(tmp_path / "small", "size=1m", restore)


def test_the_python_calls_restore(run, mirror):
    model, other = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    assert ckptd.resume_point(run, mirror=mirror) is None
    ckptd.torch.save(run, step=5, model=model, optimizer=torch.optim.Adam(model.parameters()))
    send(run, mirror)
    assert ckptd.resume_point(lose(run), mirror=mirror).step == 5
    assert ckptd.torch.load(lose(run), model=other, mirror=mirror).step == 5
    assert torch.equal(model.weight, other.weight)
    with pytest.raises(ckptd.TryAgain):
        ckptd.resume_point(lose(run), mirror=mirror / "absent")


def test_ls_shows_what_is_where(run, mirror):
    send(write_run(run, "10 20"), mirror, latest=1)
    write_run(run, "30")
    rows = cli("ls", run, "--mirror", mirror).out.splitlines()[2:5]
    assert [row.split()[1:7:5] for row in rows] == [["30", "disk"], ["20", "both"], ["10", "mirror"]]
    (only,) = cli("ls", lose(run), "--mirror", mirror, "--json").json["runs"]
    assert [(save["step"], save["on_disk"]) for save in only["mirror"]["checkpoints"]] == [
        (20, False),
        (10, False),
    ]
    assert cli("ls", run, "--mirror", mirror / "absent").code == 75 and not run.exists()


@pytest.mark.parametrize("name", ["ep0-ba{}.pt", "epoch={0}-lr=0.{0}.ckpt"])
def test_a_series_that_only_its_siblings_show_stays_one_series(run, mirror, name):
    for step in (1000, 2000, 3000, 4000):
        send(write_run(run, str(step), name=name), mirror, m_latest=2)
        if step > 1000:
            assert resume(lose(run), mirror).path.name == name.format(step)
    assert mirrored_steps(mirror) == [3000, 4000]


def test_the_save_that_a_best_link_names_comes_too(run, mirror):
    for step in (10, 20, 30):
        save_file_at(run, step)
        if step < 30:
            (run / "best").unlink(missing_ok=True)
            (run / "best").symlink_to(f"step_{step}.pt")
        send(run, mirror, m_latest=1)
    resume(lose(run), mirror)
    assert (steps_in(run), os.readlink(run / "best")) == ([20, 30], "step_20.pt")


def test_a_save_that_is_sent_after_a_later_one_keeps_its_place(run, mirror):
    for history in ("40", "90", "85:weights"):
        resumed(write_run(run, history))
    daemon = reconciler_of(run, mirror__to=str(mirror))
    for _ in range(100):
        daemon.reconcile()
        if daemon.runner.waiting:
            daemon.runner.finish(-1)
    assert resume(lose(run), mirror).path.name == "step_90.pt"


def test_a_save_whose_files_were_only_briefly_absent_is_neither_lost_nor_deleted(run, mirror, tmp_path):
    send(write_run(run, "10 500"), mirror)
    file = folder_of(mirror, 500) / "step_500.pt"
    away = file.rename(tmp_path / "away")
    resume(lose(run), mirror)
    away.rename(file)
    send(write_run(run, "20 30"), mirror, m_latest=1)
    assert cli("restore", mirror, tmp_path / "new", "--step", 500).code == 0
    assert "corrupt" not in cli("ls", run, "--mirror", mirror).out


def test_what_lies_above_a_folder_of_saves_comes_back_and_keeps_the_best(run, mirror):
    write_run(run / "ckpts", "10 20")
    (run / "config.yaml").write_text("width: 4")
    (run / "best.pt").symlink_to("ckpts/step_10.pt")
    (run / "latest.pt").symlink_to("ckpts/step_20.pt")
    send(run, mirror, m_latest=1)
    resume(lose(run), mirror)
    assert [os.readlink(run / name) for name in ("best.pt", "latest.pt")] == [
        "ckpts/step_10.pt",
        "ckpts/step_20.pt",
    ]
    assert (run / "config.yaml").read_text() == "width: 4"
    (run / "best.pt").unlink()
    send(write_run(run / "ckpts", "30").parent, mirror, m_latest=1)
    assert 10 in mirrored_steps(mirror / "ckpts")


def launch(run, number):
    return run / f"lightning_logs/version_{number}/checkpoints"


def test_launch_numbers_that_two_disks_have_given_out(run, mirror, tmp_path):
    name = "epoch=0-step={}.ckpt"
    for number in range(3):
        send(write_run(launch(run, number), f"{number + 1}00", name=name).parents[2], mirror)
    write_run(launch(stale := tmp_path / "stale", 1), "5000", name=name)
    send(stale, mirror)
    assert resume(run, mirror).path == launch(run, 1) / name.format(5000)
    cli("restore", mirror, lose(run), "--step", 100)
    assert launch(run, 2).is_dir(), "Lightning numbers its next launch by the folders that it finds"


def test_the_mirror_of_all_runs_is_not_taken_for_that_of_one(run, mirror):
    send(write_run(run, "10").parent, mirror)
    result = resume(run.parent / "other", mirror)
    assert result.code == 2 and f"give {mirror}/other" in result.err


def test_a_new_run_starts_below_a_configured_folder(run, mirror, tmp_path):
    (config := tmp_path / "ckptd.yaml").write_text(f"watch: [{run.parent}]\nmirror: {mirror}\n")
    assert cli("resume", run, "-c", config).code == 3
    assert spawn("run", write_run(run, "10"), "--once", "-c", config).code == 0
    assert mirrored_steps(mirror / "run") == [10]


def test_a_symlink_in_a_folder_mirror_is_followed(run, mirror, tmp_path):
    (tmp_path / "large").mkdir()
    (mirror / "run").symlink_to(tmp_path / "large")
    send(write_run(run, "10").parent, mirror)
    assert resume(lose(run).parent, mirror).path == run / "step_10.pt"
    (tmp_path / "large").rename(tmp_path / "unmounted")
    assert resume(lose(run).parent, mirror).code == 75


def test_a_stale_disk_that_never_sent_anything_does_not_take_the_run_back(run, mirror, tmp_path):
    write_run(run, "100")
    send(write_run(tmp_path / "other", "5000"), mirror)
    assert "mirror-behind" in codes(send(write_run(run, "200"), mirror, m_latest=1))
    assert resume(tmp_path / "third", mirror).path.name == "step_5000.pt"


def test_accept_after_reaches_saves_that_were_rejected_on_a_lost_disk(run, mirror):
    send(write_run(run, "10 20 30"), mirror)
    cli("reject", run, "--after", 10)
    send(run, mirror)
    assert resume(lose(run), mirror).path.name == "step_10.pt"
    assert "only in the mirror is accepted" in cli("accept", run, "--after", 10).err
    assert resume(run, mirror).path.name == "step_30.pt"


def test_weights_beside_one_overwritten_optimizer(run, mirror, tmp_path):
    run.mkdir(parents=True)
    for step, loss in ((100, 0.5), (200, 0.1), (300, 0.3)):
        state = state_at(step, loss)
        torch.save({"optimizer": state.pop("optimizer"), "step": step}, run / "optimizer.pt")
        torch.save(state, run / f"model_step_{step}.pt")
        send(run, mirror)
    before = snapshot(run)
    assert resume(run, mirror, "--best", "--metric", "loss:min").path.name == "model_step_200.pt"
    assert cli("restore", mirror, lose(run), "--all").code == 0 and snapshot(run) == before
    cli("restore", mirror, tmp_path / "new", "--step", 100)
    assert torch.load(tmp_path / "new/optimizer.pt")["step"] == 100


def test_a_save_that_is_recognised_only_beside_a_sibling_stays_the_latest(run, mirror):
    run.mkdir(parents=True)
    for name in ("model.01-0.75.keras", "model.02-0.70.keras"):
        with tarfile.open(ROOT / "tests/fixtures/containers.tar.gz") as real:
            (member,) = (file for file in real if file.name.endswith("m.keras"))
            (run / name).write_bytes(real.extractfile(member).read())
        with zipfile.ZipFile(run / name, "a") as archive:
            archive.writestr("name.txt", name)
    send(run, mirror)
    assert resume(lose(run), mirror, "--weights", "--no-convert").path.name == "model.02-0.70.keras"


def test_reject_after_reaches_a_save_that_another_disk_never_sent(run, mirror, tmp_path):
    send(write_run(run, "10 20"), mirror)
    write_run(run, "30")
    resume(other := tmp_path / "other", mirror)
    cli("reject", other, "--after", 10)
    send(other, mirror)
    assert resume(run, mirror).path.name == "step_10.pt"


def test_a_slow_clock_does_not_get_new_saves_rejected(run, mirror, tmp_path):
    send(write_run(run, "10 20"), mirror)
    cli("reject", run, "--after", 10)
    send(run, mirror)
    resume(other := tmp_path / "other", mirror)
    set_mtime(save_file_at(other, 30), time.time() - 300)
    send(other, mirror)
    assert resume(tmp_path / "third", mirror).path.name == "step_30.pt"


def test_accept_overrules_a_rejection_that_this_disk_has_not_seen(run, mirror, tmp_path):
    send(write_run(run, "10 20"), mirror)
    cli("reject", resume(other := tmp_path / "other", mirror).path)
    send(other, mirror)
    cli("accept", run / "step_20.pt")
    send(run, mirror)
    assert resume(tmp_path / "third", mirror).path.name == "step_20.pt"


def test_a_restored_save_of_an_abandoned_line_does_not_come_back_in_front(run, mirror):
    for history in ("50", "30"):
        send(write_run(run, history), mirror)
    resume(lose(run), mirror)
    cli("restore", mirror, run, "--step", 50)
    assert resumed(write_run(run, "40 60:torn")) == "step_40.pt"


def test_a_final_folder_that_is_sent_first_does_not_push_the_last_save_to_the_back(run, mirror):
    reconciler = reconciler_of(write_run(run, "50 55", save_folder_at), mirror__to=str(mirror), export="none")
    settle(reconciler)
    write_run(run, "60", save_folder_at)
    (run / "final").mkdir()
    torch.save(state_at(60)["model"], run / "final/model_state_dict.pt")
    reconciler.hint(None)
    for _ in range(20):
        reconciler.reconcile()
        kinds = [(task.kind, getattr(task, "key", None)) for task in reconciler.runner.waiting]
        if others := [index for index, kind in enumerate(kinds) if kind != ("upload", "step_60")]:
            reconciler.runner.finish(others[0])
    assert {commit["step"] for commit in commits_in(mirror).values()} == {50, 55, None}
    settle(reconciler)
    reconciler.close()
    assert resume(lose(run), mirror).path.name == "step_60"


def test_a_rejection_does_not_spread_to_saves_that_only_share_its_signature(run, mirror):
    run.mkdir(parents=True)
    for step in (10, 20):
        weights = torch.ones(1 << 20)
        weights[10_000] = step
        save_file({"frozen": weights}, run / f"model_step_{step}.safetensors")
    send(run, mirror)
    assert len({commit["signature"] for commit in commits_in(mirror).values()}) == 1
    cli("reject", run / "model_step_20.safetensors")
    (run / "model_step_10.safetensors").unlink()
    write_run(run, "30:nan", name="model_step_{}.pt")
    send(run, mirror, latest=1)
    save_file({"frozen": weights + 1}, run / "model_step_40.safetensors")
    send(run, mirror, latest=1)
    assert not (run / "model_step_20.safetensors").exists()
    send(run, mirror, latest=1)
    cli("reject", run / "model_step_40.safetensors")
    send(run, mirror)
    assert resume(lose(run), mirror, "--weights").path.name == "model_step_10.safetensors"


def test_a_summary_does_not_deny_the_saves_in_the_mirror(run, mirror):
    send(write_run(run, "10"), mirror)
    result = cli("ls", lose(run), "--mirror", mirror, "--summary")
    assert "no saves" not in result.out and "only in the mirror" in result.err


def test_a_lost_record_is_named_even_while_the_mirror_is_away(run, mirror, tmp_path):
    cli("reject", write_run(run, "10 20") / "step_20.pt")
    send(run, mirror)
    mirror.rename(tmp_path / "away")
    for note in run.glob(".ckptd/saves/*.note*"):
        note.write_bytes(b"")
    result = resume(run, mirror)
    assert result.code == 4 and "may hold a rejection" in result.err


def test_later_saves_in_a_subfolder_come_back_too(run, mirror):
    """Megatron prefers those in `non_persistent` to the run's own."""
    set_mtime(save_folder_at(run, 1000, name="iter_{:07d}"), time.time() - 60)
    write_run(below := run / "non_persistent", "1800 1900", save_folder_at, name="iter_{:07d}")
    for folder, step in ((run, "1000"), (below, "1900")):
        (folder / "latest_checkpointed_iteration.txt").write_text(step)
    send(run, mirror)
    result = resume(lose(run), mirror)
    assert result.path == run / "iter_0001000" and "iter_0001900" in result.err
    assert steps_in(below) == [1900] and (below / "latest_checkpointed_iteration.txt").read_text() == "1900"


def test_a_later_save_that_stays_in_the_mirror_is_named(run, mirror):
    write_run(run, "10")
    write_run(run / "emergency", "19", name="rescue_{}.pt")
    send(run, mirror)
    result = resume(lose(run), mirror)
    assert result.path == run / "step_10.pt" and "rescue_19.pt" in result.err


def test_what_is_left_beside_a_save_is_named_once(run, mirror):
    (write_run(run, "10") / "kaggle.json").write_text("{}")
    send(run, mirror)
    send(write_run(run, "20"), mirror)
    named = [
        entry.names for entry in journal.read(StateFolder(run, run / ".ckptd")) if entry.event == "left-out"
    ]
    assert named == [("kaggle.json",)]
