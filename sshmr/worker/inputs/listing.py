"""Plans the input: finds each file once, and records what must not change."""

from __future__ import annotations

import functools
import itertools
import os
import re
import stat
import time
from contextlib import closing, suppress
from typing import Callable, Container, Iterable

from sshmr.worker.inputs import archives, limits
from sshmr.worker.inputs.model import InputFile, InputFormat, Listing, PagedList
from sshmr.worker.inputs.patterns import Search, reason_of
from sshmr.worker.inputs.planned import OpenFile, digest_of
from sshmr.worker.inputs.reader import Format, format_for
from sshmr.worker.runtime.machine import read_text

LIVE_SECONDS = 300  # a writer with a buffer may pause within a line until it has more to say
SETTLING_SECONDS = 5
COARSE_CLOCK_SECONDS = 2  # by which a file system may round the time of a change
QUIET_SECONDS = 2  # time enough to flush the copy to disk
_NUMBERED = re.compile(r"[-._](?=[-._\d]+\Z)")  # where .1 or -2026-03-01 may start
_ROTATING = "it was being rotated, copied or replaced all the time that its folder was listed"
_NETWORK_TYPES = re.compile(
    r"nfs4?|cifs|smb3|smbfs|ceph|lustre|gpfs|beegfs|panfs|wekafs|afs|9p|virtiofs|vboxsf|gfs2|ocfs2"
    r"|fuse(\.(?!fuse-overlayfs|mergerfs|bindfs|lxcfs).+)?"
)


def list_files(
    patterns: Iterable[str],
    base: str,
    input_format: InputFormat,
    modified_since: float | None = None,
    search: Callable[[str, str], Search] = Search,
    paged: bool = False,
) -> Listing:
    """Finds the files that `patterns` name, relative ones under `base`.

    Files last changed before `modified_since`, in seconds since 1970, are counted but not opened.
    A `paged` listing has all but its last files in compressed pages.

    A rotation meanwhile would hide a file or show it twice, so a listing counts only if a second
    look finds the same files by the same names.
    """
    patterns, deadline = list(patterns), time.monotonic() + SETTLING_SECONDS
    file_format, before = format_for(input_format), None
    if (since := input_format.get("since")) is not None:
        modified_since = max(modified_since or 0, since - COARSE_CLOCK_SECONDS)
    for tries in itertools.count(1):
        searches = {pattern: search(pattern, base) for pattern in patterns}
        listing, inodes = _list_once(searches, file_format, modified_since, paged)
        after = {path: _inode_of(path) for each in patterns for path in search(each, base).paths}
        moved = {path for path, _ in inodes.items() ^ after.items()}
        if before is not None and before.items() <= inodes.items() <= after.items():
            moved.clear()  # new files keep arriving, but none has changed its name
        is_settled = not moved and all(x["reason"] != _ROTATING for x in listing["unreadable"])
        if is_settled or (tries > 2 and time.monotonic() > deadline):
            break
        before = after
        time.sleep(0.02)
    listing["unreadable"] += [{"path": path, "reason": _ROTATING} for path in sorted(moved)]
    return listing


def _list_once(
    searches: dict[str, Search], file_format: Format, modified_since: float | None, paged: bool
) -> tuple[Listing, dict[str, int | None]]:
    """Returns a listing, and the inode that each path had."""
    paths = {path for found in searches.values() for path in found.paths}
    reasons = {x["path"]: x["reason"] for found in searches.values() for x in found.unreadable}

    identities = Identities()
    real_folder = functools.lru_cache(maxsize=None)(os.path.realpath)
    files = PagedList()
    seen: set[object] = set()
    older = set()
    inodes: dict[str, int | None] = dict.fromkeys(paths)
    links = set(filter(os.path.islink, paths))
    own_names = set(map(_inode_of, paths - links)) if links else set()
    for path in sorted(paths):
        folder, name = os.path.split(path)
        real = os.path.realpath(path) if path in links else os.path.join(real_folder(folder), name)
        try:
            status = os.stat(path)
            inodes[path] = inode = status.st_dev << 64 | status.st_ino
            if path in links and inode in own_names:
                continue  # a file goes by its own name if that is here
            _require_regular(status)  # merely opening a device or a pipe can have effects
            if modified_since is not None and status.st_mtime < modified_since:
                older.add(inode)
                continue
            file = _describe(path, real, identities, file_format)
            if _is_unfinished_copy(file, paths):
                raise OSError(_ROTATING)
        except OSError as error:
            reasons[path] = reason_of(error, path)
            continue
        # A file that grows on a network mount changes its identity, and two mounts are two devices.
        names = {file["identity"], status.st_dev << 64 | file["inode"]}
        if seen.isdisjoint(names):
            files.append(file)
        seen.update(names)
    return {
        "pages": files.pages if paged else [],
        "files": files.rest if paged else list(files),
        "unreadable": [{"path": path, "reason": reasons[path]} for path in sorted(reasons)],
        "unmatched": [p for p, found in searches.items() if not (found.paths or found.unreadable)],
        "missing": {pattern: found.missing for pattern, found in searches.items() if found.missing},
        "older": len(older),
    }, inodes


def _inode_of(path: str) -> int | None:
    with suppress(OSError):  # the listing reports it
        status = os.stat(path)
        return status.st_dev << 64 | status.st_ino
    return None


def _describe(path: str, real_path: str, identities: Identities, file_format: Format) -> InputFile:
    with closing(OpenFile(path, 0)) as handle:
        status = handle.status()
        _require_regular(status)
        handle.size = status.st_size
        head = handle.at(0, limits.HEAD_BYTES)
        if len(head) != min(status.st_size, limits.HEAD_BYTES):
            # Either it is being written, or it is made up on demand, as in /proc.
            if handle.status().st_size == status.st_size:
                raise OSError("its size does not match its content; copy it to a plain file")
            head = head[: status.st_size]
        ends = digest_of(head if len(head) == status.st_size else handle.ends())
        compression = archives.recognise(head, path) if file_format.unpacks else None
        is_splittable = compression is None and file_format.is_splittable(head)
        skipped = file_format.skippable_bytes(handle) if is_splittable else 0
    file: InputFile = {
        "path": path,
        "real_path": real_path,
        "size": status.st_size,
        "mtime_ns": status.st_mtime_ns,
        "ctime_ns": status.st_ctime_ns,
        "inode": status.st_ino,
        "identity": identities.of(real_path, status),
        "ends": ends,
        "splittable": is_splittable,
        "compressed": compression is not None,
        "compression": compression,
        "live": compression is None and time.time() - status.st_mtime < LIVE_SECONDS,
    }
    return {**file, "skipped": skipped} if skipped else file


def _require_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        kinds = {stat.S_IFIFO: "a pipe", stat.S_IFSOCK: "a socket", stat.S_IFDIR: "a folder"}
        raise OSError(f"{kinds.get(stat.S_IFMT(status.st_mode), 'a device')}, not a regular file")


def _is_unfinished_copy(file: InputFile, paths: Container[str]) -> bool:
    """Whether logrotate has just made this copy of a log that still holds the same lines.

    It compresses `log.1` to `log.1.gz` and then removes it. With `copytruncate`, it copies `log` to
    `log.1` and then empties it. A pair that stays as it is for a while is two files.
    """
    if abs(time.time() - file["ctime_ns"] / 1e9) > QUIET_SECONDS or not file["size"]:
        return False
    stem, _, suffix = file["path"].rpartition(".")
    if suffix in ("gz", "bz2", "xz", "zst"):
        return stem in paths
    for mark in _NUMBERED.finditer(file["path"]):
        if (log := file["path"][: mark.start()]) in paths:
            with suppress(OSError), closing(OpenFile(log, file["size"])) as original:
                return digest_of(original.ends()) == file["ends"]
    return False


class Identities:
    """Names a file so that two hosts can tell whether they see the very same one.

    A kernel's boot id, a device and an inode name a local file. Containers on one kernel share the
    boot id. Their own file systems are different devices and a shared volume is one device, so
    neither the host's name nor the path may take part.
    """

    def __init__(self, proc: str = "/proc") -> None:
        self._kernel = read_text(f"{proc}/sys/kernel/random/boot_id").strip() or os.uname().nodename
        self._mounts = _network_mounts(read_text(f"{proc}/self/mountinfo"))

    def of(self, real_path: str, status: os.stat_result) -> str:
        for device, point, on_server in self._mounts:
            if device == status.st_dev and f"{real_path}/".startswith(f"{point}/"):
                # Each client numbers the device, names the server and places the mount itself.
                path = on_server + real_path[len(point) :]
                return f"network:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{path}"
        return f"{self._kernel}:{status.st_dev}:{status.st_ino}"


def _network_mounts(mountinfo: str) -> list[tuple[int, str, str]]:
    """Returns each one's device, mount point and path on its server, innermost first."""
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
        mounts.append((os.makedev(*map(int, device.split(":"))), point.rstrip("/"), on_server))
    return sorted(mounts, key=lambda mount: -len(mount[1]))


def _unquote(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def path_on_server(identity: str) -> str | None:
    """Returns the path that a file has on its server, or None if it is on no network mount."""
    return identity.split(":", 4)[4] if identity.startswith("network:") else None
