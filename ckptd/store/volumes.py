"""What the filesystem under a path is, and how full."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec import Struct

from ckptd.model.files import Candidate, DiskUsage
from ckptd.store.quotas import quotas_of

SETTLE_S = 30.0
# NFS may show a growing file's old size for a minute.
NETWORK_SETTLE_S = 90.0
_FSTAB = Path("/etc/fstab")
_NETWORK = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs", "fuse.", "9p", "virtiofs")
_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay", "apfs")
_BEEGFS_CLIENTS = Path("/proc/fs/beegfs")
_OBJECT_STORES = ("s3fs", "gcsfuse", "rclone", "blobfuse", "goofys", "mountpoint-s3", "geesefs")
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "noflock", "nobrl"}


class Mount(Struct, frozen=True):
    """A mounted filesystem."""

    point: Path
    kind: str = ""
    options: frozenset[str] = frozenset()
    source: str = ""

    @property
    def is_network(self) -> bool:
        return self.kind.startswith(_NETWORK) or self.kind == "fuse"

    @property
    def is_local(self) -> bool:
        """Whether no other host can write here. An unknown kind is neither this nor a network's."""
        return self.kind in _LOCAL

    @property
    def is_object_store(self) -> bool:
        names = f"{self.kind} {self.source}"
        return self.kind.startswith("fuse") and any(name in names for name in _OBJECT_STORES)

    @property
    def settle(self) -> float:
        return NETWORK_SETTLE_S if self.is_network else SETTLE_S

    @property
    def why_locks_fail(self) -> str | None:
        """Why a lock here might let two hosts both own a run."""
        if self.is_object_store:
            return f"{self.point} is an object store, where locks and renames cannot be trusted"
        if local := sorted(self.options & _LOCAL_LOCKS):
            return f"{self.point} is mounted with {local[0]}, so its locks do not reach other hosts"
        if self.kind == "lustre" and "flock" not in self.options:
            return f"{self.point} is mounted without flock, so its locks do not reach other hosts"
        if self.kind == "beegfs" and not _beegfs_has_global_locks():
            return f"{self.point} lacks tuneUseGlobalFileLocks, so its locks do not reach other hosts"
        return None


_BY_DEVICE: dict[int, Mount] = {}


def _beegfs_has_global_locks() -> bool:
    """Whether every BeeGFS client on this host has them. They are off by default."""
    try:
        configs = [path.read_text() for path in _BEEGFS_CLIENTS.glob("*/config")]
    except OSError:
        return False
    return bool(configs) and all(
        re.search(r"tuneUseGlobalFileLocks *= *(1|true)", config) for config in configs
    )


def mounts() -> list[Mount]:
    found = psutil.disk_partitions(all=True)
    return [Mount(Path(m.mountpoint), m.fstype, frozenset(m.opts.split(",")), m.device) for m in found]


def mount_point_in(paths: Iterable[Path]) -> str | None:
    """Return a mount point at or below one of `paths`."""
    # Every deletion calls this, and strings compare much faster than paths.
    starts = tuple(f"{path}/" for path in paths)
    points = (partition.mountpoint for partition in psutil.disk_partitions(all=True))
    return next((point for point in points if f"{point}/".startswith(starts)), None)


def mount_of(path: Path) -> Mount:
    """Return the mount that holds `path`. Of two at one point, the later covers the earlier."""
    above = [mount for mount in reversed(mounts()) if path.is_relative_to(mount.point)]
    return max(above, key=lambda mount: len(mount.point.parts), default=Mount(Path("/")))


def filesystem_of(path: Path) -> Mount:
    """Return `mount_of` an existing path, without reading the table of mounts for each lock and deletion."""
    device = os.stat(path).st_dev
    if device not in _BY_DEVICE:
        _BY_DEVICE[device] = mount_of(path)
    return _BY_DEVICE[device]


def revalidate(candidates: Sequence[Candidate]) -> bool:
    """Make an NFS client forget the sizes and names that it has cached of these. Return False elsewhere.

    It trusts them for up to a minute, but asks the server whenever a file or folder is opened.
    """
    try:
        if not candidates or not filesystem_of(candidates[0].run).kind.startswith("nfs"):
            return False
    except OSError:
        return False
    for candidate in candidates:
        for path in (candidate.run, *(candidate.run / member.name for member in candidate.members)):
            with suppress(OSError):
                os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    return True


def disk_usage(path: Path, used_by_runs: int = 0, soft_limits: bool = True) -> DiskUsage | None:
    """Return how full the filesystem is, within the user's quotas, or None if it does not answer.

    A soft limit may be passed only for some days, so it counts unless the room is needed for a moment.
    """
    try:
        info, mount = os.statvfs(path), filesystem_of(path)
    except OSError:
        return None
    free, total = info.f_bavail * info.f_frsize, info.f_blocks * info.f_frsize
    # Some FUSE filesystems report no size at all. That is not "full".
    usage = DiskUsage(free if total else 1 << 62, total, info.f_favail, info.f_files, used_by_runs)
    if not mount.is_local:
        return usage
    for quota in quotas_of(path, mount.source):
        if limit := quota.byte_limit(soft_limits):
            left = max(0, limit - quota.used_bytes)
            usage = usage._replace(free=min(usage.free, left), total=min(usage.total, limit))
        if (limit := quota.inode_limit(soft_limits)) and usage.total_inodes:
            left = max(0, limit - quota.used_inodes)
            usage = usage._replace(
                free_inodes=min(usage.free_inodes, left), total_inodes=min(usage.total_inodes, limit)
            )
    return usage


def absent_mount_above(path: Path) -> Path | None:
    """Return a mount point at or above `path` that the system's table lists and that is not mounted."""
    try:
        rows = [line.split() for line in _FSTAB.read_text(errors="surrogateescape").splitlines()]
    except OSError:
        return None
    listed = (row[1].replace("\\040", " ") for row in rows if len(row) > 2 and not row[0].startswith("#"))
    points = {Path(os.path.realpath(point)) for point in listed if point.startswith("/") and point != "/"}
    absent = points - {mount.point for mount in mounts()}
    return next((point for point in absent if Path(os.path.realpath(path)).is_relative_to(point)), None)
