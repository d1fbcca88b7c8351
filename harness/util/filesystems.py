"""What kind of file system a path is on."""

import re
from pathlib import Path

import psutil

MEMORY_BACKED = {"tmpfs", "ramfs", "devtmpfs"}
_NETWORK = re.compile(
    r"nfs|cifs|smb|afp|9p|lustre|gpfs|beegfs|ceph|gluster|davfs|fuse\.(sshfs|rclone|s3fs|gcsfuse)"
)
# With these options, a lock holds only among the processes of one machine.
_OWN_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "noflock"}


def kind(path: Path) -> str:
    return _mount(path)[0]


def is_network(path: Path) -> bool:
    return bool(_NETWORK.match(kind(path))) or path.drive.startswith("\\\\")


def unshared_locks(path: Path) -> str | None:
    """Returns the mount option by which other machines would not see a lock here, if there is one."""
    if not is_network(path):
        return None
    _, options = _mount(path)
    return min(_OWN_LOCKS & set(options.split(",")), default=None)


def _mount(path: Path) -> tuple[str, str]:
    """Returns the type and the options of the file system that a path is on."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return (nearest.fstype, nearest.opts) if nearest else ("", "")
