"""Filesystems that cannot be had here, simulated on a local one. tests/guest has real NFS and quotas."""

import errno
import fcntl
import os
import shutil
import stat
import subprocess
import sys

import pytest
from support.driving import cli, codes, tend
from support.saves import steps_in, write_run

from ckptd.store import volumes
from ckptd.store.locks import Lock, signature_in
from ckptd.verify import page_cache


@pytest.fixture
def mount_as(monkeypatch, tmp_path):
    def mount(kind, source=""):
        monkeypatch.setattr(volumes, "mounts", lambda: [volumes.Mount(tmp_path, kind, source=source)])

    return mount


def test_on_gpfs_a_lock_is_one_that_other_nodes_see(tmp_path, mount_as):
    def other_node_gets_it():
        script = f"import fcntl; fcntl.lockf(open('{tmp_path}/lock', 'r+'), {fcntl.LOCK_EX | fcntl.LOCK_NB})"
        return subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0

    mount_as("gpfs")
    with Lock(tmp_path / "lock"):
        signature_in(tmp_path / "lock")
        assert not other_node_gets_it()
    assert other_node_gets_it()


@pytest.mark.parametrize(("setting", "left"), [("0", [1, 2]), ("1", [2]), (None, [1, 2])])
def test_beegfs_is_pruned_only_with_global_locks(run, tmp_path, monkeypatch, mount_as, setting, left):
    mount_as("beegfs")
    monkeypatch.setattr(volumes, "_BEEGFS_CLIENTS", tmp_path / "proc")
    if setting:
        (tmp_path / "proc/client").mkdir(parents=True)
        (tmp_path / "proc/client/config").write_text(f"tuneUseGlobalFileLocks = {setting}\n")
    report = tend(write_run(run, "1 2"), latest=1)
    assert (steps_in(run), "locks-unreliable" in codes(report)) == (left, len(left) == 2)


@pytest.mark.parametrize(("kind", "settle"), [("fuse", 90), ("fuse.s3fs", 90), ("fuseblk", 30)])
def test_any_fuse_mount_without_a_device_settles_as_a_network_does(tmp_path, kind, settle):
    assert volumes.Mount(tmp_path, kind).settle == settle


def test_an_object_store_that_renames_by_copying_is_pruned(run, monkeypatch, mount_as):
    def rename(source, target, src_dir_fd=None, dst_dir_fd=None):
        source, target = (
            os.path.join(f"/proc/self/fd/{fd}" if fd else "", name)
            for fd, name in ((src_dir_fd, source), (dst_dir_fd, target))
        )
        shutil.copyfile(source, target)
        os.unlink(source)

    write_run(run, "1 2 3")
    mount_as("fuse", "blobfuse2")
    monkeypatch.setattr(os, "rename", rename)
    assert not codes(tend(run, latest=1, owner=True)) and steps_in(run) == [3]


def test_a_mount_that_cannot_sync_a_folder_works(run, tmp_path, monkeypatch):
    def fsync(fd):
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    assert not codes(tend(write_run(run, "1 2"), latest=1)) and steps_in(run) == [2]
    assert cli("export", run, "-o", tmp_path / "out").code == 0


def test_nothing_leaves_the_page_cache_where_a_sandbox_hides_it(run, monkeypatch):
    file = write_run(run, "1") / "step_1.pt"
    monkeypatch.setattr(page_cache._LIBC, "mincore", lambda *_: -1)
    assert page_cache._uncached(file, file.stat().st_size) == []
