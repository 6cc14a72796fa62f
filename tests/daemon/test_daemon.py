"""The daemon as a real process."""

import json
import os
import random
import shutil
import signal
import threading
import time

import psutil
import pytest
from support.driving import Daemon, cli, codes, index_of, spawn, tend
from support.processes import until
from support.saves import save_file_at, save_folder_at, snapshot, steps_in, write_run

from ckptd.config.loading import load_settings
from ckptd.daemon import service, workers
from ckptd.daemon.service import Service
from ckptd.daemon.watcher import Watcher
from ckptd.planner import reads
from ckptd.store.volumes import Mount

EVENTS_ONLY = ["--settle", "0", "--rescan", "1h"]


@pytest.fixture
def daemon(tmp_path):
    return lambda *arguments, name="daemon", **options: Daemon(tmp_path / name, *arguments, **options)


class InThreads:
    """The service in this process, for tests that must reach inside it."""

    def __init__(self, *roots, **flags):
        self.service = Service(lambda: load_settings(None, {"settle": "0"} | flags, roots, {}), embedded=True)
        self._thread = threading.Thread(target=self.service.run, daemon=True)

    @property
    def problems(self):
        return {problem.code for problem in self.service._status().problems}

    def __enter__(self):
        self._thread.start()
        until(lambda: self.service.loops)
        return self

    def __exit__(self, *_):
        for _ in range(2):
            self.service.command("terminate")
        self._thread.join()


def test_events_bring_each_save_into_the_index_and_sigterm_ends_it_cleanly(run, daemon):
    with daemon(run.parent, "--keep-latest", "2", *EVENTS_ONLY) as running:
        assert running.problems == {"root-missing"}
        for step in (1, 2, 3, 4):
            save_folder_at(run, step)
            until(lambda step=step: index_of(run)["resume"] == f"step_{step}")
        until(lambda: steps_in(run) == [3, 4] and running.status["state"] == "ok")
        children = psutil.Process(running.process.pid).children()
        until(lambda: children and all(worker.nice() > psutil.Process().nice() for worker in children))
        save_folder_at(run, 5)
        assert running.stop() == 0
    assert (index_of(run)["resume"], running.status["state"]) == ("step_5", "stopped")
    until(lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in children))


def test_a_partial_save_is_writing_until_it_has_been_quiet(run, daemon):
    write_run(run, "1 2:torn")
    with daemon(run, "--settle", "1h"):
        until(lambda: [entry["state"] for entry in index_of(run)["checkpoints"]] == ["writing", "good"])
    write_run(run, "2:torn")
    with daemon(run, "--settle", "2s", "--rescan", "1h") as running:
        until(lambda: running.problems == {"incomplete"})
        assert running.status["state"] == "degraded"


def test_once_waits_for_saves_to_settle_and_exits_0_on_damage(run):
    write_run(run, "1 2 3:torn")
    assert spawn("run", run, "--once", "--keep-latest", "1", "--settle", "1500ms").code == 0
    assert (steps_in(run), index_of(run)["checkpoints"][0]["state"]) == ([2, 3], "incomplete")
    assert spawn("run", run / "misspelt", "--once").code == 2


@pytest.mark.integration
def test_while_idle_it_logs_nothing_and_writes_only_its_heartbeat(run, daemon):
    write_run(run, "1 2")
    with daemon(run, "--settle", "0", "--rescan", "50ms") as running:
        until(lambda: index_of(run)["weights"] and "exported" in running.log)
        time.sleep(0.3)
        before, log, seen = snapshot(run, with_state=True), running.log, running.status["updated"]
        until(lambda: running.status["volumes"][0]["last_scan"] > seen + 0.5)
        assert (snapshot(run, with_state=True), running.log) == (before, log)
    with daemon(run, "--settle", "0") as running:
        assert psutil.Process(running.process.pid).children() == [], "a restart must read nothing again"
    assert snapshot(run, with_state=True) == before


def test_a_dry_run_says_what_would_go_and_writes_nothing(run, daemon):
    before = snapshot(write_run(run, "1 2"), with_state=True)
    running = daemon(run, "--dry-run", "--keep-latest", "1", *EVENTS_ONLY)
    until(lambda: f"would-delete {run}/step_1.pt: no rule keeps it" in running.log)
    assert running.stop() == 0
    assert snapshot(run, with_state=True) == before and not running.status_file.exists()


def test_of_two_daemons_one_owns_a_run_and_the_other_takes_over(run, daemon):
    write_run(run, "1")
    flags = [run.parent, "--keep-latest", "1", "--settle", "0", "--rescan", "200ms"]
    with daemon(*flags, name="first") as first, daemon(*flags, name="second") as second:
        write_run(run, "2 3")
        until(lambda: steps_in(run) == [3] and second.status["runs"][0]["resume"] == "step_3.pt")
        assert [process.status["runs"][0]["role"] for process in (first, second)] == ["owner", "follower"]
        assert "deleted" not in second.log
        first.process.kill()
        write_run(run, "4")
        until(lambda: steps_in(run) == [4] and index_of(run)["resume"] == "step_4.pt")


@pytest.mark.parametrize(
    ("kind", "options", "is_trusted"),
    [
        ("nfs4", "rw,local_lock=none", True),
        ("nfs", "rw,nolock", False),
        ("nfs4", "rw,local_lock=flock", False),
        ("lustre", "rw,flock", True),
        ("lustre", "rw,localflock", False),
        ("fuse.gcsfuse", "rw", False),
    ],
)
def test_where_locks_are_local_it_observes_unless_told_that_it_is_the_owner(
    run, monkeypatch, kind, options, is_trusted
):
    monkeypatch.setattr(
        "ckptd.store.volumes.mounts", lambda: [Mount(run.parent, kind, frozenset(options.split(",")))]
    )
    report = tend(write_run(run, "1 2"), latest=1)
    assert report.runs[0].resume == "step_2.pt"
    assert (steps_in(run), codes(report)) == (([2], set()) if is_trusted else ([1, 2], {"locks-unreliable"}))
    assert codes(tend(run, latest=1, owner=True)) == set() and steps_in(run) == [2]


def test_a_root_that_vanishes_and_comes_back(run, tmp_path, daemon):
    write_run(run, "1 2")
    with daemon(run.parent, "--keep-latest", "2", *EVENTS_ONLY) as running:
        until(lambda: index_of(run)["weights"])
        run.parent.rename(tmp_path / "away")
        until(lambda: running.problems == {"root-missing"})
        assert not run.parent.exists()
        (tmp_path / "away").rename(run.parent)
        write_run(run, "3")
        until(lambda: steps_in(run) == [2, 3] and running.status["state"] == "ok")
        shutil.rmtree(run, ignore_errors=True)
        write_run(run.parent / "next", "1")
        until(lambda: index_of(run.parent / "next")["resume"])


@pytest.mark.integration
def test_a_dead_worker_is_no_verdict(run, daemon):
    write_run(run, "1 2", size=3_000_000)
    with daemon(
        run, "--settle", "0", "--rescan", "2s", "--set", "read_limit=30MB/s", "--set", "export=none"
    ) as running:
        until(lambda: not running.status["runs"][0]["backlog"])
        save_file_at(run, 3, size=3_000_000)
        until(lambda: len(index_of(run)["checkpoints"]) == 3)
        for worker in psutil.Process(running.process.pid).children():
            worker.kill()
        until(lambda: index_of(run)["resume"] == "step_3.pt")
        assert "corrupt" not in running.log and "incomplete" not in running.log


@pytest.mark.integration
def test_a_hung_read_holds_up_neither_small_saves_nor_pruning_and_is_no_verdict(run, monkeypatch):
    monkeypatch.setattr(reads, "SMALL_BYTES", 100_000)
    monkeypatch.setattr(reads, "TINY_BYTES", 100_000)
    monkeypatch.setattr(workers, "HUNG_S", 6)
    real_run, stopped = workers._Queue._run, []

    def hang_once(lane, batch):
        if batch[0].kind == "verify" and batch[0].candidate.size > 100_000 and not stopped:
            lane.worker = workers._Worker()
            lane.worker.process.send_signal(signal.SIGSTOP)
            stopped.append(lane.worker.process)
        return real_run(lane, batch)

    monkeypatch.setattr(workers._Queue, "_run", hang_once)
    large = write_run(run.parent / "large", "1", size=100_000)
    with InThreads(run.parent, **{"keep.latest": 1, "export": "none", "rescan": "1h"}) as running:
        until(lambda: stopped)
        write_run(run, "1 2 3")
        until(lambda: steps_in(run) == [3])
        until(lambda: "unreadable" in running.problems)
        assert "no byte came" in index_of(large)["checkpoints"][0]["findings"][0]["message"]
        until(lambda: index_of(large)["resume"] == "step_1.pt")
    assert stopped[0].wait(10) == -signal.SIGKILL


@pytest.mark.integration
def test_a_save_that_kills_its_worker_costs_the_others_in_its_batch_no_verdict(run, monkeypatch):
    real_run, sizes = workers._Queue._run, []

    def die_on_the_second(lane, batch):
        sizes.append(len(batch))
        if any(task.candidate.key == "step_2.pt" for task in batch):
            lane.worker = lane.worker or workers._Worker()
            lane.worker.process.kill()
        return real_run(lane, batch)

    monkeypatch.setattr(workers._Queue, "_run", die_on_the_second)
    with InThreads(write_run(run, "1 2 3").parent, export="none") as running:
        until(lambda: "unreadable" in running.problems)
    states = {save["step"]: save["state"] for save in index_of(run)["checkpoints"]}
    assert (sizes[0], states) == (3, {1: "good", 2: "unreadable", 3: "good"})


@pytest.mark.integration
def test_once_does_not_claim_to_have_finished_after_a_signal(run, tmp_path):
    (write_run(run, "1") / "step_2.pt").write_bytes(b"PK")  # which it waits to see settle
    with Daemon(tmp_path / "daemon", run, "--once", "--settle", "1h") as daemon:
        until(lambda: "waiting" in daemon.log)
        assert daemon.stop() == 75
    assert " stopped with " in daemon.log and " finished " not in daemon.log


@pytest.mark.integration
def test_a_hung_mount_stalls_only_itself_and_the_watchdog_stops_when_all_hang(tmp_path, monkeypatch):
    from ckptd.catalog import tree

    hung, sound = write_run(tmp_path / "hung", "1"), write_run(tmp_path / "sound", "1")
    blocked, released, real_list, pings = {hung}, threading.Event(), tree.list_folder, []

    def list_folder(path, *rest):
        if path in blocked:
            released.wait()
        return real_list(path, *rest)

    monkeypatch.setattr(tree, "list_folder", list_folder)
    monkeypatch.setattr(service, "_by_mount", lambda entries: [[entry] for entry in entries])
    monkeypatch.setattr(service, "STUCK_S", 1.5)
    running = InThreads(hung, sound, rescan="100ms")
    running.service._notifier.ping_every = 0.05
    running.service._notifier.send = lambda *lines: pings.append("WATCHDOG=1" in lines)
    with running:
        until(lambda: running.problems == {"volume-stuck"} and pings[-1])
        write_run(sound, "2")
        until(lambda: index_of(sound)["resume"] == "step_2.pt")
        blocked.add(sound)
        until(lambda: not any(pings[-5:]))
        released.set()
        until(lambda: pings[-1] and not running.problems)


@pytest.mark.integration
@pytest.mark.parametrize("share_lost", [0.5, 1.0])
def test_lost_events_change_only_timing(run, tmp_path, monkeypatch, share_lost):
    chance, real = random.Random(0), Watcher.on_any_event
    monkeypatch.setattr(Watcher, "on_any_event", lambda *given: chance.random() < share_lost or real(*given))
    run.mkdir(parents=True)

    def essence(folder):
        index = index_of(folder)
        return index["resume"], [
            (entry["path"], entry["state"], entry["keep"]) for entry in index["checkpoints"]
        ]

    cold = write_run(tmp_path / "cold", "1 2 3 4 5 6 7:torn 8", save_folder_at)
    tend(cold, latest=3)
    with InThreads(run, **{"keep.latest": 3, "rescan": "300ms"}):
        write_run(run, "1 2 3 4 5 6 7:torn 8", save_folder_at)
        until(lambda: essence(run) == essence(cold))


def test_a_bug_in_one_pass_is_reported_and_the_daemon_carries_on(run, monkeypatch):
    monkeypatch.setattr("ckptd.daemon.loop._TICK_S", 0.05)
    write_run(run, "1")
    with InThreads(run) as running:
        with monkeypatch.context() as patch:
            patch.setattr("ckptd.engine.reconciler.make_plan", None)
            until(lambda: running.problems == {"internal-error"})
        write_run(run, "2")
        until(lambda: index_of(run)["resume"] == "step_2.pt" and not running.problems)


@pytest.mark.integration
def test_during_a_long_verify_the_heartbeat_and_pruning_go_on_and_sigterm_waits_only_for_the_drain(
    run, daemon
):
    tend(write_run(run, "1 2 3"))
    save_file_at(run, 4, size=9_000_000)
    flags = ["--keep-latest", "1", "--drain", "100ms", "--set", "read_limit=100kB/s", *EVENTS_ONLY]
    running = daemon(run, *flags)
    until(lambda: running.status["runs"] and steps_in(run) == [3, 4])
    seen = running.status["updated"]
    until(lambda: running.status["updated"] > seen + 1)
    assert (running.status["state"], running.status["runs"][0]["backlog"]) == ("starting", 1)
    assert cli("status", "--status-file", running.status_file, "--live").code == 0
    assert cli("status", "--status-file", running.status_file, "--ready").code == 75
    assert (running.stop(), index_of(run)["resume"]) == (0, "step_3.pt")


def test_background_work_leaves_the_page_cache_as_it_found_it(run):
    import ctypes
    import mmap

    def cached_share(path):
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as view:
            pages = (ctypes.c_ubyte * -(-len(view) // mmap.PAGESIZE))()
            start = ctypes.c_char.from_buffer(view)
            ctypes.CDLL(None).mincore(ctypes.byref(start), ctypes.c_size_t(len(view)), pages)
            del start
        return sum(page & 1 for page in pages) / len(pages)

    warm, cold = (
        save_file_at(run, n, size=12_000_000, name=name) for n, name in ((1, "step_1.pt"), (2, "last.pt"))
    )
    with cold.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_share(cold) > 0.1:
        pytest.skip("this filesystem lives in the page cache")
    tend(run, export="all", guard=True)
    assert [entry["state"] for entry in index_of(run)["checkpoints"]] == ["good", "good"]
    made = [*run.glob(".ckptd/exports/*/*.safetensors"), *run.glob(".ckptd/guard/*/save.pt")]
    made = [path for path in made if not path.samefile(warm)]
    assert len(made) == 3 and max(map(cached_share, [cold, *made])) < 0.1 and cached_share(warm) > 0.9


def test_the_throttle_spaces_reads_out_across_all_who_share_it():
    throttle = workers.Throttle(100)
    assert [round(throttle.delay(1000), -1) for _ in range(3)] == [10, 20, 30]


@pytest.mark.integration
@pytest.mark.parametrize("trainer", ["distilgpt2", "lightning"])
def test_beside_a_live_trainer(run, daemon, trainer):
    import importlib

    live = importlib.import_module("runs.live")
    flags = ["--keep-latest", "2", "--keep-best", "1", "--metric", "eval_loss:min", "--settle", "500ms"]
    with daemon(run, *flags, "--set", "log_format=json") as running:
        losses = getattr(live, trainer)(run, None, 6)
        folder = run if trainer == "distilgpt2" else run / "lightning_logs/version_0/checkpoints"
        expected = sorted({*list(losses)[-2:], min(losses, key=losses.get)}, reverse=True)
        until(lambda: [entry["step"] for entry in index_of(folder)["checkpoints"]] == expected)
        until(lambda: index_of(folder)["weights"] and index_of(folder)["checkpoints"][0]["weights"])
        events = [json.loads(line) for line in running.log.splitlines()]
        assert sorted(event["step"] for event in events if event["event"] == "good") == list(losses)
        point = spawn("resume", run).path
        live.check_export(point, folder / index_of(folder)["weights"])
        assert list(getattr(live, trainer)(run, point, 7)) == [max(losses) + min(losses)]
        assert running.stop() == 0 and running.problems == set()
