"""Reads the planned bytes of a file that may since have grown, moved or been overwritten."""

import contextlib
import hashlib
import os
import stat
from typing import Iterator

from sshmr.worker.errors import BadInput, os_errors_as
from sshmr.worker.inputs import limits
from sshmr.worker.inputs.model import InputFile

_END_BYTES = 4096
_FORMAT_1_DIGEST_LENGTH = 32


class OpenFile:
    """A file that is read by offset. `size` is the planned size, which the file may outgrow."""

    def __init__(self, path: str, size: int) -> None:
        self.path = path
        self.size = size
        # Opening a pipe that has taken the file's place would otherwise wait for a writer.
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def close(self) -> None:
        os.close(self.descriptor)

    def status(self) -> os.stat_result:
        return os.fstat(self.descriptor)

    def at(self, offset: int, size: int) -> bytes:
        """Reads `size` bytes, or fewer only where the file ends."""
        data = b""
        while size > 0 and (more := os.pread(self.descriptor, size, offset + len(data))):
            data, size = data + more, size - len(more)
        return data

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        while start < stop and (chunk := self.at(start, min(limits.BLOCK_BYTES, stop - start))):
            start += len(chunk)
            yield chunk

    def ends(self) -> bytes:
        """The first and the last planned bytes."""
        if self.size <= 2 * _END_BYTES:
            return self.at(0, self.size)
        return self.at(0, _END_BYTES) + self.at(self.size - _END_BYTES, _END_BYTES)


def digest_of(ends: bytes) -> str:
    return hashlib.sha256(ends).hexdigest()[:16]


def is_from_format_1(file: InputFile) -> bool:
    """Whether the file was planned by a release that wrote job records of format 1."""
    return len(file.get("ends", "")) == _FORMAT_1_DIGEST_LENGTH


def check_unchanged(file: InputFile) -> None:
    """Raises BadInput unless the planned bytes can still be read."""
    with opened(file):
        pass


@contextlib.contextmanager
def opened(file: InputFile) -> Iterator[OpenFile]:
    """Opens the file, and checks it against the plan both before and after it is used."""
    fix = "check the file's permissions and its disk, or skip it with --allow-partial"
    unreadable = os_errors_as(BadInput, "the input cannot be read", input=file["path"], next=fix)
    with unreadable, contextlib.closing(_find(file)) as handle:
        _verify(handle, file)
        yield handle
        _verify(handle, file)


def _find(file: InputFile) -> OpenFile:
    for path in _possible_names(file):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(path)
            if status.st_ino == file["inode"] and stat.S_ISREG(status.st_mode):
                handle = OpenFile(path, file["size"])
                if handle.status().st_ino == file["inode"]:
                    return handle
                handle.close()  # rotated between the two looks
    raise _changed(file, "replaced" if os.path.exists(file["path"]) else "removed")


def _possible_names(file: InputFile) -> Iterator[str]:
    yield file["real_path"]
    yield file["path"]
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for _ in range(3):  # the file may be renamed again during a search
            with os.scandir(os.path.dirname(file["real_path"])) as entries:
                neighbours = [entry for entry in entries if not entry.is_symlink()]
            # A folder's own inode numbers are free to read, but layered file systems report others.
            neighbours.sort(key=lambda entry: entry.inode() != file["inode"])
            yield from (entry.path for entry in neighbours)


def _verify(handle: OpenFile, file: InputFile) -> None:
    status = handle.status()
    if status.st_size < file["size"]:
        raise _changed(file, "truncated")
    # A write that added nothing went between the ends, where the digest does not look.
    written_inside = (
        status.st_size == file["size"] > 2 * _END_BYTES and status.st_mtime_ns != file["mtime_ns"]
    )
    if is_from_format_1(file):  # BLAKE2 is not used any more, since hosts in FIPS mode refuse it
        digest = hashlib.blake2b(handle.ends(), digest_size=16).hexdigest()
    else:
        digest = digest_of(handle.ends())
    if written_inside or digest != file["ends"]:
        raise _changed(file, "overwritten")


def _changed(file: InputFile, how: str) -> BadInput:
    return BadInput(
        f"the input changed after the job was planned: it was {how}",
        input=file["path"],
        next="run the job again; a log may grow or be renamed in its folder, but no more",
    )
