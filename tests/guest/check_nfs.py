"""The kernel's NFS server, and two clients. Each has a network, a name, mounts and caches of its own."""

import json
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
from guest import AS_ALICE, HERE, SAVES, give, noted, sh, soon, steps_in

EXPORT = Path("/export")
OPTIONS = {"v4": "vers=4.2", "v3": "vers=3,nolock"}
# The first has the default minute of cached attributes. Tests of the second scale `settle` down alike.
MOUNTS = {"nfs": "timeo=50", "brief": "timeo=50,actimeo=6", "soft": "soft,timeo=10,retrans=1"}
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


class Client:
    def __init__(self, number):
        self.name, self.started = f"client{number}", []
        holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "sleep", "inf"]
        )
        pid = soon(lambda: Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text().strip())
        self._enter = ["nsenter", "-a", "-t", pid]
        server, own = (f"192.0.2.{4 * number + end}" for end in (1, 2))
        sh(f"ip link add {self.name} type veth peer eth0 netns {pid}")
        sh(f"ip address add {server}/30 dev {self.name}; ip link set {self.name} up")
        self.as_root(f"echo {self.name} > /proc/sys/kernel/hostname; ip address add {own}/30 dev eth0")
        self.as_root("ip link set eth0 up; ip link set lo up")
        for version, options in OPTIONS.items():
            for name, more in MOUNTS.items():
                point = f"/{name}-{version}"
                mount = f"mount -t nfs -o {options},{more},nosharecache {server}:{EXPORT}"
                self.as_root(f"mkdir -p {point}; {mount} {point}")

    def as_root(self, script):
        return sh(script, self._enter)

    def run(self, script, codes=(0,)):
        return sh(script, [*self._enter, *AS_ALICE], codes)

    def start(self, command, **options):
        process = subprocess.Popen([*self._enter, *AS_ALICE, *command.split()], process_group=0, **options)
        self.started.append(process)
        return process

    def call(self, arguments):
        return self.start(f"python {HERE}/on_a_client.py {arguments}", **PIPES)

    def daemon(self, run, flags):
        log = Path(f"/tmp/{self.name}-{Path(run).name}.log")
        command = f"ckptd run {run} --status-file {log}.json --rescan 3s --set export=none {flags}"
        with log.open("w") as stream:
            self.start(command, stderr=stream)
        soon(lambda: " started" in log.read_text(), explain=log.read_text)
        return log


def kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def both():
    Path("/etc/nfs.conf").write_text("[nfsd]\ngrace-time=15\nlease-time=15\n[lockd]\n")
    Path("/etc/exports").write_text(f"{EXPORT} 192.0.2.0/24(rw,no_subtree_check)\n")
    sh(f"install -d -o alice -g alice {EXPORT}; modprobe lockd nlm_grace_period=15")
    sh("systemctl start nfs-server")
    return Client(1), Client(2)


@pytest.fixture
def clients(both):
    yield both
    sh("systemctl start nfs-server")
    for client in both:
        while client.started:
            kill(client.started.pop())


@pytest.fixture(params=OPTIONS)
def version(request):
    return request.param


@pytest.fixture
def stored(request):
    """The run's folder as the server has it."""
    return EXPORT / re.sub(r"\W", "", request.node.name)


def problems_in(log):
    return set(re.findall(r" problem \S+ ([a-z-]+):", log.read_text()))


def assert_whole(stored, steps):
    assert steps_in(stored) == steps
    for step in steps:
        sh(f"diff -r {SAVES}/folders/step_{step} {stored}/step_{step}")


def test_a_writer_daemons_and_readers_at_once(clients, version, stored):
    first, second = clients
    run, flags = f"/brief-{version}/{stored.name}", "--keep-latest 2 --settle 9s"
    give(stored, 1, kind="folders")
    # The owner is on the other client, and so knows the writer's files only through its cache.
    logs = [second.daemon(run, flags + " --set owner=true" * (version == "v3"))]
    soon((stored / ".ckptd/index.json").exists)
    logs.append(first.daemon(run, flags))
    readers = [client.call(f"read_while_pruning {run}") for client in clients]
    trainer = f"python {HERE}/stand_in.py {SAVES}/folders {run} 30 --pause 1 --saving 1.5"
    first.run(f"{trainer} --resume_from_checkpoint step_1")
    Path(f"{stored}.stop").touch()
    for reader in readers:
        print(reader.stdout.read())
        assert reader.wait() == 0
    soon(lambda: steps_in(stored) == [29, 30], 90, lambda: logs[0].read_text())
    assert_whole(stored, [29, 30])
    expected = {"locks-unreliable"} if version == "v3" else set()
    print(*(line for log in logs for line in log.read_text().splitlines() if " problem " in line), sep="\n")
    assert [problems_in(log) for log in logs] == [set(), expected]
    assert [log.read_text().count(" deleted ") for log in logs] == [28, 0]


def test_cached_attributes_never_make_resume_fall_back(clients, version, stored):
    writer, reader = clients
    run = f"/nfs-{version}/{stored.name}"
    give(stored, 1)
    sh(f"head -c 100000 {SAVES}/files/step_2.pt > {stored}/step_2.pt; sleep 40", AS_ALICE)
    resuming = reader.call(f"resume_when_told {run}")
    answers = [resuming.stdout.readline().strip()]
    # No name changes in the first and the last, so the folder's own attributes give nothing away.
    for step, name in ((2, "step_2.pt"), (3, "last.pt"), (4, "last.pt")):
        writer.run(f"cat {SAVES}/files/step_{step}.pt > {run}/{name}")
        print(file=resuming.stdin, flush=True)
        answers.append(resuming.stdout.readline().strip())
    assert answers == ["1", "2", "3", "4"]


@pytest.mark.parametrize("trash", ["0", "5s"])
def test_a_save_that_a_client_has_open_is_cleared_away_once_it_is_closed(clients, version, stored, trash):
    client, run = clients[0], f"/nfs-{version}/{stored.name}"
    give(stored, 1, 2, kind="folders")
    holder = client.start(f"tail -c 1 -f {run}/step_1/state.pt", stdout=subprocess.DEVNULL)
    log = client.daemon(run, f"--keep-latest 1 --settle 0 --set owner=true --set trash={trash}")
    soon(lambda: "cleanup-failed" in problems_in(log), 90, log.read_text)
    assert_whole(stored, [2])
    kill(holder)
    soon(lambda: not list(stored.rglob(".ckptd.trash*")), 90, log.read_text)
    soon(lambda: not json.loads(Path(f"{log}.json").read_text())["problems"], 90, log.read_text)


def outage(process, until=lambda: time.sleep(5)):
    """Let a process that has paused go on while the server is stopped."""
    assert process.stdout.readline() == "paused\n"
    sh("systemctl stop nfs-server")
    print(file=process.stdin, flush=True)
    until()
    sh("systemctl start nfs-server")


@pytest.mark.parametrize("mount", ["nfs", "soft"])
def test_the_server_stops_in_the_middle_of_a_read(clients, version, stored, mount):
    run = f"/{mount}-{version}/{stored.name}"
    give(stored, 1, 2, kind="large")
    resuming = clients[0].call(f"pausing_in_a_read resume {run}")
    outage(resuming, lambda: time.sleep(20 if mount == "soft" else 5))
    output = resuming.communicate("\n" * 10, 300)[0].replace("paused\n", "")
    print(resuming.returncode, output)
    allowed = [(0, f"{run}/step_2.pt\n"), *([(75, "")] if mount == "soft" else [])]
    assert (resuming.returncode, output) in allowed
    assert clients[1].run(f"ckptd resume --quick /nfs-{version}/{stored.name}").endswith("/step_2.pt")


@pytest.mark.parametrize(("renames", "is_killed"), [(1, False), (2, True)], ids=["moved", "committed"])
def test_the_server_stops_in_the_middle_of_a_deletion(clients, version, stored, renames, is_killed):
    run = f"/nfs-{version}/{stored.name}"
    give(stored, 1, 2, 3, 4, kind="folders")
    line = f"run {run} --once --keep-latest 2 --settle 0 --set owner=true --set export=none"
    pruning = clients[0].call(f"pausing_in_a_deletion {renames} {line}")
    outage(pruning, lambda: (time.sleep(5), is_killed and kill(pruning)))
    assert pruning.wait(300) == (-signal.SIGKILL if is_killed else 0)
    if is_killed:
        soon(lambda: clients[1].run(f"ckptd {line}") or steps_in(stored) == [3, 4], 200)
    assert_whole(stored, [3, 4])
    assert not list(stored.rglob(".ckptd.[at]*"))


def test_exec_waits_for_a_torn_save_that_another_host_may_be_writing(clients, stored):
    run = f"/nfs-v4/{stored.name}"
    trainer = f"python {HERE}/stand_in.py {SAVES}/files {run} 3 --fault crash@2"
    line = f"ckptd exec {run} --restart 1 --settle 30s --resume-flag=--resume_from_checkpoint"
    assert "in case something is writing step_2.pt" in clients[0].run(f"{line} -- {trainer} 2>&1")
    assert (noted(stored, "start"), steps_in(stored)) == ([0, 1], [1, 2, 3])
