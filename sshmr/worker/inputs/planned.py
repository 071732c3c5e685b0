"""Reads the planned bytes of a file that may since have grown, moved or been overwritten."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
from typing import BinaryIO, Generator, Iterator

from sshmr.worker.errors import BadInput
from sshmr.worker.inputs import limits, text
from sshmr.worker.inputs.model import InputFile, InputFormat, Split

_END_BYTES = 4096
_SCAN_BYTES = 16 << 10
_LF = re.compile(rb"\n")
_ANY_LINE_END = re.compile(rb"\r\n?|\n")


def check_unchanged(file: InputFile) -> None:
    """Raise BadInput unless the planned bytes can still be read."""
    with _opened(file):
        pass


def changed_files(files: list[InputFile]) -> list[tuple[str, str]]:
    """The paths of the files that are no longer what was planned, each with the reason."""
    changed = []
    for file in files:
        try:
            check_unchanged(file)
        except BadInput as error:
            changed.append((file["path"], error.message))
    return changed


def export(split: Split, input_format: InputFormat) -> Generator[bytes, None, None]:
    """Yield the bytes that `split` owns, as they are on disk."""
    file = split["file"]
    with _opened(file) as handle:
        position, stop = _owned_range(handle, split, input_format)
        while position < stop:
            chunk = read_at(handle, position, min(limits.BLOCK_BYTES, stop - position))
            if not chunk:
                raise _changed(file, "truncated")
            position += len(chunk)
            yield chunk
        _verify(handle, file)


def open_without_waiting(path: str) -> BinaryIO:
    """Opening a pipe that has taken a file's place would otherwise wait for a writer."""
    return open(path, "rb", 0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def read_at(handle: BinaryIO, offset: int, size: int) -> bytes:
    """Read `size` bytes, or fewer only where the file ends."""
    data = b""
    while len(data) < size:
        more = os.pread(handle.fileno(), size - len(data), offset + len(data))
        if not more:
            break
        data += more
    return data


def digest_of_ends(handle: BinaryIO, size: int) -> str:
    head = read_at(handle, 0, min(size, _END_BYTES))
    tail_start = max(len(head), size - _END_BYTES)
    tail = read_at(handle, tail_start, size - tail_start)
    return hashlib.blake2b(head + tail, digest_size=16).hexdigest()


def _owned_range(handle: BinaryIO, split: Split, input_format: InputFormat) -> tuple[int, int]:
    start, end = split["start"], split["end"]
    if input_format["name"] == "whole" or split["file"]["compressed"]:
        return start, end
    if input_format["name"] != "raw" and not text.has_ascii_line_ends(input_format["encoding"]):
        return start, end
    line_end = _LF if input_format["name"] == "raw" else _ANY_LINE_END
    first = _next_line_start(handle, line_end, start, give_up_at=end)
    if first >= end:
        return end, end
    # Giving up leaves a line past the limit in the range, so whoever reads it refuses it.
    return first, _next_line_start(handle, line_end, end, give_up_at=end + limits.LINE_BYTES + 2)


def _next_line_start(
    handle: BinaryIO, line_end: re.Pattern[bytes], offset: int, give_up_at: int
) -> int:
    """The first line start at or after `offset`, or else the end of the file."""
    if offset == 0:
        return 0
    position = offset - 1
    while position < give_up_at:
        # One byte of overlap keeps a CRLF together.
        window = read_at(handle, position, _SCAN_BYTES + 1)
        found = line_end.search(window)
        if found and found.start() < _SCAN_BYTES:
            return position + found.end()
        if len(window) <= _SCAN_BYTES:
            return max(offset, position + len(window))
        position += _SCAN_BYTES
    return position


@contextlib.contextmanager
def _opened(file: InputFile) -> Iterator[BinaryIO]:
    try:
        with _find(file) as handle:
            _verify(handle, file)
            yield handle
    except OSError as error:
        raise BadInput(
            f"the input cannot be read: {error.strerror or error}",
            input=file["path"],
            next="check the file's permissions and its disk, or skip it with --allow-partial",
        ) from error


def _find(file: InputFile) -> BinaryIO:
    for path in _possible_names(file):
        try:
            status = os.stat(path)
            if status.st_ino != file["inode"] or not stat.S_ISREG(status.st_mode):
                continue
            handle = open_without_waiting(path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        if os.fstat(handle.fileno()).st_ino == file["inode"]:
            return handle
        handle.close()  # rotated between the two looks
    raise _changed(file, "replaced" if os.path.exists(file["path"]) else "removed")


def _possible_names(file: InputFile) -> Iterator[str]:
    yield file["real_path"]
    yield file["path"]
    try:
        with os.scandir(os.path.dirname(file["real_path"])) as entries:
            neighbours = [entry for entry in entries if not entry.is_symlink()]
    except (FileNotFoundError, NotADirectoryError):
        return
    # A folder's own inode numbers are free to read, but layered file systems report others.
    neighbours.sort(key=lambda entry: entry.inode() != file["inode"])
    yield from (entry.path for entry in neighbours)


def _verify(handle: BinaryIO, file: InputFile) -> None:
    status = os.fstat(handle.fileno())
    if status.st_size < file["size"]:
        raise _changed(file, "truncated")
    # A write that added nothing went between the ends, where the digest does not look.
    written_inside = (
        status.st_size == file["size"] > 2 * _END_BYTES and status.st_mtime_ns != file["mtime_ns"]
    )
    if written_inside or digest_of_ends(handle, file["size"]) != file["ends"]:
        raise _changed(file, "overwritten")


def _changed(file: InputFile, how: str) -> BadInput:
    return BadInput(
        f"the input changed after the job was planned: it was {how}",
        input=file["path"],
        next="run the job again; a log may grow or be renamed in its folder, but no more",
    )
