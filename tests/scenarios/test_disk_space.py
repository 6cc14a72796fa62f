"""Making room: on real small filesystems, and under a budget."""

import os
import random
import shutil
import subprocess
import time

import pytest
from support.driving import Daemon, cli, codes, index_of, reconciler_of, settle, spawn, tend
from support.processes import mount_tmpfs, on_small_disk, until
from support.saves import save_file_at, save_folder_at, set_mtime, steps_in, write_run

SIZE = 12_000  # items, which make a save of about 100 kB
SAVE = 98_304
PLAIN = {"export": "none"}


def free(folder):
    return shutil.disk_usage(folder).free


def fill(path):
    with path.open("wb", buffering=0) as file, pytest.raises(OSError, match="No space"):
        while True:
            file.write(bytes(4096))


def test_only_as_much_goes_as_the_threshold_and_the_next_save_need(run):
    def scenario():
        write_run(run, "1 2 3 4 5 6 7 8", size=SIZE)
        (volume,) = tend(run, latest=1, disk__min_free="29%", **PLAIN).volumes
        assert steps_in(run) == [3, 4, 5, 6, 7, 8]
        assert 0.29 * 2**20 + SAVE <= free(run) < 0.29 * 2**20 + 2 * SAVE + 4096
        assert (volume.next_save_fits, volume.missing, volume.free) == (True, 0, free(run))

    on_small_disk(run.parent, "size=1m", scenario)


def test_a_finished_run_reserves_nothing(run):
    for step in (1, 2):
        set_mtime(save_file_at(run, step), time.time() - 10 * 86400 + step)
    assert tend(run).volumes[0].reserved == 0


def test_the_run_with_the_most_history_pays_first(tmp_path):
    long, short = (
        write_run(tmp_path / "a", "1 2 3 4 5 6 7", size=SIZE),
        write_run(tmp_path / "b", "1 2 3", size=SIZE),
    )
    tend(tmp_path, latest=1, disk__budget="950kB", **PLAIN)
    assert (steps_in(long), steps_in(short)) == ([5, 6, 7], [1, 2, 3])


def test_a_budget_counts_everything_under_the_path(run):
    write_run(run, "1 2 3 4", size=SIZE)
    tend(run, latest=1, disk__budget="600kB", **PLAIN)
    assert steps_in(run) == [1, 2, 3, 4]
    (run / "train.log").write_bytes(bytes(2 * SAVE))
    tend(run, latest=1, disk__budget="600kB", **PLAIN)
    assert steps_in(run) == [3, 4]


def test_inodes_count_too(run):
    def scenario():
        write_run(run, "1 2 3 4 5 6", save_folder_at)
        tend(run, latest=1, disk__min_free_inodes="50%", guard=False, **PLAIN)
        assert 1 < len(steps_in(run)) < 6 and os.statvfs(run).f_favail >= 28

    on_small_disk(run.parent, "size=10m,nr_inodes=56", scenario)


def test_a_floor_that_does_not_fit_exits_5_and_says_what_holds_the_bytes(run):
    cli("pin", write_run(run, "1 2 3 4", size=SIZE) / "step_1.pt")
    result = spawn("run", run, "--once", "--keep-latest", "2", "--budget", "200kB", "--settle", "0")
    assert (result.code, steps_in(run)) == (5, [1, 3, 4])
    assert "KiB short of the disk threshold" in result.err and "KiB (pinned" in result.err, result.err
    assert not list(run.rglob("*.safetensors")), "an export is made only when it fits"


def test_it_says_ahead_of_time_that_the_next_save_will_not_fit(run):
    def scenario():
        report = tend(write_run(run, "1 2", size=4 * SIZE), **PLAIN)
        assert (report.volumes[0].next_save_fits, codes(report)) == (False, {"disk-blocked"})

    on_small_disk(run.parent, "size=1m", scenario)


def test_the_forecast_counts_what_no_rule_will_give_back(run):
    for step in (10, 20, 30):
        set_mtime(save_file_at(run, step, size=SIZE), time.time() - 400 + 10 * step)

    def forecast(**policy):
        (volume,) = tend(run, disk__budget="100MB", **policy, **PLAIN).volumes
        return volume.full_in_s

    assert forecast() == pytest.approx(100e6 / SAVE * 100, rel=0.05)
    assert forecast(keep__every_steps=100) == pytest.approx(100e6 / SAVE * 1000, rel=0.05)
    assert forecast(latest=1) is None


def test_each_root_is_measured_on_its_own_filesystem_and_roots_on_one_share_it(tmp_path):
    def scenario():
        mount_tmpfs(tmp_path / "roomy", "size=100m")
        roots = [
            write_run(tmp_path / name, "1 2 3 4", size=SIZE) for name in ("tight/a", "tight/b", "roomy/c")
        ]
        tend(*roots, latest=1, disk__min_free="250kB", **PLAIN)
        assert [steps_in(root) for root in roots] == [[3, 4], [2, 3, 4], [1, 2, 3, 4]]

    on_small_disk(tmp_path / "tight", "size=1m", scenario)


def test_a_hard_linked_save_is_not_spent_where_it_frees_nothing(run, tmp_path):
    write_run(run, "1 2 3 4", size=SIZE)
    os.link(run / "step_1.pt", run / "model_best.pt")
    tend(run, latest=1, disk__budget="560kB", guard=False, **PLAIN)
    assert steps_in(run) == [1, 3, 4]


def test_if_no_space_comes_back_it_stops_and_says_why(run):
    def scenario():
        write_run(run, "1 2 3 4 5 6", size=SIZE)
        # An open file keeps its blocks, as a bin or a snapshot would.
        readers = [path.open("rb") for path in run.glob("*.pt")]
        volume = reconciler_of(run, latest=1, disk__min_free="650kB", **PLAIN)
        for _ in range(3):
            assert codes(settle(volume)) == {"space-not-returned"}
        assert steps_in(run) == [2, 3, 4, 5, 6]
        for reader in readers:
            reader.close()
        assert codes(settle(volume)) == set() and len(steps_in(run)) == 2

    on_small_disk(run.parent, "size=1m", scenario)


@pytest.mark.parametrize("was_seen", [False, True])
@pytest.mark.parametrize("lacking", ["bytes", "inodes"])
def test_started_with_nothing_free_it_makes_room_and_publishes(run, lacking, was_seen):
    def scenario():
        write_run(run, "1 2 3 4 5 6 7", save_folder_at, size=SIZE)
        if was_seen:
            tend(run, **PLAIN)
        if lacking == "bytes":
            fill(run / "train.log")
        for number in range(os.statvfs(run).f_favail if lacking == "inodes" else 0):
            (run / f"{number}.log").touch()
        assert 0 in (free(run), os.statvfs(run).f_favail)
        status = run.parent / "status.json"
        flags = [
            "--keep-latest",
            "1",
            "--min-free",
            "100kB",
            "--set",
            "disk.min_free_inodes=4",
            "--settle",
            "0",
        ]
        result = spawn("run", run, "--once", *flags, "--status-file", status)
        assert result.code == 0, result.err
        assert free(run) >= 100_000 and 1 not in steps_in(run)
        assert index_of(run)["resume"] == "step_7" and '"stopped"' in status.read_text()

    on_small_disk(run.parent, "size=1200k,nr_inodes=60", scenario)


@pytest.mark.integration
def test_a_trainer_writes_twenty_times_the_capacity_with_no_failed_save(run, tmp_path):
    capacity = 6 << 20

    def scenario():
        flags = ["--keep-latest", "2", "--metric", "loss:min", "--min-free", "5%", "--settle", "20ms"]
        losses, written, scores = random.Random(0), 0, {}
        with Daemon(tmp_path / "daemon", run.parent, *flags):
            while written < 20 * capacity:
                step = len(scores) + 1
                scores[step] = losses.random()
                size = save_file_at(run, step, scores[step], size=8 * SIZE).stat().st_size
                written += size
                # A training step lasts until ckptd has made room, which on a busy machine is no fixed time.
                until(
                    lambda step=step, size=size: (
                        index_of(run)["resume"] == f"step_{step}.pt" and free(run) > size * 1.3
                    )
                )
        assert {min(scores, key=scores.get), step - 1, step} < set(steps_in(run))

    on_small_disk(run.parent, f"size={capacity}", scenario)


def test_a_mount_point_inside_a_save_is_not_crossed(run):
    def scenario():
        set_mtime(write_run(run, "1 2", save_folder_at), time.time() - 1)
        mount_tmpfs(run / "step_1/data", "size=1m")
        (run / "step_1/data/precious").touch()
        assert codes(tend(run, latest=1)) == {"delete-failed"}
        assert (run / "step_1/data/precious").exists() and (run / "step_1/state.pt").exists()

    on_small_disk(run.parent, "size=1m", scenario)


def test_a_mount_that_vanishes_is_unknown_and_its_runs_come_back_as_they_were(run, tmp_path):
    def scenario():
        cli("pin", write_run(run, "1 2") / "step_1.pt")
        volume = reconciler_of(run.parent, latest=1)
        settle(volume)
        (tmp_path / "away").mkdir()
        subprocess.run(["mount", "--no-mtab", "--move", run.parent, tmp_path / "away"], check=True)
        report = settle(volume)
        assert (report.runs, os.listdir(run.parent), codes(report)) == ((), [], {"mount-changed"})
        subprocess.run(["mount", "--no-mtab", "--move", tmp_path / "away", run.parent], check=True)
        assert codes(settle(volume)) == set() and steps_in(run) == [1, 2]

    on_small_disk(run.parent, "size=1m", scenario)
