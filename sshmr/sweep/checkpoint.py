"""The results of a sweep on disk, from which the same call continues.

Each call appends to a file of its own, whose name starts with a digest of the function and all
else that every result depends on. A line is `CHECKSUM KEY VALUE`, with tabs between. The key is a
digest of the item, with a count that tells equal items apart. A line that a crash has cut, or the
disk has damaged, fails its checksum, and that item is computed again.
"""

from __future__ import annotations

import os
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from sshmr.errors import JobFailed

SYNC_SECONDS = 1.0
_CLASSES = b"classes"  # a key: the digests of the classes that later values refer to by position


class Stored(NamedTuple):
    path: Path
    offset: int
    size: int
    classes: Sequence[str]


def item_keys(digests: Iterable[str]) -> Iterator[bytes]:
    """Equal items are separate trials, as for a function that draws random numbers."""
    seen: Counter[str] = Counter()
    for digest in digests:
        seen[digest] += 1
        yield f"{digest[:32]}.{seen[digest]}".encode()


class Checkpoint:
    def __init__(self, folder: Path, function: str) -> None:
        self._folder, self._prefix = folder, function[:32]
        self._writing: BinaryIO | None = None
        self._reading: tuple[Path, BinaryIO] | None = None
        self._classes: list[str] = []
        self._synced = time.monotonic()

    def load(self) -> dict[bytes, Stored]:
        found: dict[bytes, Stored] = {}
        with self._explained():
            self._folder.mkdir(parents=True, exist_ok=True)
            for path in sorted(self._folder.glob(f"{self._prefix}-*.results")):
                with open(path, "rb") as file:
                    for key, stored in _entries(path, file):
                        found.setdefault(key, stored)
        return found

    def read(self, stored: Stored) -> bytes:
        with self._explained():
            if self._reading is None or self._reading[0] != stored.path:
                if self._reading:
                    self._reading[1].close()
                self._reading = stored.path, stored.path.open("rb")
            self._reading[1].seek(stored.offset)
            return self._reading[1].read(stored.size)

    def add(self, results: Iterable[tuple[bytes, bytes]], classes: list[str]) -> None:
        """When it returns, the results will outlive this process."""
        with self._explained():
            if self._writing is None:
                name = f"{self._prefix}-{time.time_ns():x}{os.urandom(4).hex()}.results"
                self._writing = (self._folder / name).open("xb")
            if classes != self._classes:
                results = [(_CLASSES, " ".join(classes).encode()), *results]
                self._classes = classes
            for key, value in results:
                checksum = zlib.crc32(value, zlib.crc32(key))
                self._writing.write(b"%08x\t%b\t%b\n" % (checksum, key, value))
            self._writing.flush()
            if time.monotonic() - self._synced > SYNC_SECONDS:
                os.fsync(self._writing.fileno())
                self._synced = time.monotonic()

    def close(self) -> None:
        if self._reading:
            self._reading[1].close()
        if self._writing:
            with self._explained(), self._writing:
                os.fsync(self._writing.fileno())

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise JobFailed(
                f"cannot keep a checkpoint in {self._folder}: {error.strerror}",
                next="checkpoint= names a folder that you can write to",
            ) from None


def _entries(path: Path, file: BinaryIO) -> Iterator[tuple[bytes, Stored]]:
    end = 0
    classes: Sequence[str] = ()
    for line in file:
        end += len(line)
        checksum, _, rest = line[:-1].partition(b"\t")
        key, _, value = rest.partition(b"\t")
        if checksum != b"%08x" % zlib.crc32(value, zlib.crc32(key)) or line[-1:] != b"\n":
            if key == _CLASSES:
                return
        elif key == _CLASSES:
            classes = value.decode().split()
        else:
            yield key, Stored(path, end - 1 - len(value), len(value), classes)
