"""Plans the input: finds each file once and freezes what must not change."""

from __future__ import annotations

import functools
import os
import stat
from typing import Callable, Iterable

from sshmr.worker.inputs import archives, limits, text
from sshmr.worker.inputs.identity import Identities
from sshmr.worker.inputs.model import InputFile, InputFormat, Listing
from sshmr.worker.inputs.patterns import Search, reason_of
from sshmr.worker.inputs.planned import digest_of_ends, open_without_waiting, read_at


def list_files(patterns: Iterable[str], base: str, input_format: InputFormat) -> Listing:
    """Find the files that `patterns` name, relative ones under `base`."""
    text.codec_name(input_format["encoding"])  # refuses an unknown one before any task starts
    paths: set[str] = set()
    reasons: dict[str, str] = {}
    unmatched = []
    for pattern in patterns:
        search = Search(pattern, base)
        paths.update(search.paths)
        reasons.update((place["path"], place["reason"]) for place in search.unreadable)
        if not search.paths and not search.unreadable:
            unmatched.append(pattern)

    identities = Identities()
    real_folder = functools.lru_cache(maxsize=None)(os.path.realpath)
    files: dict[tuple[int, int], InputFile] = {}
    # A file with several names is listed under the first that is no link.
    for path in sorted(paths, key=lambda path: (os.path.islink(path), path)):
        try:
            device, file = _freeze(path, _real_path(path, real_folder), identities, input_format)
            files.setdefault((device, file["inode"]), file)
        except OSError as error:
            reasons[path] = reason_of(error, path)
    # One export mounted twice is two devices.
    distinct = {file["identity"]: file for file in reversed(files.values())}
    return {
        "files": sorted(distinct.values(), key=lambda file: file["path"]),
        "unreadable": [{"path": path, "reason": reasons[path]} for path in sorted(reasons)],
        "unmatched": unmatched,
    }


def _real_path(path: str, real_folder: Callable[[str], str]) -> str:
    if os.path.islink(path):
        return os.path.realpath(path)
    folder, name = os.path.split(path)
    return os.path.join(real_folder(folder), name)


def _freeze(
    path: str, real_path: str, identities: Identities, input_format: InputFormat
) -> tuple[int, InputFile]:
    _require_regular(os.stat(path))  # merely opening a device or a pipe can have effects
    with open_without_waiting(path) as handle:
        status = os.fstat(handle.fileno())
        _require_regular(status)
        head = read_at(handle, 0, limits.HEAD_BYTES)
        if len(head) != min(status.st_size, limits.HEAD_BYTES):
            # Either it is being written, or it is made up on demand, as in /proc.
            if os.fstat(handle.fileno()).st_size == status.st_size:
                raise OSError("its size does not match its content; copy it to a plain file")
            head = head[: status.st_size]
        ends = digest_of_ends(handle, status.st_size)
    compression = archives.recognise(head, path)
    return status.st_dev, {
        "path": path,
        "real_path": real_path,
        "size": status.st_size,
        "mtime_ns": status.st_mtime_ns,
        "inode": status.st_ino,
        "identity": identities.of(real_path, status),
        "ends": ends,
        "splittable": compression is None and _is_splittable(head, input_format),
        "compressed": compression is not None,
        "compression": compression,
    }


def _require_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        kinds = {stat.S_IFIFO: "a pipe", stat.S_IFSOCK: "a socket", stat.S_IFDIR: "a folder"}
        raise OSError(f"{kinds.get(stat.S_IFMT(status.st_mode), 'a device')}, not a regular file")


def _is_splittable(head: bytes, input_format: InputFormat) -> bool:
    if input_format["name"] in ("lines", "jsonl"):
        encoding = input_format["encoding"]
        # Only the first split sees the head, so a file that it refuses must have no others.
        return text.has_ascii_line_ends(encoding) and text.objection(head, encoding) is None
    return input_format["name"] == "raw"
