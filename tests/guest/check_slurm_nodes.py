"""deploy/train-nodes.sbatch, unchanged, on two slurmd. Each sees a folder of its own as /scratch."""

import re
import subprocess
from pathlib import Path

import pytest
from check_slurm import CONFIG, ends, field, sbatch, trainer
from guest import AS_ALICE, SAVES, noted, sh, soon, steps_in

NODES = {"one": 17001, "two": 17002}  # with their ports


@pytest.fixture(scope="module", autouse=True)
def slurm():
    config = re.sub(r"(NodeName|PartitionName)=.*\n", "", CONFIG).replace("/cgroup", "/linuxproc")
    config = config.replace("slurm/slurmd\n", "slurm/slurmd-%n\n").replace("slurmd.pid", "slurmd-%n.pid")
    for name, port in NODES.items():
        config += f"NodeName={name} NodeHostname=guest NodeAddr=127.0.0.1 Port={port} CPUs=2\n"
    Path("/etc/slurm/slurm.conf").write_text(f"{config}PartitionName=all Nodes=one,two Default=YES\n")
    Path("/etc/slurm/cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which nothing here then uses
    Path("/etc/hosts").write_text("127.0.0.1 localhost guest\n")
    sh("ip address replace 127.0.1.1/8 dev lo; rm -rf /var/lib/slurm/slurmctld/*; mkdir -p /scratch")
    sh("systemctl start dbus munge slurmctld")
    daemons = []
    for name in NODES:
        sh(f"install -d -o alice /disks/{name}; install -d /var/lib/slurm/slurmd-{name}")
        command = f"mount --bind /disks/{name} /scratch; exec slurmd -D -N {name}"
        daemons.append(subprocess.Popen(["unshare", "--mount", "sh", "-ec", command]))
    soon(
        lambda: sh("sinfo -h -o '%T %D'", codes=(0, 1)) == "idle 2",
        90,
        lambda: sh("journalctl -n 40 -u 'slurm*'"),
    )
    yield
    for daemon in daemons:
        daemon.terminate()
    sh("systemctl stop slurmctld; rm -rf /var/lib/slurm/slurmctld/*")


def test_a_job_on_two_nodes_goes_on_after_a_requeue_in_which_one_loses_its_disk():
    name, mirror, runs = "/home/alice/nodes", "/home/alice/mirror", [Path(f"/disks/{n}/gpt") for n in NODES]
    sh(f"mkdir {mirror}", AS_ALICE)
    command = trainer("/scratch/gpt", 8, "--fault wait@5 --pause 6 --share")
    job = sbatch(
        name, f"--nodes=2 --time=60 /srv/source/deploy/train-nodes.sbatch /scratch/gpt {mirror} {command}"
    )
    output = Path(f"{name}.out")
    soon(
        lambda: all(Path(f"{run}.wait-5").exists() for run in runs),
        240,
        lambda: sh(f"cat {output}", codes=(0, 1)),
    )
    minutes = int(field(job, "RunTime").split(":")[1])
    sh(f"scontrol update job={job} TimeLimit={minutes + 6}")
    soon(lambda: all(noted(run, "stopped") for run in runs), explain=output.read_text)
    sh(f"scontrol update job={job} TimeLimit=60")
    soon(lambda: field(job, "JobState") == "PENDING", explain=output.read_text)
    sh(f"rm -r {runs[1]}")
    assert (ends(job, name), field(job, "Restarts")) == ("COMPLETED", "1")
    for run in runs:
        assert [noted(run, event) for event in ("start", "stopped", "finished")] == [[0, 5], [5], [8]]
        assert steps_in(run) == [7, 8]
    first, second = ({path.name for path in (run / "step_8").iterdir()} for run in runs)
    assert first and second and first.isdisjoint(second)
    sh(f"cd; ckptd restore {mirror} laptop; diff -r {SAVES}/folders/step_8 laptop/step_8", AS_ALICE)
