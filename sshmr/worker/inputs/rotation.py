"""Recognises the copy that logrotate makes of a log, while the log still holds the same lines.

It compresses `log.1` to `log.1.gz` and then removes it. With `copytruncate`, it copies `log` to
`log.1` and then empties it. A pair that stays as it is for a while is two files in its own right.
"""

from __future__ import annotations

import contextlib
import re
import time
from typing import Container

from sshmr.worker.inputs.model import InputFile
from sshmr.worker.inputs.planned import OpenFile, digest_of

QUIET_SECONDS = 2  # time enough to flush the copy to disk
_NUMBERED = re.compile(r"[-._](?=[-._\d]+\Z)")  # where .1 or -2026-03-01 may start


def is_unfinished_copy(file: InputFile, paths: Container[str]) -> bool:
    if abs(time.time() - file["ctime_ns"] / 1e9) > QUIET_SECONDS or not file["size"]:
        return False
    stem, _, suffix = file["path"].rpartition(".")
    if suffix in ("gz", "bz2", "xz", "zst"):
        return stem in paths
    for mark in _NUMBERED.finditer(file["path"]):
        if (log := file["path"][: mark.start()]) in paths:
            with contextlib.suppress(OSError), contextlib.closing(
                OpenFile(log, file["size"])
            ) as it:
                return digest_of(it.ends()) == file["ends"]
    return False
