"""What a link, a trainer's record, a pin or a guard copy protects is never deleted."""

import json
import shutil
import time

import pytest
from support.driving import cli, index_of, reconciler_of, settle, tend
from support.saves import (
    assert_same_bits,
    save_file_at,
    save_folder_at,
    set_mtime,
    state_at,
    steps_in,
    write_run,
)

import ckptd


def names_in(run):
    return sorted(path.name for path in run.glob("[!.]*"))


@pytest.mark.parametrize(
    "mode, scores, kept",
    [
        ("min", (0.05, 0.003, 0.01, 0.02), [1, 2, 3]),  # the 0 takes no slot, since it may be no score at all
        ("max", (0.003, 0.5, 0.2, 0.3), [1, 3]),
        ("max", (-0.4, -0.001, -0.2, -0.3), [1, 2, 3]),
    ],
)
def test_a_score_that_rounds_to_zero_is_kept_if_it_would_be_the_best(run, mode, scores, kept):
    paths = [save_file_at(run, n, name=f"model-epoch={n}-val_score={s:.2f}.pt") for n, s in enumerate(scores)]
    tend(run, latest=1, metric=f"val_score:{mode}")
    assert [n for n, path in enumerate(paths) if path.exists()] == kept


@pytest.mark.parametrize("folder", [".deploy", "tmp_best", ".a/b/.c", "run/.serving", "temp/checkpoint-1"])
def test_a_link_in_a_hidden_or_temporary_folder_protects_its_target(run, folder):
    write_run(run, "1 2 3")
    (run.parent / folder).mkdir(parents=True)
    (link := run.parent / folder / "model.pt").symlink_to(run / "step_1.pt")
    tend(run.parent, latest=1)
    assert steps_in(run) == [1, 3]
    link.unlink()
    tend(run.parent, latest=1)
    assert steps_in(run) == [3]


@pytest.mark.parametrize("folder", ["deploy", "deploy/new/deeper", ".hidden"])
def test_a_link_that_no_event_announced_protects_its_target(run, folder):
    (run.parent / "deploy").mkdir(parents=True)
    daemon = reconciler_of(write_run(run, "1").parent, latest=1)
    settle(daemon)
    (run.parent / folder).mkdir(parents=True, exist_ok=True)
    (run.parent / folder / "model.pt").symlink_to(run / "step_1.pt")
    daemon.hint(save_file_at(run, 2))
    for _ in range(5):
        daemon.reconcile()
        while daemon.runner.waiting:
            daemon.runner.finish()
    daemon.close()
    assert steps_in(run) == [1, 2] and index_of(run)["resume"] == "step_2.pt"


@pytest.mark.parametrize("pattern", ["guard/*/save.pt", "exports/*/model.safetensors"])
def test_a_link_into_the_state_folder_protects_its_target(run, pattern):
    tend(write_run(run, "1"), latest=1, guard=True)
    (target,) = run.glob(f".ckptd/{pattern}")
    (link := run.parent / "served").symlink_to(target)
    tend(write_run(run, "2 3").parent, latest=1, guard=True)
    assert link.exists() and steps_in(run) == [3]
    link.unlink()
    tend(run.parent, latest=1, guard=True)
    assert not target.exists()


def test_every_save_that_the_trainers_index_calls_best_stays(real_run):
    run = real_run("controlnet_dirs")
    index = run / "checkpoint_index.json"
    recorded, text = json.loads(index.read_text())["checkpoints"], index.read_text()
    best, before = {name for name, entry in recorded.items() if entry["is_best"]}, names_in(run)
    index.write_text(text[:50])
    tend(run, latest=1)
    assert names_in(run) == before, "it is being rewritten"
    index.write_text(text)
    tend(run, latest=1)
    assert len(best) > 1 and best <= set(names_in(run)) < set(before)


def test_the_best_that_a_save_of_another_series_records_stays(real_run):
    (run,) = real_run("lightning_run").glob("lightning_logs/version_0/checkpoints")
    (best,) = run.glob("*val_loss=0.30.ckpt")
    shutil.move(run / "last.ckpt", run.parent / "last.ckpt")
    later = sorted(path for path in run.iterdir() if path.name > best.name)
    for path in later:  # these would name the best themselves
        path.unlink()
    save_file_at(run, 99, name="epoch=9-step={}.ckpt")
    shutil.move(run.parent / "last.ckpt", run / "periodic-step=24.ckpt")
    tend(run, latest=1, best=0)
    assert best.exists() and len(names_in(run)) == 3


def test_pinning_again_while_a_deletion_is_marked_keeps_the_pin(run, monkeypatch):
    cli("pin", write_run(run, "1 2") / "step_1.pt")
    (holds,) = run.glob(".ckptd/saves/*.holds")
    monkeypatch.setattr("ckptd.commands.pins.recover", lambda _: holds.with_suffix(".moving").touch())
    assert cli("pin", run / "step_1.pt").code == 0
    tend(run, latest=1)
    assert steps_in(run) == [1, 2]


@pytest.mark.parametrize("settings", [{"guard": True}, {"guard": True, "latest": 1}, {}, {"latest": 1}])
def test_the_guard_copy_of_the_resume_point_stays_while_it_is_unread(run, settings):
    """The trainer's rotation spares its best save, and removes the last finite one."""
    tend(write_run(run, "100 200"), guard=True)
    write_run(run, "300:nan")
    (run / "step_200.pt").unlink()
    daemon = reconciler_of(run, **settings)
    for _ in range(20):  # the copy is read last
        daemon.reconcile()
        waiting = daemon.runner.waiting
        while others := [n for n, task in enumerate(waiting) if not task.candidate.key.startswith("guard/")]:
            daemon.runner.finish(others[0])
    settle(daemon)
    daemon.close()
    assert cli("resume", run, "--json").json["step"] == 200


def test_no_deletion_follows_a_request_to_stop(run, monkeypatch):
    """A reload stops the old policy's work, and the new policy may keep more."""
    daemon = reconciler_of(write_run(run, "1 2 3 4 5 6"), latest=1)
    monkeypatch.setattr("ckptd.engine.pruner.log_event", lambda *_, **__: daemon.stop())
    for _ in range(10):
        daemon.reconcile()
        while daemon.runner.waiting:
            daemon.runner.finish()
    daemon.close()
    assert len(steps_in(run)) == 5


@pytest.mark.parametrize("content", ["step_1.pt", "checkpoints/step_1.pt\n", "{run}/checkpoints/step_1.pt"])
def test_a_pointer_above_the_folder_of_saves_protects_its_target(run, content):
    write_run(run / "checkpoints", "1 2 3")
    (run / "best.txt").write_text(content.format(run=run))
    tend(run, latest=1)
    assert steps_in(run / "checkpoints") == [1, 3]


def test_a_link_protects_the_save_that_it_passes_through(run, tmp_path):
    weights = write_run(run, "1 2 3", save_folder_at) / "step_1/model_state_dict.pt"
    weights.symlink_to(shutil.move(weights, tmp_path / "elsewhere.pt"))
    (link := run.parent / "served.pt").symlink_to("run/step_1/model_state_dict.pt")
    tend(run.parent, latest=1)
    assert link.exists() and steps_in(run) == [1, 3]


DECLARED = {"layouts": [{"name": "mine", "pattern": "step_{step}.pt", "weights": "model"}]}


@pytest.mark.parametrize("before, after", [({}, DECLARED), (DECLARED, {})])
def test_pins_and_rejections_outlast_a_change_of_layouts(run, before, after):
    tend(write_run(run, "1 2 3 4"), **before)
    assert cli("pin", run / "step_1.pt").code == cli("reject", run / "step_4.pt").code == 0
    tend(run, latest=1, **after)
    assert steps_in(run) == [1, 3, 4] and index_of(run)["resume"] == "step_3.pt"
    assert cli("unpin", run / "step_1.pt").code == cli("accept", run / "step_4.pt").code == 0
    tend(run, latest=1, **before)
    assert steps_in(run) == [4] and index_of(run)["resume"] == "step_4.pt"


@pytest.mark.parametrize("before, after", [({}, DECLARED), (DECLARED, {})])
def test_the_order_of_writing_outlasts_a_change_of_layouts(run, before, after):
    for history in ("10 20 30", "15"):
        tend(write_run(run, history), guard=False, **before)
    tend(run, guard=False, **after)
    assert index_of(run)["resume"] == "step_15.pt"


def test_repair_leaves_a_bad_save_that_was_pinned_under_other_layouts(run):
    assert cli("pin", write_run(run, "1 2:nan") / "step_2.pt").code == 0
    tend(run, **DECLARED)
    assert "pinned" in cli("repair", run).err and steps_in(run) == [1, 2]


def test_a_restart_from_scratch_spares_the_best_that_the_abandoned_line_recorded(real_run):
    run = real_run("hf_trainer")
    first = shutil.move(run / "checkpoint-2", run.parent / "first")
    tend(run, latest=1)
    assert steps_in(run) == [6, 12]
    shutil.copytree(first, run / "checkpoint-2", copy_function=shutil.copy)
    tend(run, latest=1)
    assert index_of(run)["resume"] == "checkpoint-2" and steps_in(run) == [2, 6, 12]


def test_a_restart_a_day_later_spares_the_abandoned_lines_window_until_it_passes_each(run):
    for step in (10, 20, 30, 40):
        set_mtime(save_file_at(run, step), time.time() - 86400 + step * 60)
    tend(run, keep__within="25m")
    assert steps_in(run) == [20, 30, 40]
    tend(write_run(run, "1"), keep__within="25m")
    assert steps_in(run) == [1, 20, 30, 40]
    tend(write_run(run, "21"), keep__within="25m")
    assert steps_in(run) == [1, 21, 30, 40]


@pytest.mark.parametrize("name", ["ckpt.pt", "step_{}.pt"])
@pytest.mark.parametrize("export", ["none", "newest-and-best"])
def test_held_weights_outlast_the_trainers_removing_their_source(run, name, export):
    source = save_file_at(run, 1, name=name)
    tend(run, export=export)
    with ckptd.resume_point(run, weights=True) as point:
        source.unlink()
        tend(save_file_at(run, 2, name=name).parent, export=export)
        assert_same_bits(point.weights, state_at(1)["model"])
    tend(run, export=export)
    assert not point.weights.exists() and not list(run.glob(".ckptd/saves/*.holds"))


def test_a_pointer_above_the_run_that_is_rewritten_in_place_protects_its_new_target(run):
    (pointer := write_run(run, "1 2").parent / "best.txt").write_text("run/step_1.pt")
    daemon = reconciler_of(run.parent, latest=1)
    settle(daemon)
    pointer.write_text("run/step_2.pt")
    settle(daemon, hints=[save_file_at(run, 3)])
    daemon.close()
    assert {2, 3} <= set(steps_in(run))


@pytest.mark.parametrize("save", [save_file_at, save_folder_at])
def test_resuming_through_a_link_holds_the_save_in_its_own_run(run, tmp_path, save):
    tend((source := save(run, 1)).parent)
    (tuning := tmp_path / "tuning").mkdir()
    (tuning / source.name).symlink_to(source)
    with ckptd.resume_point(tuning) as point:
        tend(save(run, 2).parent, latest=1)
        assert point.path.exists()
    tend(run, latest=1)
    assert steps_in(run) == [2]
