"""Lets the job's key into this host's inbox, by one line in authorized_keys, and out again.

The line goes first in the file, so the rest needs no final newline and is never touched.
"""

from __future__ import annotations

import fcntl
import glob
import os
import re
import shutil
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator

from sshmr.worker.errors import Failure, os_errors_as
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.scp import KEY_SUFFIX

STALE_SECONDS = 2 * 24 * 3600  # past its expiry in every time zone
_GATE = "peers/admitting"
_LOCK = ".sshmr-lock"  # in the home, since ~/.ssh may come and go
# Hosts that share a home share the line, and sshd reads only the first line of a key. So the
# command cannot name one inbox. It enters the folder asked for, and then checks that this is a
# folder of this job which still admits the key. That also stops connections that are already
# open. It has no backslash, `!` or inner single quote, which tcsh and fish would misread.
_FORCED_COMMAND = (
    "exec /bin/sh -c '"
    'case $SSH_ORIGINAL_COMMAND in "scp -t /"*/inbox/) '
    'to=${SSH_ORIGINAL_COMMAND#scp -t }; cd -P "${to%/inbox/}" 2>/dev/null && '
    "case ${PWD##*/} in sshmr-JOB-*) "
    f"test -O . && test -f {_GATE} && cd inbox && exec scp -d -t .;; "
    "esac;; esac; exit 1'"
)
# `made` tells the last job to leave what was not there before the first one came.
_LINE = re.compile(
    rb'^restrict,expiry-time="(?P<expiry>\d{12})",command=".*" (?P<key>\S+ \S+) '
    rb"sshmr-job-(?P<job>[\w-]+)(?P<made>| made-file| made-folder)\n",
    re.MULTILINE,
)


def admit(context: Context, public_key: str, seconds: float) -> None:
    """Adds the job's line, or renews it."""
    job, expiry = context.job["id"], _in_sshd_zone(time.time() + seconds)
    command = _FORCED_COMMAND.replace("JOB", job).replace('"', '\\"')
    line = f'restrict,expiry-time="{expiry}",command="{command}" {public_key} sshmr-job-{job}'
    Path(context.workspace.path(_GATE)).touch()
    with _editing() as path:
        content = _read(path)
        lines = list(_LINE.finditer(content))
        if any(m["key"] == public_key.encode() and m["expiry"].decode() >= expiry for m in lines):
            return  # a host that shares this home was first
        made = max((match["made"] for match in lines), default=b"")
        if not path.exists():
            made = b" made-file" if path.parent.exists() else b" made-folder"
            path.parent.mkdir(0o700, exist_ok=True)
        _replace(path, line.encode() + made + b"\n" + _without(content, job), content)


def revoke(context: Context) -> None:
    """Removes the job's line and this host's copies of the key. Harmless where there are none."""
    job, lock = context.job["id"], Path.home() / _LOCK
    for file in Path(context.workspace.path("peers")).glob("*" + KEY_SUFFIX):
        file.unlink()
    Path(context.workspace.path(_GATE)).unlink(missing_ok=True)
    with suppress(PermissionError, NotADirectoryError):
        if f"sshmr-job-{job}".encode() in _read(_authorized_keys()) or lock.exists():
            with _editing() as path:
                rest = _without(content := _read(path), job)
                made = max((match["made"] for match in _LINE.finditer(content)), default=b"")
                if made and not rest:
                    path.unlink()
                    if made == b" made-folder":
                        with suppress(OSError):  # it has got other files since
                            path.parent.rmdir()
                elif rest != content:
                    _replace(path, rest, content)


def _without(content: bytes, job: str) -> bytes:
    """Returns the content less this job's line, and less those that expired long ago."""
    own, stale = job.encode(), _in_sshd_zone(time.time() - STALE_SECONDS).encode()
    return _LINE.sub(lambda m: b"" if m["job"] == own or m["expiry"] < stale else m[0], content)


def _in_sshd_zone(moment: float) -> str:
    """Formats a time in the system's zone, not the user's. sshd before 9.1 rejects UTC's mark."""
    os.environ.pop("TZ", None)
    time.tzset()
    return time.strftime("%Y%m%d%H%M", time.localtime(moment))


def _authorized_keys() -> Path:
    return Path(os.path.realpath(Path.home() / ".ssh" / "authorized_keys"))


def _read(path: Path) -> bytes:
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


@contextmanager
def _editing() -> Iterator[Path]:
    read_only = os_errors_as(Failure, "cannot edit ~/.ssh/authorized_keys", cause="read-only")
    with read_only, _locked(Path.home() / _LOCK):
        path = _authorized_keys()
        for draft in glob.glob(glob.escape(f"{path}.sshmr-") + "*"):
            os.unlink(draft)  # of an edit that was killed
        yield path


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Holds a lock that ends with its process, and leaves no file."""
    while True:
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError:  # a file system without locks
                path.unlink(missing_ok=True)
                raise
            try:
                if not os.path.samestat(os.fstat(lock.fileno()), path.stat()):
                    continue
            except FileNotFoundError:  # its last holder removed it
                continue
            try:
                yield
            finally:
                path.unlink()
            return


def _replace(path: Path, content: bytes, before: bytes) -> None:
    """Replaces the file by a rename, so that no crash or full disk can lock the user out."""
    old = path.stat() if path.exists() else None
    if old and (old.st_uid != os.getuid() or old.st_nlink > 1 or not old.st_mode & 0o200):
        raise OSError("it is read-only, another user's, or has a second name")
    draft = Path(f"{path}.sshmr-{os.urandom(6).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            if old:
                shutil.copystat(path, draft)
                with suppress(PermissionError):
                    os.chown(draft, -1, old.st_gid)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if _read(path) != before:  # ssh-copy-id and editors take no lock
            raise OSError("another program is changing it")
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
