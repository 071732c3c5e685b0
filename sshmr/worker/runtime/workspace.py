"""A job's private folder on a host."""

import fcntl
import os
import re
import shutil
import stat
import time
from contextlib import ExitStack, suppress

from sshmr.worker.errors import Refusal, os_errors_as

EXPIRY_SECONDS = 7 * 24 * 3600
_JOB_FOLDER = re.compile(r"sshmr-\d{8}-[a-z0-9]+-\d+")
_LASTING_FOLDERS = ("uploads", "tasks", "out", "outbox", "inbox", "shards", "peers")


def claim_private_folder(path: str) -> None:
    """Makes the folder, or checks that nobody else planted the one that is there."""
    with suppress(FileExistsError):
        os.mkdir(path, 0o700)
    status = os.lstat(path)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise Refusal(
            "the work folder is not private to this user",
            folder=path,
            next="remove it, or set another work_dir in the inventory",
        )


def make_folders(base: str, relative: str) -> str:
    """Makes folders under `base`, but never `base`: a wiped one would come back open to others."""
    folder = base
    for name in filter(None, relative.split(os.sep)):
        try:
            os.mkdir(folder := os.path.join(folder, name))
        except FileExistsError:
            if not os.path.isdir(folder):
                raise
    return folder


def is_noexec(folder: str) -> bool:
    return bool(os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0))


def remove_tree(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        # A task may have left folders that it cannot itself write to.
        for parent, folders, _ in os.walk(path):
            for folder in (os.path.join(parent, name) for name in folders):
                if not os.path.islink(folder):
                    os.chmod(folder, 0o700)
        shutil.rmtree(path)


class Workspace:
    def __init__(self, work_dir: str, name: str) -> None:
        self.work_dir = os.path.abspath(os.path.expanduser(work_dir))
        self.root = os.path.join(self.work_dir, name)
        self._claim: str | None = None
        self._lock: int | None = None

    def path(self, *names: str) -> str:
        return os.path.join(self.root, *names)

    def open(self) -> str:
        """Makes or takes over the folder. Returns a token that changes when it is made anew."""
        fix = "set work_dir in the inventory to a folder that you can write to"
        with os_errors_as(Refusal, f"cannot make a work folder in {self.work_dir}", next=fix):
            os.makedirs(self.work_dir, 0o700, exist_ok=True)
            self._remove_remnant()
            claim_private_folder(self.root)
            for name in ("files", *_LASTING_FOLDERS):
                make_folders(self.root, name)
            with suppress(FileExistsError):
                os.symlink(os.urandom(8).hex(), self.path("disk"))  # atomic, and needs no block
            os.utime(self.root)
            # This tells an earlier worker, whose connection was cut without its knowing, to go.
            with suppress(FileNotFoundError):
                os.unlink(self.path("worker"))
            with suppress(OSError):  # a full disk must not keep `sshmr clean` out
                os.symlink(claim := os.urandom(8).hex(), self.path("worker"))
                self._claim = claim
            # Held until the job leaves the host, so that a long job does not expire.
            with suppress(OSError):
                self._lock = os.open(self.root, os.O_RDONLY)
                fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return os.readlink(self.path("disk"))

    def _remove_remnant(self) -> None:
        """Removes a wiped folder that a task's `mkdir -p` brought back, open to others."""
        with suppress(FileNotFoundError):
            status = os.lstat(self.root)
            ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
            if ours and status.st_mode & 0o077 and os.listdir(self.root) == ["tasks"]:
                remove_tree(self.root)

    def renew(self) -> bool:
        """Puts off the folder's expiry. False if it is wiped, or another worker took over."""
        with suppress(OSError):
            os.utime(self.root)
        with suppress(OSError):
            is_mine = not self._claim or os.readlink(self.path("worker")) == self._claim
            return is_mine and all(os.path.isdir(self.path(name)) for name in _LASTING_FOLDERS)
        return False

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)

    def remove(self) -> None:
        remove_tree(self.root)

    def remove_expired(self) -> None:
        """Removes what this user's abandoned jobs left beside this folder."""
        with suppress(PermissionError):
            for name in filter(_JOB_FOLDER.fullmatch, os.listdir(self.work_dir)):
                _remove_if_abandoned(os.path.join(self.work_dir, name))


def _remove_if_abandoned(path: str) -> None:
    with suppress(OSError), ExitStack() as stack:
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        stack.callback(os.close, folder)
        status = os.fstat(folder)
        if status.st_uid == os.getuid() and time.time() - status.st_mtime > EXPIRY_SECONDS:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove_tree(path)
