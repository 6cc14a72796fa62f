"""deploy/train.sbatch, unchanged, on a Slurm of one node."""

import re
from pathlib import Path

import pytest
from guest import AS_ALICE, HERE, SAVES, noted, sh, soon, steps_in

CONFIG = """
ClusterName=guest
SlurmctldHost=guest(127.0.0.1)
SlurmUser=slurm
AuthInfo=cred_expire=20
MessageTimeout=60
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=5
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
NodeName=guest NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=guest Default=YES
"""


@pytest.fixture(scope="module", autouse=True)
def slurm():
    Path("/etc/slurm/slurm.conf").write_text(CONFIG)
    Path("/etc/slurm/cgroup.conf").write_text("CgroupPlugin=cgroup/v2\n")
    Path("/etc/hosts").write_text("127.0.0.1 localhost guest\n")
    # Slurm's name lookups want an address that is not 127.0.0.1 to exist.
    sh("ip address replace 127.0.1.1/8 dev lo; systemctl start dbus munge slurmctld slurmd")
    soon(lambda: sh("sinfo -h -o %T", codes=(0, 1)) == "idle", 90, lambda: sh("journalctl -n 40 -u 'slurm*'"))
    yield
    sh("systemctl stop slurmd slurmctld")


def submit(run, last, limit):
    trainer = f"python {HERE}/stand_in.py {SAVES}/folders {run} {last} --pause 2 --saving 0.5"
    batch = f"sbatch --parsable --time={limit} -o {run}.out /srv/source/deploy/train.sbatch"
    return sh(f"cd; {batch} {run} {trainer}", AS_ALICE)


def field(job, name):
    return re.search(rf"\b{name}=(\S+)", sh(f"scontrol show job {job}"))[1]


def ends(job, run):
    def output():
        return sh(f"scontrol show job {job}; cat {run}.out; journalctl -n 20 -u 'slurm*'", codes=(0, 1))

    soon(lambda: field(job, "JobState") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"), 900, output)
    print(Path(f"{run}.out").read_text())
    return field(job, "JobState")


def test_a_job_goes_on_through_its_time_limit():
    """The script asks for SIGTERM five minutes before the limit, so each launch gets about one minute."""
    run = Path("/home/alice/slurm")
    job = submit(run, 32, limit=6)
    assert ends(job, run) == "COMPLETED" and int(field(job, "Restarts")) >= 1
    assert noted(run, "start") == [0, *noted(run, "stopped")] and noted(run, "finished") == [32]
    assert steps_in(run) == [30, 31, 32] and "problem" not in Path(f"{run}.out").read_text()


def test_a_job_that_is_cancelled_is_not_requeued():
    run = Path("/home/alice/cancelled")
    job = submit(run, 60, limit=60)
    soon(run.exists)
    sh(f"scancel {job}", AS_ALICE)
    assert (ends(job, run), field(job, "Restarts")) == ("CANCELLED", "0")
    assert noted(run, "stopped") == steps_in(run)[-1:]
