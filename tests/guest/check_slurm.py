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


def trainer(run, last, flags=""):
    return f"python {HERE}/stand_in.py {SAVES}/folders {run} {last} --pause 2 --saving 0.5 {flags}"


def sbatch(run, arguments):
    return sh(f"cd; sbatch --parsable -o {run}.out {arguments}", AS_ALICE)


def submit(run, last, limit, flags=""):
    return sbatch(run, f"--time={limit} /srv/source/deploy/train.sbatch {run} {trainer(run, last, flags)}")


def field(job, name):
    return re.search(rf"\b{name}=(\S+)", sh(f"scontrol show job {job}"))[1]


def ends(job, run):
    def output():
        return sh(f"scontrol show job {job}; cat {run}.out; journalctl -n 20 -u 'slurm*'", codes=(0, 1))

    soon(lambda: field(job, "JobState") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"), 900, output)
    print(Path(f"{run}.out").read_text())
    return field(job, "JobState")


def test_a_job_goes_on_through_its_time_limit():
    """The script asks for SIGTERM five minutes before the limit, and the first launch waits for that."""
    run = Path("/home/alice/slurm")
    job = submit(run, 32, limit=60, flags="--fault wait@20")
    soon(Path(f"{run}.wait-20").exists, 600, lambda: sh(f"cat {run}.out", codes=(0, 1)))
    # The limit is moved, so that the signal comes at a known step. One that came between the trainer's last
    # step and its exit would rightly requeue the job once more.
    minutes = int(field(job, "RunTime").split(":")[1])
    sh(f"scontrol update job={job} TimeLimit={minutes + 6}")
    soon(lambda: noted(run, "stopped"), explain=Path(f"{run}.out").read_text)
    sh(f"scontrol update job={job} TimeLimit=60")
    assert (ends(job, run), field(job, "Restarts")) == ("COMPLETED", "1")
    assert [noted(run, event) for event in ("start", "stopped", "finished")] == [[0, 20], [20], [32]]
    assert steps_in(run) == [30, 31, 32] and "problem" not in Path(f"{run}.out").read_text()


def test_a_job_that_is_cancelled_is_not_requeued():
    run = Path("/home/alice/cancelled")
    job = submit(run, 60, limit=60)
    soon(run.exists)
    sh(f"scancel {job}", AS_ALICE)
    assert (ends(job, run), field(job, "Restarts")) == ("CANCELLED", "0")
    assert noted(run, "stopped") == steps_in(run)[-1:]


def test_one_task_of_an_array_requeues_only_itself():
    """The last task has the array's own job id."""
    run = Path("/home/alice/array")
    own = f"{run}$SLURM_ARRAY_TASK_ID"
    script = f"bash /srv/source/deploy/train.sbatch {own} {trainer(own, 3, '--fault wait@2')}"
    Path(f"{run}0.wait-2").touch()  # the first task runs straight through
    job = sbatch(run, f"--array=0-2 --requeue --open-mode=append --time=60 --wrap '{script}'")
    soon(lambda: all(Path(f"{run}{task}.wait-2").exists() for task in (1, 2)))
    assert (field(f"{job}_0", "JobState"), field(f"{job}_2", "JobId")) == ("COMPLETED", job)
    sh(f"scancel --signal=TERM {job}_2.0", AS_ALICE)
    assert ends(f"{job}_2", run) == "COMPLETED"
    assert [field(f"{job}_{task}", "Restarts") for task in (0, 1, 2)] == ["0", "0", "1"]
    assert [noted(f"{run}{task}", "start") for task in (0, 1, 2)] == [[0], [0], [0, 2]]
    assert (field(f"{job}_1", "JobState"), noted(f"{run}1", "stopped")) == ("RUNNING", [])
    sh(f"scancel {job}_1", AS_ALICE)
    ends(f"{job}_1", run)


@pytest.mark.parametrize("launcher", ["srun", "script"])
def test_exec_around_srun_lets_the_trainer_save(launcher):
    """In an array, where the signal must not reach the other task."""
    run = Path(f"/home/alice/around-{launcher}")
    own = f"{run}$SLURM_ARRAY_TASK_ID"
    command = f"srun {trainer(own, 9, '--fault wait@2')}"
    if launcher == "script":
        command = f'bash -c "{command}; true"'
    job = sbatch(run, f"--array=0-1 --open-mode=append --time=60 --wrap 'exec ckptd exec {own} -- {command}'")
    soon(lambda: all(Path(f"{run}{task}.wait-2").exists() for task in (0, 1)))
    for task in (1, 0):
        assert (field(f"{job}_{task}", "JobState"), steps_in(f"{run}{task}")) == ("RUNNING", [1])
        sh(f"scancel --batch --signal=TERM {job}_{task}", AS_ALICE)
        assert (ends(f"{job}_{task}", run), field(f"{job}_{task}", "ExitCode")) == ("FAILED", "143:0")
        assert (noted(f"{run}{task}", "stopped"), noted(f"{run}{task}", "signals")) == ([2], [1])
        sh(f"diff -r {SAVES}/folders/step_2 {run}{task}/step_2")
