"""Root looks after the runs of users who have no account on this machine."""

import importlib
import os
import pkgutil
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from support.driving import Daemon, cli, codes, index_of, resumed, spawn, states, tend
from support.events import write_saves
from support.mirrors import mirrored_steps, send
from support.processes import forked, until
from support.reports import report, saving
from support.saves import save_file_at, save_folder_at, snapshot, steps_in, write_run
from support.trackers import TRACKERS

import ckptd
from ckptd.rights import own_rights, rights_of

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act for another user")

ALICE, BOB, CAROL = 61011, 61012, 61013


@pytest.fixture
def machine():
    """A folder of root's that everyone may enter, which pytest's own are not."""
    folder = Path(tempfile.mkdtemp()).resolve()
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


def give(path, user=ALICE):
    for entry in (path, *(() if path.is_symlink() else path.rglob("*"))):
        os.lchown(entry, user, user)
    return path


def users_run(machine, history="10 20 30", user=ALICE, **options):
    run = write_run(machine / str(user) / "run", history, **options)
    give(run.parent, user)
    return run


def link(path, target):
    path.symlink_to(target)
    return give(path)


def owners(folder):
    return {(info.st_uid, info.st_gid) for info in map(os.lstat, (folder, *folder.rglob("*")))}


def roots_secret(machine):
    """A save that only root and root's group may read."""
    save = save_file_at(machine / "secret", 99)
    save.chmod(0o640)
    return save


def test_the_daemon_leaves_each_user_only_their_own_files(machine):
    runs = {user: users_run(machine, user=user) for user in (ALICE, BOB)}
    own = write_run(machine / "own", "10 20 30")
    (runs[ALICE] / "step_30.pt").chmod(0o600)

    assert codes(tend(machine, latest=1, guard=True)) == set()

    for user, run in (*runs.items(), (0, own)):
        assert (steps_in(run), owners(run)) == ([30], {(user, user)})
        assert (run / index_of(run)["weights"]).is_file()


COMMANDS = {
    "pin": ["pin {run}/step_20.pt", "pin {run}/last.pt", "unpin {run}/step_20.pt"],
    "reject": ["reject {run} --after 10", "accept {run} --after 10"],
    "score": ["score {run}/step_20.pt accuracy=0.5", "verify {machine}"],
    "resume": ["resume {run} --weights"],
    "repair": ["reject {run}/step_30.pt", "repair {machine} --settle 0", "repair {machine} --undo"],
}


@pytest.mark.parametrize("commands", COMMANDS.values(), ids=COMMANDS)
def test_a_command_leaves_only_the_owners_files(machine, commands):
    run = users_run(machine)
    give(save_file_at(run, 30, name="last.pt"))

    for command in commands:
        done = cli(*command.format(run=run, machine=machine).split())
        assert done.code == 0, done.err
        assert (run / ".ckptd").is_dir() and owners(run.parent) == {(ALICE, ALICE)}


def test_undelete_and_retire_work_for_a_user_and_write_where_only_root_may(machine):
    run, closed = users_run(machine), machine / "closed"
    closed.mkdir(0o700)
    tend(run, latest=1)

    assert (cli("undelete", machine).code, steps_in(run)) == (0, [10, 20, 30])
    assert cli("export", run, "-o", closed / "out").path.is_file()
    assert owners(run) == {(ALICE, ALICE)}
    run = users_run(machine, user=BOB)
    assert cli("retire", run, "-o", closed / "retired", "--idle", "0", "--yes").code == 0
    assert (steps_in(run), owners(run)) == ([], {(BOB, BOB)})


def test_copies_in_the_owners_own_folder_are_the_owners(machine):
    run = users_run(machine)
    home = run.parent
    tend(run, latest=2, archive__to=str(home / "archive"))

    assert cli("export", run, "-o", home / "exports/new").path.is_file()
    assert cli("retire", run, "-o", home / "retired", "--idle", "0", "--yes").code == 0
    assert all(list((home / name).rglob("model.safetensors")) for name in ("archive", "retired"))
    assert owners(home) == {(ALICE, ALICE)}


def test_an_export_takes_no_config_that_the_owner_cannot_read(machine):
    run, secret = users_run(machine), machine / "config.json"
    secret.write_text('{"model_type": "only root knows"}')
    secret.chmod(0o600)
    link(run / "config.json", secret)

    cli("export", run, "-o", machine / "out")

    assert not any(b"only root knows" in path.read_bytes() for path in machine.glob("out/*"))


def test_the_mirror_and_the_archive_may_be_roots_alone(machine):
    run, closed = users_run(machine), machine / "closed"
    (closed / "mirror").mkdir(parents=True)
    closed.chmod(0o700)

    report = tend(run, latest=1, mirror__to=str(closed / "mirror"), archive__to=str(closed / "archive"))

    assert (codes(report), steps_in(run), owners(run)) == (set(), [30], {(ALICE, ALICE)})
    assert len(list(closed.glob("archive/**/model.safetensors"))) == 2
    assert list(closed.glob("mirror/**/step_30.pt"))
    restored = cli("restore", closed / "mirror", run.parent / "back").path
    assert (restored.name, owners(run.parent)) == ("step_30.pt", {(ALICE, ALICE)})


def test_a_python_call_ends_with_roots_own_rights(machine):
    run, secret = users_run(machine), roots_secret(machine)

    with ckptd.resume_point(run, weights=True) as point:
        assert point.weights.is_file() and owners(run) == {(ALICE, ALICE)}
        assert secret.read_bytes()


def test_the_rights_are_those_of_one_thread_and_of_the_threads_that_it_starts(machine):
    run, secret, seen = users_run(machine), roots_secret(machine), {}
    go, groups = threading.Event(), os.getgroups()

    def look(name):
        go.wait()
        seen[name] = os.access(secret, os.R_OK, effective_ids=True), os.getgroups()

    earlier = threading.Thread(target=look, args=("earlier",))
    earlier.start()
    with rights_of(run):
        later = threading.Thread(target=look, args=("later",))
        later.start()
        go.set()
        earlier.join(), later.join()
        with own_rights():
            look("root again")
        with rights_of(secret.parent):
            look("in root's folder")
    look("afterwards")

    root, user = (True, groups), (False, [])
    assert seen == dict.fromkeys(["earlier", "root again", "afterwards"], root) | {
        "later": user,
        "in root's folder": user,
    }


def test_a_module_is_imported_from_where_the_user_cannot_read(machine, tmp_path):
    run = users_run(machine)
    (tmp_path / "late.py").write_text("import sqlite3")
    script = (
        "import os, sys; from ckptd.rights import rights_of; sys.path.append(sys.argv[2])\n"
        "os.setgroups([0])\n"
        "with rights_of(sys.argv[1]): import late; print(os.getgroups(), type(late.__loader__).__name__)"
    )
    done = subprocess.run([sys.executable, "-c", script, run, tmp_path], capture_output=True, text=True)
    assert done.stdout == "[] SourceFileLoader\n", done.stderr


@pytest.mark.parametrize("name", ["step_99.pt", "step_40/model_state_dict.pt"])
def test_a_link_to_a_file_that_the_user_cannot_read_is_not_read(machine, name):
    run, secret = (
        users_run(machine, save=save_folder_at if "/" in name else save_file_at),
        roots_secret(machine),
    )
    (machine / "mirror").mkdir()
    if "/" in name:
        give(save_folder_at(run, 40))
        (run / name).unlink()
    link(run / name, secret)
    (secret.parent / "config.json").write_text('{"token": "only root knows"}')
    (secret.parent / "config.json").chmod(0o600)
    link(run / "config.json", secret.parent / "config.json")

    tend(run, guard=True, mirror__to=str(machine / "mirror"))

    assert states(run)[99 if name == "step_99.pt" else 40] == "unreadable"
    assert cli("export", run / name, "-o", machine / "out").code == 2
    written = [*(run / ".ckptd").rglob("*"), *(machine / "mirror").rglob("*")]
    contents = [path.read_bytes() for path in written if path.is_file()]
    assert secret.read_bytes() not in contents
    assert not any(b"only root knows" in content for content in contents)


@pytest.mark.parametrize("name", [".ckptd", ".ckptd/saves", ".ckptd/exports", ".ckptd/trash", "checkpoints"])
@pytest.mark.parametrize("victim", [0, BOB])
def test_a_link_to_a_folder_changes_nothing_in_it(machine, name, victim):
    run, other = users_run(machine), users_run(machine, "1 2 3:torn", user=victim)
    tend(other, latest=1)
    (run / name).parent.mkdir(exist_ok=True)
    link(give(run) / name, other / name.replace("checkpoints", ""))
    before = snapshot(other, with_state=True)

    tend(run, latest=1, trash="0s", guard=True)
    for command in (["resume", run], ["pin", run / "step_30.pt"], ["repair", run, "--settle", "0"]):
        cli(*command)

    assert snapshot(other, with_state=True) == before


def test_a_watched_path_that_a_user_has_turned_into_a_link_is_not_followed(machine):
    run, other = users_run(machine), users_run(machine, user=BOB)
    to_bob, to_her_own = link(run.parent / "runs", other), link(run.parent / "current", run)

    assert codes(tend(to_bob, to_her_own, latest=1)) == {"folder-unreadable"}
    assert (steps_in(run), steps_in(other)) == ([30], [10, 20, 30])
    refused = cli("reject", to_bob / "step_30.pt")
    assert (refused.code, f"symlink of user {ALICE}" in refused.err) == (2, True)


@pytest.mark.parametrize("umask", [0o022, 0o077])
@pytest.mark.parametrize("first", ["daemon", "resume"])
def test_a_state_folder_of_roots_is_handed_over(machine, umask, first):
    run, before = write_run(machine / "run", "10 20 30 40"), os.umask(umask)
    try:
        tend(run)
        cli("pin", run / "step_10.pt"), cli("reject", run / "step_40.pt")
    finally:
        os.umask(before)
    for path in (run, *run.glob("*.pt")):
        os.chown(path, ALICE, ALICE)

    if first == "resume":
        assert (resumed(run), owners(run)) == ("step_30.pt", {(ALICE, ALICE)})
    tend(run, latest=1)

    assert (steps_in(run)[:2], owners(run)) == ([10, 30], {(ALICE, ALICE)})


def test_what_a_user_puts_into_a_state_folder_is_not_handed_over(machine):
    run, secret = users_run(machine), roots_secret(machine)
    tend(run)
    os.link(secret, run / ".ckptd/linked")
    link(run / ".ckptd/symlink", secret.parent)
    moved = save_file_at(run / ".ckptd", 5, name="moved")
    moved.chmod(0o600)
    other = users_run(machine, user=BOB)
    renamed = save_file_at(other / ".ckptd", 5)  # a folder of root's, which its neighbour can rename

    tend(machine / str(ALICE), other)

    assert owners(secret.parent) == owners(moved) == owners(renamed.parent) == {(0, 0)}


def test_a_state_folder_beside_a_users_run_can_lie_in_roots_folder(machine):
    save_file_at(machine / "checkpoints/checkpoint_0", 0, name="pytorch_model.bin")
    torch.save({"step": 0}, machine / "checkpoints/checkpoint_0/random_states_0.pkl")
    give(machine / "checkpoints")

    assert codes(tend(machine)) == set()
    assert owners(machine / ".ckptd-checkpoints") == {(ALICE, ALICE)}


def test_a_run_that_root_trains_in_a_users_folder_is_roots(machine):
    """So it is in a container with a mounted folder."""
    run = write_run(machine / "run", "10 20 30", save=save_folder_at)
    (run / "7.out").touch()
    (run / "data").mkdir()
    for path in (run, run / "7.out", run / "data"):
        os.chown(path, ALICE, ALICE)
    for path in run.glob("*/*"):
        path.chmod(0o600)

    assert (codes(tend(run, latest=1)), steps_in(run), resumed(run)) == (set(), [30], "step_30")


def test_so_it_is_when_root_goes_on_from_a_save_of_the_users(machine):
    tend(run := users_run(machine, "10"))
    save_file_at(run, 20).chmod(0o600)
    (mirror := machine / "mirror").mkdir()
    assert (codes(send(run, mirror)), mirrored_steps(mirror), resumed(run)) == (set(), [10, 20], "step_20.pt")


def test_a_run_that_its_owner_cannot_reach_is_looked_after_but_no_link_opens_roots_files(machine):
    run, secret = users_run(machine), roots_secret(machine)
    machine.chmod(0o700)
    link(run / "latest", "step_30.pt")
    link(run / "debug.log", machine / "elsewhere.log")

    assert (codes(tend(run, latest=1)), steps_in(run), owners(run)) == (set(), [30], {(ALICE, ALICE)})

    link(run / "step_99.pt", secret)
    assert states(run)[99] == "unreadable"


@pytest.mark.integration
def test_the_trainer_and_the_hooks_stay_roots_beside_real_workers(machine):
    run, closed = users_run(machine), machine / "closed"
    closed.mkdir(0o700)
    (run / "step_30.pt").chmod(0o600)
    (machine / "config.yaml").write_text(f"hooks: [{{run: [touch, {closed}/hook], when: [good]}}]")
    flags = ["--watch", "--settle", "0", "--keep-latest", "1", "-c", machine / "config.yaml"]

    done = spawn("exec", run, *flags, "--status-file", closed / "status", "--", "touch", closed / "trainer")

    assert done.code == 0, done.err
    assert ({"hook", "trainer"} <= set(os.listdir(closed)), owners(closed)) == (True, {(0, 0)})
    assert owners(run) == {(ALICE, ALICE)}
    for command in (["find", "run", "-type", "f", "-exec", "cat", "{}", "+"], ["rm", "-r", "run"]):
        as_alice = {"user": ALICE, "group": ALICE, "extra_groups": []}
        subprocess.run(command, cwd=run.parent, stdout=subprocess.DEVNULL, check=True, **as_alice)


@pytest.mark.parametrize("tracker", TRACKERS)
@pytest.mark.parametrize("is_roots", [False, True])
def test_a_trackers_store_is_read_with_the_users_rights(machine, tracker, is_roots):
    run = write_saves(machine / "project/out", 10, 20)
    store = tracker(run.parent, config={"output_dir": "out"}).log_rows("10:0.5 20:0.25").store
    give(run if is_roots else run.parent)
    store.chmod(0o700)
    saves = spawn("ls", run, "--json").json["runs"][0]["checkpoints"]
    assert [save["metrics"].get("val_loss") for save in saves] == ([None, None] if is_roots else [0.25, 0.5])


def rules(folder, text, user=ALICE):
    (folder / ".ckptd.yaml").write_text(text)
    return give(folder / ".ckptd.yaml", user)


def as_user(user, function):
    def child():
        # Python itself may lie where the user cannot read.
        for module in pkgutil.walk_packages(ckptd.__path__, "ckptd."):
            if module.name != "ckptd.__main__":
                importlib.import_module(module.name)
        os.setgroups([]), os.setgid(user), os.setuid(user)
        function()

    forked(child)


def test_one_daemon_serves_three_users_by_their_own_rules(machine, tmp_path):
    history = "10:0.5 20:0.1 30:0.4 40:0.3"
    runs = {user: users_run(machine, history, user) for user in (ALICE, BOB, CAROL)}
    rules(runs[ALICE].parent, "keep: {latest: 2}")
    rules(runs[BOB], "keep: {metric: 'loss:min'}", BOB)
    left = {ALICE: [30, 40], BOB: [20, 40], CAROL: [40]}

    def work_in(run):
        assert cli("undelete", run, "--step", 10).code == cli("pin", run / "step_10.pt").code == 0
        assert resumed(run) == "step_40.pt" and 10 in steps_in(run)
        assert "pinned" in cli("why", run / "step_10.pt").out
        for other in runs.values():
            assert other == run or cli("pin", other / "step_40.pt").code != 0

    with Daemon(tmp_path, machine, "--keep-latest=1", "--settle=0") as daemon:
        until(lambda: {user: steps_in(run) for user, run in runs.items()} == left)
        for user, run in runs.items():
            as_user(user, lambda run=run: work_in(run))
        assert daemon.problems == set() and daemon.stop() == 0
    for user, run in runs.items():
        as_user(user, lambda run=run: shutil.rmtree(run))
        assert not run.exists()


def test_the_report_counts_each_users_files_and_offers_each_their_own_command(machine):
    runs = {user: users_run(machine, "10 20 30 40 50", user) for user in (ALICE, BOB)}
    write_run(runs[ALICE].parent / "in-a-container", "10 20 30 40")
    (runs[BOB].parent / "data.tar").write_bytes(bytes(1 << 20))
    link(runs[ALICE].parent / "bobs", runs[BOB].parent)
    document = report(machine)
    owners = {owner["name"]: owner for owner in document["owners"]}
    offers = {offer["name"]: offer["command"] for offer in saving(document, "latest 3")["owners"]}
    assert (owners[f"user {ALICE}"]["runs"], owners[f"user {BOB}"]["runs"]) == (2, 1)
    assert owners[f"user {ALICE}"]["other_bytes"] < 1 << 20 < owners[f"user {BOB}"]["other_bytes"]
    assert f" {runs[ALICE].parent} " in offers[f"user {ALICE}"] and str(BOB) not in offers[f"user {ALICE}"]


@pytest.mark.parametrize("linker", [ALICE, BOB])
def test_a_link_in_a_private_folder_keeps_its_save_and_its_name_stays_private(machine, out, linker):
    run = users_run(machine, "10 20 30 40 50")
    (closed := machine / "closed").mkdir(0o700)
    (closed / "merger.pt").symlink_to(run / "step_10.pt")
    give(closed, linker)
    document = report(machine)
    assert bool(saving(document, "latest 3")["owners"]) == (linker == ALICE)
    tend(machine, latest=1)
    assert "merger" not in f"{document}{index_of(run)}" and steps_in(run) == [10, 50]
    assert cli("retire", run, "-o", out, "--idle", 0, "--yes").code == 0 and steps_in(run) == [10]


@pytest.mark.parametrize("private", ["evals", "evals/best.txt"])
def test_a_users_own_pass_keeps_what_only_root_could_see_a_pointer_to(machine, private):
    run = users_run(machine, "10 20 30 40 50")
    (machine / "evals").mkdir()
    (machine / "evals/best.txt").write_text(str(run / "step_10.pt"))
    give(machine / private, BOB).chmod(0o700)
    assert saving(report(machine), "latest 3")["owners"] == []
    tend(machine)
    for _ in range(2):
        as_user(ALICE, lambda: tend(machine, latest=1))
        assert steps_in(run) == [10, 50]
    (machine / "evals/best.txt").unlink()
    tend(machine, latest=1)
    assert steps_in(run) == [50]


@pytest.mark.parametrize("author", [BOB, 0])
def test_a_rule_file_that_is_not_its_folders_owners_only_stops_deletion(machine, author):
    run = users_run(machine)
    rules(run.parent, "keep: {latest: 2}", author)
    (problem,) = tend(machine, latest=1).problems
    assert problem.code == "rules-faulty" and steps_in(run) == [10, 20, 30]


def test_a_users_rules_hold_for_roots_runs_below_them_and_not_for_another_users(machine):
    own = users_run(machine)
    roots, bobs, carols = (write_run(own.parent / name, "10 20 30") for name in ("root", "bob", "carol"))
    rules(own.parent, "keep: {latest: 1}"), give(bobs, BOB), rules(give(carols, CAROL), "guard: false", CAROL)
    rules(machine, "keep: {latest: 2}", 0)
    assert codes(tend(machine)) == {"rules-faulty"}
    assert list(map(steps_in, (own, roots, bobs, carols))) == [[30], [30], [10, 20, 30], [20, 30]]


def test_a_users_rules_name_no_log_beside_a_run_that_is_read_as_root(machine):
    run = write_run(machine / "alice/run", "10 20 30")
    os.chown(run.parent, ALICE, ALICE)
    (run.parent / "scores.csv").write_text("step,loss\n10,0.1\n")
    rules(run.parent, "scores: ../scores.csv")
    assert codes(tend(machine, latest=1)) == {"rules-faulty"}
    assert [entry["metrics"] for entry in index_of(run)["checkpoints"]] == [{}] * 3
