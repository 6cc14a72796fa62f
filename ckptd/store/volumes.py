"""What the filesystem under a path is, and how full."""

import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from ckptd.model.files import DiskUsage

SETTLE_S = 30.0
# NFS may show a growing file's old size for a minute.
NETWORK_SETTLE_S = 90.0
_FSTAB = Path("/etc/fstab")
_NETWORK = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs", "fuse.", "9p", "virtiofs")
_OBJECT_STORES = ("s3fs", "gcsfuse", "rclone", "blobfuse", "goofys", "mountpoint-s3", "geesefs")
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "noflock", "nobrl"}


@dataclass(frozen=True)
class Mount:
    """A mounted filesystem."""

    point: Path
    kind: str = ""
    options: frozenset[str] = frozenset()
    source: str = ""

    @property
    def is_network(self) -> bool:
        return self.kind.startswith(_NETWORK)

    @property
    def settle(self) -> float:
        return NETWORK_SETTLE_S if self.is_network else SETTLE_S

    @property
    def why_locks_fail(self) -> str | None:
        """Why a lock here might let two hosts both own a run."""
        if self.kind.startswith("fuse") and any(
            name in f"{self.kind} {self.source}" for name in _OBJECT_STORES
        ):
            return f"{self.point} is an object store, where locks and renames cannot be trusted"
        if local := sorted(self.options & _LOCAL_LOCKS):
            return f"{self.point} is mounted with {local[0]}, so its locks do not reach other hosts"
        if self.kind == "lustre" and "flock" not in self.options:
            return f"{self.point} is mounted without flock, so its locks do not reach other hosts"
        return None


def mounts() -> list[Mount]:
    found = psutil.disk_partitions(all=True)
    return [Mount(Path(m.mountpoint), m.fstype, frozenset(m.opts.split(",")), m.device) for m in found]


def mount_point_in(paths: Iterable[Path]) -> str | None:
    """Return a mount point at or below one of `paths`."""
    # Every deletion calls this, and strings compare much faster than paths.
    starts = tuple(f"{path}/" for path in paths)
    points = (each.mountpoint for each in psutil.disk_partitions(all=True))
    return next((point for point in points if f"{point}/".startswith(starts)), None)


def mount_of(path: Path) -> Mount:
    """Return the mount that holds `path`. Of two at one point, the later covers the earlier."""
    above = [mount for mount in reversed(mounts()) if path.is_relative_to(mount.point)]
    return max(above, key=lambda mount: len(mount.point.parts), default=Mount(Path("/")))


def bytes_under(roots: list[Path]) -> int:
    """Return what a quota counts: every block under `roots`, once, whoever wrote it."""
    total, seen, waiting = 0, set(), [os.fspath(root) for root in roots]
    while waiting:
        path = waiting.pop()
        try:
            info = os.lstat(path)
            is_folder = stat.S_ISDIR(info.st_mode)
            if is_folder or info.st_nlink > 1:
                if (info.st_dev, info.st_ino) in seen:
                    continue
                seen.add((info.st_dev, info.st_ino))
            total += info.st_blocks * 512
            waiting += [f"{path}/{name}" for name in os.listdir(path)] if is_folder else []
        except OSError:
            continue
    return total


def disk_usage(path: Path, used_by_runs: int = 0) -> DiskUsage | None:
    """Return how full the filesystem is, or None if it does not answer."""
    try:
        info = os.statvfs(path)
    except OSError:
        return None
    free, total = info.f_bavail * info.f_frsize, info.f_blocks * info.f_frsize
    # Some FUSE filesystems report no size at all. That is not "full".
    return DiskUsage(free if total else 1 << 62, total, info.f_favail, info.f_files, used_by_runs)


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
