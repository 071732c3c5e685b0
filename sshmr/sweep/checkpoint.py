"""The results of a sweep on disk, from which the same call continues.

Each call appends to a file of its own, named `v2-CALL-SEEDS-PACKAGES-TIME.results`: the format,
and digests of the function and all that it is given besides its item, of that with the states of
its random generators, and of the packages' versions, with `.N` for a replicate. A line is
`CHECKSUM KEY VALUE`, with tabs between. A result's key is a digest of its item, with a count that
tells equal items apart. A line that a crash has cut, or the disk has damaged, fails its checksum,
and that item is computed again.

Two other kinds of line hold for all results after them, whose checksums start from theirs:

- `classes` has the digests of the classes to which values refer by position.
- `code` has the digest and the name of each file of this machine that a task has read. The
  results after it are ignored once such a file differs.

Format 1 has no mark in its files' names, no `code` lines, and checksums that start from 0.
"""

import functools
import hashlib
import json
import os
import sys
import time
import warnings
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from sshmr.errors import JobFailed, os_errors_as
from sshmr.worker.codec.ranges import BLOCK_BYTES, FileRange
from sshmr.worker.unpickling.paths import MAX_BYTES

FORMAT = 2
SYNC_SECONDS = 1.0
_CLASSES, _CODE = b"classes", b"code"
_replicates: dict[object, int] = {}  # the number of each call's latest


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
    def __init__(self, folder: Path, call: str, seeds: str, may_draw: bool = False) -> None:
        self._may_draw = may_draw
        self.folder, self._call = folder, f"v{FORMAT}-{call[:16]}-{seeds[:32]}"
        self._began = time.time_ns()
        self._prefix = ""
        self._writing: BinaryIO | None = None
        self._reading: BinaryIO | None = None
        self._classes: list[str] = []
        self._code: set[str] = set()
        self._digest_of = functools.cache(_digest_of_code)
        self._start = 0  # of the next checksum
        self._synced = time.monotonic()

    @property
    def is_new(self) -> bool:
        return not any(self.folder.glob(f"{self._call}-*.results"))

    @property
    def job_file(self) -> Path:
        """Holds the id of the job that the same call has detached."""
        return self.folder / f"{self._call}.detached"

    def warn_of_other_seeds(self) -> None:
        if self.is_new and any(self.folder.glob(f"{self._call.rpartition('-')[0]}-*.results")):
            warnings.warn(
                f"{self.folder} has results of this function from another state of its random "
                "generator, so the items are computed again: to continue after a restart, give "
                "the generator a fixed seed",
                stacklevel=5,
            )

    def load(self, packages: str, keys: Sequence[bytes] = ()) -> dict[bytes, Stored]:
        """The results that hold under this digest of versions, which later ones will also have.

        A call that draws random numbers, and that this run of a script or cell has completed
        already, is a replicate with results of its own.
        """
        cell = len(vars(sys.modules["__main__"]).get("_ih", ()))
        call = self.folder, self._call, packages, cell, hash(frozenset(keys))
        found = self._load(packages, _replicates.get(call, 0))
        if self._may_draw and call in _replicates and all(key in found for key in keys):
            _replicates[call] += 1
            return self._load(packages, _replicates[call])
        _replicates.setdefault(call, 0)
        return found

    def _load(self, packages: str, replicate: int) -> dict[bytes, Stored]:
        self._prefix = f"{self._call}-{packages[:16]}" + f".{replicate}" * bool(replicate)
        with self._explained():
            self.folder.mkdir(parents=True, exist_ok=True)
        return self.load_files(sorted(self.folder.glob(f"{self._prefix}-*.results")), FORMAT)

    def load_files(self, paths: Iterable[Path], version: int) -> dict[bytes, Stored]:
        found: dict[bytes, Stored] = {}
        with self._explained():
            for path in paths:
                with open(path, "rb") as file:
                    for key, stored in self._entries(path, file, version):
                        found.setdefault(key, stored)
        return found

    def _entries(self, path: Path, file: BinaryIO, version: int) -> Iterator[tuple[bytes, Stored]]:
        classes: Sequence[str] = ()
        start = end = 0
        while block := file.readline(BLOCK_BYTES):
            checksum, _, rest = block.partition(b"\t")
            key, _, value = rest.partition(b"\t")
            end, size, found = end + len(block), len(value), zlib.crc32(key, start)
            while not block.endswith(b"\n") and (block := file.readline(BLOCK_BYTES)):
                found, value = zlib.crc32(value, found), block
                end, size = end + len(block), size + len(block)
            found = zlib.crc32(value[:-1], found)
            is_whole = checksum == b"%08x" % found and value.endswith(b"\n")
            if key not in (_CLASSES, _CODE):
                if is_whole:
                    yield key, Stored(path, end - size, size - 1, classes)
                continue
            value = FileRange(file, end - size, size)[:-1]
            if not is_whole or (key == _CODE and not self._is_unchanged(json.loads(value))):
                return
            classes = value.decode().split() if key == _CLASSES else classes
            start = found if version > 1 else 0

    def _is_unchanged(self, code: Mapping[str, str]) -> bool:
        return all(digest and self._digest_of(name) == digest for name, digest in code.items())

    def read(self, stored: Stored) -> FileRange:
        """Its bytes are there until the next call."""
        if self._reading is None or self._reading.name != str(stored.path):
            with self._explained(), self._reading or nullcontext():  # which closes the last one
                self._reading = stored.path.open("rb")
        return FileRange(self._reading, stored.offset, stored.size)

    def add_code(self, files: Mapping[str, bool]) -> None:
        """Takes what a task has loaded, and whether each file is still as it was then."""
        code = {}
        for path, is_as_loaded in files.items():
            if (path not in self._code or not is_as_loaded) and os.path.isfile(path):
                self._code.add(path)
                name = _name_of_code(path)
                is_same = is_as_loaded and os.stat(path).st_ctime_ns < self._began  # as was sent
                code[name] = _digest_of_code(name) if is_same else ""
        if code:
            self._write([(_CODE, json.dumps(code).encode())])

    def add(self, results: Iterable[tuple[bytes, bytes | FileRange]], classes: list[str]) -> None:
        """When it returns, the results will outlive this process."""
        if classes != self._classes:
            self._write([(_CLASSES, " ".join(classes).encode())])
            self._classes = classes
        self._write(results)

    def _write(self, lines: Iterable[tuple[bytes, bytes | FileRange]]) -> None:
        with self._explained():
            if self._writing is None:
                name = f"{self._prefix}-{time.time_ns():x}{os.urandom(4).hex()}.results"
                self._writing = (self.folder / name).open("xb")
            for key, value in lines:
                checksum = zlib.crc32(key, self._start)
                for block in [value] if isinstance(value, bytes) else value.blocks():
                    checksum = zlib.crc32(block, checksum)
                self._writing.write(b"%08x\t%b\t" % (checksum, key))
                self._writing.writelines([value] if isinstance(value, bytes) else value.blocks())
                self._writing.write(b"\n")
                if key in (_CLASSES, _CODE):
                    self._start = checksum
            self._writing.flush()
            if time.monotonic() - self._synced > SYNC_SECONDS:
                os.fsync(self._writing.fileno())
                self._synced = time.monotonic()

    def close(self) -> None:
        if self._reading:
            self._reading.close()
        if self._writing:
            with self._explained(), self._writing:
                os.fsync(self._writing.fileno())

    def _explained(self) -> AbstractContextManager[None]:
        fix = "checkpoint= names a folder that you can write to"
        return os_errors_as(JobFailed, f"cannot keep a checkpoint in {self.folder}", next=fix)


def _name_of_code(path: str) -> str:
    """The file's place under `sys.path` where it has one, which a moved project or venv keeps."""
    folders = (os.path.join(os.path.abspath(folder), "") for folder in sys.path)
    names = (path.removeprefix(folder) for folder in folders if path.startswith(folder))
    return min((name for name in names if _find_code(name) == path), key=len, default=path)


def _find_code(name: str) -> str:
    paths = (os.path.join(os.path.abspath(folder), name) for folder in sys.path)
    return next(filter(os.path.isfile, paths), "")


def _digest_of_code(name: str) -> str:
    with suppress(OSError):
        path = Path(_find_code(name))
        if (status := path.stat()).st_size > MAX_BYTES:
            return f"{status.st_size} {status.st_mtime_ns}"
        return hashlib.sha256(path.read_bytes()).hexdigest()[:32]
    return ""
