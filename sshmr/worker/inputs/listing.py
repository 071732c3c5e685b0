"""Plans the input: finds each file once, and records what must not change."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
from typing import Callable, Iterable

from sshmr.worker.inputs import archives, limits
from sshmr.worker.inputs.formats import format_for
from sshmr.worker.inputs.formats.base import Format
from sshmr.worker.inputs.identity import Identities
from sshmr.worker.inputs.model import InputFile, InputFormat, Listing
from sshmr.worker.inputs.patterns import Search, reason_of
from sshmr.worker.inputs.planned import OpenFile, digest_of


def list_files(
    patterns: Iterable[str],
    base: str,
    input_format: InputFormat,
    modified_since: float | None = None,
    search: Callable[[str, str], Search] = Search,
) -> Listing:
    """Finds the files that `patterns` name, relative ones under `base`.

    Files last changed before `modified_since`, in seconds since 1970, are counted but not opened.
    """
    file_format = format_for(input_format)
    paths: set[str] = set()
    reasons: dict[str, str] = {}
    unmatched = []
    missing_folders = {}
    for pattern in patterns:
        found = search(pattern, base)
        paths.update(found.paths)
        reasons.update((place["path"], place["reason"]) for place in found.unreadable)
        if not found.paths and not found.unreadable:
            unmatched.append(pattern)
        if found.missing_folder:
            missing_folders[pattern] = found.missing_folder

    identities = Identities()
    real_folder = functools.lru_cache(maxsize=None)(os.path.realpath)
    links = set(filter(os.path.islink, paths))
    files: dict[str, InputFile] = {}
    older = set()
    # A file with several names is listed under the first that is no link.
    for path in sorted(paths - links) + sorted(links):
        folder, name = os.path.split(path)
        real = os.path.realpath(path) if path in links else os.path.join(real_folder(folder), name)
        try:
            status = os.stat(path)
            _require_regular(status)  # merely opening a device or a pipe can have effects
            if modified_since is not None and status.st_mtime < modified_since:
                older.add((status.st_dev, status.st_ino))
            else:
                file = _describe(path, real, identities, file_format)
                files.setdefault(file["identity"], file)
        except OSError as error:
            reasons[path] = reason_of(error, path)
    return {
        "files": sorted(files.values(), key=lambda file: file["path"]),
        "unreadable": [{"path": path, "reason": reasons[path]} for path in sorted(reasons)],
        "unmatched": unmatched,
        "missing_folders": missing_folders,
        "older": len(older),
    }


def _describe(path: str, real_path: str, identities: Identities, file_format: Format) -> InputFile:
    with contextlib.closing(OpenFile(path, 0)) as handle:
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
    return {
        "path": path,
        "real_path": real_path,
        "size": status.st_size,
        "mtime_ns": status.st_mtime_ns,
        "ctime_ns": status.st_ctime_ns,
        "inode": status.st_ino,
        "identity": identities.of(real_path, status),
        "ends": ends,
        "splittable": compression is None and file_format.is_splittable(head),
        "compressed": compression is not None,
        "compression": compression,
    }


def _require_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        kinds = {stat.S_IFIFO: "a pipe", stat.S_IFSOCK: "a socket", stat.S_IFDIR: "a folder"}
        raise OSError(f"{kinds.get(stat.S_IFMT(status.st_mode), 'a device')}, not a regular file")
