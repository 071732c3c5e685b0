"""The job's own files, which every task finds in its folder."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sshmr.errors import UsageError
from sshmr.job.inherited import command_text
from sshmr.job.options import Job
from sshmr.job.packages.requirements import scrubbed
from sshmr.worker.spec import PICKLED_STEPS


class ShippedFile(NamedTuple):
    name: str  # in the task's folder
    size: int
    executable: bool
    path: str


class Payload:
    def __init__(self, job: Job) -> None:
        roots: dict[str, str] = {}
        logs = filter(os.path.isfile, (f"{path}-wal" for path in job.file))  # SQLite's latest rows
        paths = filter(None, (job.script, *job.file, *logs))
        for name, path in [*((os.path.basename(p), p) for p in paths), *job.named_files.items()]:
            if roots.setdefault(name, path) != path:
                message = f"two shipped files are named {name}"
                raise UsageError(message, next="rename one, or ship the folders that hold them")
        text = command_text(job)  # which may name a file by the path that was given for it
        for name, path in ((os.path.relpath(path, job.directory), path) for path in job.file):
            if name in text and name.partition("/")[0] not in (".", "..", *roots):
                roots[name] = path
        with reading():
            self.files = [file for name, path in roots.items() for file in _walk(name, path, ())]
        self._script: bytes | None = None
        digest = hashlib.sha256(repr([file[:3] for file in self.files]).encode())
        rest = hashlib.sha256()  # the files after the first, which a client's jobs may share
        for file in self.files:
            for chunk in self.chunks([file]):
                digest.update(chunk)
                rest.update(chunk if job.file and file is not self.files[0] else b"")
        self.digest, self.rest_digest = digest.hexdigest(), rest.hexdigest()
        self.rest_size = sum(file.size for file in self.files[1:])
        if job.script and os.path.basename(job.script) != PICKLED_STEPS:
            with reading():
                self._script = scrubbed(_checked_script(job.script))
            self.files[0] = self.files[0]._replace(size=len(self._script))

    @cached_property
    def content(self) -> bytes:
        """Read once for all hosts, where it is small."""
        return b"".join(self.chunks())

    def write_rest(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self.chunks(self.files[1:]))

    def chunks(self, files: Sequence[ShippedFile] = ()) -> Iterator[bytes]:
        for file in files or self.files:
            if self._script is not None and file is self.files[0]:
                yield self._script
                continue
            left = file.size
            with reading(), open(file.path, "rb") as content:
                while chunk := content.read(1 << 18):
                    left -= len(chunk)
                    yield chunk
            if left:
                raise UsageError(f"{file.path} changed while it was being shipped")


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot read {error.filename or 'a shipped file'}: {error.strerror}",
            next="the job file and shipped files are paths on this machine",
        ) from None


def _walk(name: str, path: str, above: tuple[str, ...]) -> Iterator[ShippedFile]:
    if os.path.isdir(path):
        if (real := os.path.realpath(path)) in above:
            raise UsageError(f"{path} is a link to a folder that holds it")
        for child in sorted(set(os.listdir(path)) - {"__pycache__", ".git"}):
            if not child.startswith(".sshmr-"):  # a result in the making would stop a resume
                yield from _walk(f"{name}/{child}", os.path.join(path, child), (*above, real))
        return
    size = os.path.getsize(path)
    if not os.path.isfile(path):
        raise UsageError(f"{path} is neither a file nor a folder, so it cannot be shipped")
    with open(path, "rb") as content:
        is_script = content.read(2) == b"#!"
    yield ShippedFile(name, size, is_script or os.access(path, os.X_OK), path)


def _checked_script(path: str) -> bytes:
    try:
        compile(content := Path(path).read_bytes(), path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        line = f", line {error.lineno}" if isinstance(error, SyntaxError) else ""
        raise UsageError(
            f"the job file does not compile: {error.args[0]}",
            file=path + line,
            code=(getattr(error, "text", None) or "").strip(),
            next="fix it, or give a program in another language as --mapper with --file",
        ) from None
    return content
