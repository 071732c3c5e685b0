"""Names a file so that two hosts can tell whether they see the very same one."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from sshmr.worker.runtime.machine import read_text

_NETWORK_TYPES = re.compile(
    r"nfs4?|cifs|smb3|smbfs|ceph|lustre|gpfs|beegfs|panfs|wekafs|afs|9p|virtiofs|vboxsf|gfs2|ocfs2"
    r"|fuse(\.(?!fuse-overlayfs|mergerfs|bindfs|lxcfs).+)?"
)


class _Mount(NamedTuple):
    device: int
    point: str
    path_on_server: str


class Identities:
    """A kernel's boot id, a device and an inode name a local file.

    Containers on one kernel share the boot id. Their own file systems are different devices and a
    shared volume is one device, so neither the host's name nor the path may take part.
    """

    def __init__(self, proc: str = "/proc") -> None:
        self._kernel = read_text(f"{proc}/sys/kernel/random/boot_id").strip() or os.uname().nodename
        self._mounts = _network_mounts(read_text(f"{proc}/self/mountinfo"))

    def of(self, real_path: str, status: os.stat_result) -> str:
        for mount in self._mounts:
            if mount.device == status.st_dev and f"{real_path}/".startswith(f"{mount.point}/"):
                # Each client numbers the device, names the server and places the mount itself.
                path = mount.path_on_server + real_path[len(mount.point) :]
                return f"network:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{path}"
        return f"{self._kernel}:{status.st_dev}:{status.st_ino}"


def _network_mounts(mountinfo: str) -> list[_Mount]:
    mounts = []
    for line in mountinfo.split("\n"):
        before, _, after = line.partition(" - ")
        kind, _, source_and_options = after.partition(" ")
        if not _NETWORK_TYPES.fullmatch(kind):
            continue
        device, root, point = map(_unquote, before.split(" ")[2:5])
        _, colon, exported = _unquote(source_and_options.split(" ")[0]).rpartition(":")
        on_server = (exported.rstrip("/") if colon else "") + root.rstrip("/")
        if kind.startswith("fuse"):
            on_server = f"fuse{on_server}"  # its inode numbers may be made up
        major, minor = device.split(":")
        mounts.append(_Mount(os.makedev(int(major), int(minor)), point.rstrip("/"), on_server))
    return sorted(mounts, key=lambda mount: -len(mount.point))


def _unquote(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def path_on_server(identity: str) -> str | None:
    """Returns the path that a file has on its server, or None if it is on no network mount."""
    return identity.split(":", 4)[4] if identity.startswith("network:") else None
