"""User quotas on ext4, and reflinks on XFS."""

import json
import shutil
from pathlib import Path

from guest import AS_ALICE, SAVES, give, sh, steps_in


def new_disk(name, make):
    sh(f"truncate -s 400M /{name}.img; {make} /{name}.img; mkdir /{name}")
    sh(f"mount -o loop{',usrquota' if name == 'quota' else ''} /{name}.img /{name}; chown alice: /{name}")
    return Path(f"/{name}")


def test_min_free_respects_a_quota_even_in_the_units_sandbox():
    run = new_disk("quota", "mkfs.ext4 -q -O quota") / "run"
    sh("setquota -u alice 0 20480 0 0 /quota")
    give(run, *range(1, 9))  # of 2 MiB each
    Path("/etc/ckptd").mkdir(exist_ok=True)
    config = f"watch: {run}\nsettle: 0\nexport: none\nkeep: {{latest: 1}}\ndisk: {{min_free: 9MiB}}\n"
    Path("/etc/ckptd/alice.yaml").write_text(config)
    sh("systemctl start ckptd-once@alice.service")
    # 9 MiB and the next save must fit into what is left of 20 MiB.
    assert steps_in(run) == [5, 6, 7, 8] and shutil.disk_usage(run).free > 300e6


def test_a_quota_that_is_used_up_is_no_obstacle_to_making_room():
    run = Path("/quota/full")
    sh("rm -r /quota/run")
    give(run, *range(1, 10))
    assert "quota exceeded" in sh(f"cp {SAVES}/files/step_10.pt {run} 2>&1", AS_ALICE, codes=(1,))
    sh(f"ckptd run {run} --once --settle 0 --keep-latest 1 --min-free 5MiB --set export=none", AS_ALICE)
    assert 9 in steps_in(run) and len(steps_in(run)) < 8
    assert sh(f"ckptd resume {run}", AS_ALICE) == f"{run}/step_9.pt"


def test_a_guard_copy_on_xfs_is_a_reflink_and_outlasts_an_overwrite_in_place():
    run = new_disk("xfs", "mkfs.xfs -q -m reflink=1") / "run"
    sh(f"mkdir {run}; cp {SAVES}/large/step_1.pt {run}/last.pt; sync", AS_ALICE)
    free = shutil.disk_usage(run).free
    sh(f"ckptd run {run} --once --settle 0 --set guard=true --set export=none; sync", AS_ALICE)
    assert free - shutil.disk_usage(run).free < (run / "last.pt").stat().st_size / 10
    sh(f"dd if=/dev/zero of={run}/last.pt bs=1M seek=3 count=1 conv=notrunc", AS_ALICE)
    point = Path(sh(f"ckptd resume {run}", AS_ALICE))
    assert point != run / "last.pt" and point.read_bytes() == (SAVES / "large/step_1.pt").read_bytes()


def test_pruning_stops_where_reflinks_keep_the_space():
    run = Path("/xfs/shared")
    give(run, 1, 2, 3, kind="large")
    sh("cp -r --reflink=always /xfs/shared /xfs/backup; sync")
    flags = "--once --settle 0 --keep-latest 1 --min-free 390MiB --set export=none --status-file /xfs/status"
    sh(f"ckptd run {run} {flags}", AS_ALICE, codes=(5,))
    assert [problem["code"] for problem in json.loads(Path("/xfs/status").read_text())["problems"]] == [
        "space-not-returned"
    ]
    assert steps_in(run) == [2, 3]
