"""A daemon that keeps quiet runs out of memory does what one that holds them all would."""

import gc
import logging
import random
import shutil
import time

import pytest
from support.driving import InlineRunner, cli, codes, index_of, reconciler_of, settle, tend
from support.processes import until
from support.saves import flip_bit, save_file_at, set_mtime, steps_in, write_run

from ckptd.config.loading import load_settings
from ckptd.daemon.hooks import Hooks
from ckptd.engine import unloader, volume
from ckptd.engine.reconciler import Finish, Reconciler
from ckptd.model.files import hashed_id
from ckptd.model.records import Manifest
from ckptd.model.structs import replace
from ckptd.store import deletion
from ckptd.store.state import StateFolder

NAMES = "abc"
CHANGES = ["save"] * 3 + ["pin", "unpin", "reject", "score", "damage", "remove", "link"]
CHANGES += ["remove the run", "remove the index", "fill the disk", "empty the disk", "empty the disk"]


@pytest.fixture(autouse=True)
def _small_volumes_unload(monkeypatch):
    monkeypatch.setattr(unloader, "_ALWAYS_LOADED", 0)
    monkeypatch.setattr(unloader, "_LOADED_FOR_ROOM_S", 0)


def unloading(root, **settings):
    daemon = reconciler_of(root, may_unload=lambda _: True, **settings)
    settle(daemon), settle(daemon)
    return daemon


def unloaded(daemon):
    return "".join(sorted(path.name for path, run in daemon.volume.catalog.runs.items() if run.is_unloaded))


def write_runs(root, history="1:3 2:1 3:2"):
    return [write_run(root / name, history, size=8) for name in NAMES]


def leftover(run, stage, name):
    state = StateFolder(run, run / ".ckptd")
    return state.path / deletion._name(state, stage, hashed_id(name), name)


def outcome(root, report):
    """All that a user sees, apart from times and the name of the root."""
    statuses = [
        replace(
            run,
            path=run.path.removeprefix(str(root)),
            series=[replace(one_series, last_good=None, interval_s=None) for one_series in run.series],
        )
        for run in report.runs
    ]
    indexes = {
        name: [(save["path"], save["state"], save["keep"]) for save in index_of(root / name)["checkpoints"]]
        for name in NAMES
    }
    disks = [(volume.reserved, volume.reclaimable, volume.deleted) for volume in report.volumes]
    files = sorted(str(path.relative_to(root)) for path in root.glob("*/*.pt"))
    return statuses, indexes, disks, files, codes(report), report.ready


def change(root, name, what, step, old):
    run = root / name
    steps = steps_in(run) if run.exists() else []
    save = run / f"step_{steps[old % len(steps)]}.pt" if steps else None
    if what == "save" or not save:
        write_run(run, f"{step}:{old + 1}", size=8)
    elif what in ("pin", "unpin", "reject"):
        cli(what, save)
    elif what == "score":
        cli("score", save, "loss=0.001")
    elif what == "damage":
        flip_bit(save)
    elif what == "remove":
        save.unlink()
    elif what == "remove the run":
        shutil.rmtree(run)
    elif what == "remove the index":
        (run / ".ckptd/index.json").unlink(missing_ok=True)
    elif what == "link":
        (root / f"link{step}").symlink_to(save)
    elif what == "fill the disk":
        (root / "filler").write_bytes(bytes(10_000_000))
    elif what == "empty the disk":
        (root / "filler").unlink(missing_ok=True)


@pytest.mark.integration
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.campaign) for n in range(4, 200))]
)
def test_the_same_changes_have_the_same_outcome(tmp_path, seed):
    rng, roots = random.Random(seed), [tmp_path / "one", tmp_path / "two"]
    settings = {
        "latest": 1,
        "best": 1,
        "metric": "loss:min",
        "export": rng.choice(["none", "newest-and-best"]),
    }
    settings |= {"disk__budget": "10MB"} if seed % 4 else {}
    for root in roots:
        write_runs(root)
    daemons = [unloading(roots[0], **settings), reconciler_of(roots[1], **settings)]
    assert unloaded(daemons[0]) == NAMES
    for step in range(4, 16):
        what = rng.choice(CHANGES)
        arguments, outcomes = (rng.choice(NAMES), what, step, rng.randrange(9)), []
        for root, daemon in zip(roots, daemons, strict=True):
            settle(daemon)
            change(root, *arguments)
            outcomes.append(outcome(root, settle(daemon)))
        assert outcomes[0] == outcomes[1], arguments


def test_a_start_holds_the_records_of_one_run_at_a_time_and_then_of_none(tmp_path):
    def manifests():
        return sum(type(thing) is Manifest and "901" in thing.key for thing in gc.get_objects())

    write_runs(tmp_path, "901 902 903")
    tend(tmp_path)
    gc.collect()
    counts = []
    daemon = reconciler_of(tmp_path, may_unload=lambda _: not counts.append(manifests()))
    assert len(settle(daemon).runs) == 3
    assert (counts, manifests()) == ([1, 1, 1], 0)


def in_turns(root, monkeypatch, **settings):
    """A daemon over six new runs, of which two have their turn together. The last was written last."""
    monkeypatch.setattr(unloader, "_IN_A_TURN", 6)
    for name in "abcdef":
        write_run(root / name, "1:3 2:1 3:2", size=8)
    daemon = reconciler_of(root, may_unload=lambda _: True, **settings)
    daemon.volume.watched_since = time.time() + 0.01
    time.sleep(0.02)
    return daemon


def planned(daemon):
    return "".join(sorted(path.name for path in daemon.plan.runs))


@pytest.mark.parametrize("finish", [None, Finish.EVERYTHING])
def test_a_first_pass_finishes_and_drops_a_few_runs_at_a_time(tmp_path, monkeypatch, finish):
    daemon, turns = in_turns(tmp_path, monkeypatch, latest=1, trash="0s"), []
    if finish:
        daemon.finish(finish)
    while daemon.has_work:
        daemon.reconcile()
        turns.append((planned(daemon), daemon.report.ready))
        while daemon.runner.waiting:
            daemon.runner.finish()
    assert "".join(dict.fromkeys("".join(runs for runs, _ in turns))) == "efcdab"
    assert max(len(runs) for runs, _ in turns) <= 4 and unloaded(daemon).endswith("cdef")
    assert not any(is_ready for runs, is_ready in turns if "e" in runs) and daemon.report.ready
    assert [steps_in(run) for run in tmp_path.iterdir()] == [[3]] * 6 and len(daemon.report.runs) == 6


def test_a_run_that_saves_does_not_wait_for_its_turn(tmp_path, monkeypatch):
    daemon = in_turns(tmp_path, monkeypatch)
    daemon.reconcile()
    daemon.hint(save_file_at(tmp_path / "a", 4, size=8))
    daemon.reconcile()
    assert planned(daemon) == "aef" and daemon.runner.waiting[0].candidate.key == "step_4.pt"
    assert (daemon.waiting_runs, daemon.how_far()["waiting"]) == (3, 19)


def test_no_run_waits_once_its_disk_is_short_of_room(tmp_path, monkeypatch):
    daemon = in_turns(tmp_path, monkeypatch, latest=1, disk__budget="10MB")
    daemon.reconcile()
    assert planned(daemon) == "ef"
    (tmp_path / "filler").write_bytes(bytes(10_000_000))
    daemon.hint(tmp_path)
    daemon.reconcile()
    assert planned(daemon) == "abcdef"


def test_once_scrubs_every_run_that_is_due(tmp_path, monkeypatch):
    monkeypatch.setattr(unloader, "_IN_A_TURN", 1)
    runs, now = write_runs(tmp_path), time.time
    tend(tmp_path, export="none", guard=False)
    for run in runs:
        flip_bit(run / "step_1.pt", keep_mtime=True)
    monkeypatch.setattr(time, "time", lambda: now() + 8 * 86400)
    daemon = reconciler_of(tmp_path, may_unload=lambda _: True, scrub="7d", export="none", guard=False)
    daemon.finish(Finish.EVERYTHING)
    assert len(settle(daemon).problems) == 3


def test_a_disk_that_fills_takes_from_the_run_with_most_to_spare_though_it_is_unloaded(tmp_path):
    large, small = write_run(tmp_path / "a", "1 2 3 4 5 6"), write_run(tmp_path / "b", "1 2")
    daemon = unloading(tmp_path, latest=1, export="none", disk__budget="10MB")
    assert unloaded(daemon) == "ab"
    (disk,) = daemon.report.volumes
    (small / "filler").write_bytes(bytes(disk.budget - disk.budget_used - disk.reserved + 10_000))
    write_run(small, "3")
    settle(daemon, [small])
    assert len(steps_in(large)) < 6 and steps_in(small) == [1, 2, 3] and unloaded(daemon) == ""


@pytest.mark.parametrize(("rescan", "found"), [("1m", [1, 2, 3]), ("2d", [2, 3, 3])])
def test_scrubs_come_in_turns_and_find_rot_in_an_unloaded_run(tmp_path, monkeypatch, rescan, found):
    monkeypatch.setattr(unloader, "_WAITING_SCRUBS", 1)
    monkeypatch.setattr(volume, "_ALWAYS_LISTED", 1)
    runs = write_runs(tmp_path)
    daemon, now = unloading(tmp_path, scrub="7d", rescan=rescan, export="none", guard=False), time.time
    for run in runs:
        flip_bit(run / "step_1.pt", keep_mtime=True)
    monkeypatch.setattr(time, "time", lambda: now() + 8 * 86400)
    assert [len(settle(daemon).problems) for _ in runs] == found


def test_a_score_that_is_logged_late_changes_the_best_of_an_unloaded_run(tmp_path):
    run = write_run(tmp_path / "a", "1 2", size=8)
    (run / "scores.csv").write_text("step,bleu\n1,5\n2,6\n")
    daemon = unloading(tmp_path, metric="bleu:max", scores="scores.csv")
    assert (unloaded(daemon), index_of(run)["best"]) == ("a", "step_2.pt")
    (run / "scores.csv").write_text("step,bleu\n1,50\n2,6\n")
    assert settle(daemon).runs[0].best == index_of(run)["best"] == "step_1.pt"


def test_a_run_stops_being_live_while_it_is_unloaded(tmp_path, monkeypatch):
    for run in write_runs(tmp_path):
        for step in (1, 2, 3):
            set_mtime(run / f"step_{step}.pt", time.time() - 4 + step)
    daemon, now = unloading(tmp_path, guard=False), time.time
    assert unloaded(daemon) == NAMES and daemon.report.volumes[0].reserved > 0
    monkeypatch.setattr(time, "time", lambda: now() + 7200)
    report = settle(daemon)
    assert unloaded(daemon) == NAMES and report.volumes[0].reserved == 0
    assert not any(run.series[0].live for run in report.runs)


def test_only_a_run_that_is_really_gone_is_logged_as_vanished(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ckptd"), "propagate", True)
    runs = write_runs(tmp_path)
    daemon = unloading(tmp_path)
    assert unloaded(daemon) == NAMES and "the run is gone" not in caplog.text
    shutil.rmtree(runs[0])
    assert len(settle(daemon).runs) == 2
    assert [record.message for record in set(caplog.records) if record.fields["event"] == "vanished"] == [
        "the run is gone, and ckptd did not remove its 3 saves"
    ]


def test_an_unloaded_run_keeps_its_owner(tmp_path):
    write_runs(tmp_path)
    daemon = unloading(tmp_path)
    assert unloaded(daemon) == NAMES and {run.role for run in tend(tmp_path).runs} == {"follower"}


@pytest.mark.parametrize("settings", [{"metric": ["loss:min", "bleu:max"]}, {"mirror__to": "mirror"}])
def test_a_run_whose_plan_depends_on_more_than_itself_stays_loaded(tmp_path, monkeypatch, settings):
    monkeypatch.chdir(tmp_path)
    write_runs(tmp_path / "runs")
    assert unloaded(unloading(tmp_path / "runs", **settings)) == ""


def test_a_run_stays_loaded_until_its_hook_has_succeeded(tmp_path):
    tend(write_run(tmp_path / "runs/a", "1", size=8).parent)
    flags = {"settle": "0", "hooks": [{"when": ["good"], "run": ["test", "-e", str(tmp_path / "works")]}]}
    settings, hooks = load_settings(None, flags, [tmp_path / "runs"], {}), Hooks(lambda _: None)
    runner = InlineRunner()
    daemon = Reconciler(settings.watch, settings, runner, hooks.announce, hooks.has_finished)
    daemon.runner = runner
    until(lambda: settle(daemon) and hooks.problems)
    settle(daemon)
    assert unloaded(daemon) == ""
    (tmp_path / "works").touch()
    until(lambda: settle(daemon) and unloaded(daemon) == "a")
    hooks.close()


def test_what_a_crash_left_in_one_run_costs_another_no_saves(tmp_path):
    crashed, other, _ = write_runs(tmp_path)
    tend(tmp_path, export="none")
    leftover(crashed, deletion._GONE, "step_0.pt").write_bytes(bytes(10_000_000))
    daemon = unloading(tmp_path, latest=1, export="none", disk__budget="10MB")
    assert (steps_in(other), unloaded(daemon)) == ([1, 2, 3], NAMES)


def test_a_save_that_a_dying_process_had_moved_aside_is_put_back(tmp_path):
    run = write_runs(tmp_path)[0]
    tend(tmp_path, export="none")
    with deletion.move_lock(StateFolder(run, run / ".ckptd"), False):
        (run / "step_2.pt").rename(leftover(run, deletion._ASIDE, "step_2.pt"))
        daemon = unloading(tmp_path, export="none")
    settle(daemon)
    assert steps_in(run) == [1, 2, 3]


def test_a_hold_on_a_pinned_save_leaves_the_index_when_it_ends(tmp_path, monkeypatch):
    run, now = write_runs(tmp_path)[0], time.time
    cli("pin", run / "step_3.pt"), cli("resume", run, "--hold", "1m")
    daemon = unloading(tmp_path)
    assert "held by" in str(index_of(run))
    monkeypatch.setattr(time, "time", lambda: now() + 120)
    settle(daemon)
    assert "held by" not in str(index_of(run)) and unloaded(daemon) == NAMES
