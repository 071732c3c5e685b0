"""The files that tasks leave in SSHMR_OUTPUT_DIR, on their way to OUTPUT/files.

An attempt's files are fetched and checked before it may win. So the files of every winner are on
this machine, whatever becomes of its host, and the scheduler need not know of them.
"""

import asyncio
import hashlib
import os
import shutil
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import aclosing, suppress
from pathlib import Path

from sshmr.errors import JobFailed
from sshmr.scheduler.messages import Order, Problem
from sshmr.store.manifest import Amount
from sshmr.store.record import JobRecord, sync_folder
from sshmr.transport.session import CallFailed, Session
from sshmr.worker.host.storage import has_digest
from sshmr.worker.runtime.calls import Request
from sshmr.worker.runtime.cleanup import discard
from sshmr.worker.task.output_files import PACK_SUFFIX, same_name
from sshmr.worker.task.report import OutputFile

FILES = "files"


class FileStore:
    """Holds files by their digests and names, so that attempts that differ do not collide."""

    def __init__(self, record: JobRecord) -> None:
        self.folder, self._is_wanted = record.files_folder, bool(record.request.job.output)
        self._from_earlier_run = self.folder.exists()

    async def fetch(self, session: Session, order: Order, files: Sequence[OutputFile]) -> None:
        def problem(kind: str, message: str, **details: str) -> CallFailed:
            return CallFailed(Problem(session.name, kind, message, details))

        if not self._is_wanted:
            message = "a task left files in SSHMR_OUTPUT_DIR, and the job has no folder for them"
            advice = "name one with -o, or output= in Python"
            raise problem("refused", message, file=files[0]["name"], next=advice)
        pack, draft, rest = f"out/{order.attempt}{PACK_SUFFIX}", self.folder / order.attempt, b""
        try:
            self.folder.mkdir(exist_ok=True)
            for name in (file["name"] for file in files):
                if not _stays_inside(name):
                    raise problem("refused", "an output file's name leads outside", file=name)
                if self._writer_of(name, order.task) != order.task:
                    error = same_name(name)
                    raise problem(error.kind, error.message, **error.details)
            async with aclosing(session.download(pack, sum(f["bytes"] for f in files))) as chunks:
                for file in files:
                    rest, digest = await _save(draft, file["bytes"], rest, chunks)
                    if digest != file["sha256"]:
                        raise problem("error", "an output file is damaged", file=file["name"])
                    draft.rename(self._path(file["name"], digest))
            await asyncio.to_thread(_sync, (self._path(f["name"], f["sha256"]) for f in files))
        except OSError as error:
            message = f"cannot write the output files to {self.folder.parent}: {error.strerror}"
            raise JobFailed(message) from None
        await session.call(Request(discard, [pack]), inline=True)

    def place(self, files: Iterable[Amount], staging: Path) -> None:
        """Gives the manifest's files their names in the staging folder."""
        for file in files:
            name = file["name"].removeprefix(f"{FILES}/")
            source = self._path(name, file["sha256"])
            if self._from_earlier_run and not has_digest(str(source), file["sha256"]):
                raise JobFailed(
                    "an output file that was fetched before the resume is missing or damaged",
                    file=name,
                    next="run the job anew",
                )
            try:
                _link(source, staging / FILES / name)
            except (FileExistsError, NotADirectoryError):  # as a and a/b, or a and A on macOS
                error = same_name(name)
                raise JobFailed(error.message, **error.details) from None
        for folder, _, _ in os.walk(staging / FILES):
            sync_folder(Path(folder))

    def _path(self, name: str, suffix: str) -> Path:
        return self.folder / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.{suffix}"

    def _writer_of(self, name: str, task: str) -> str:
        """The first task that gave this name, which may be the one that gives it now."""
        with suppress(FileExistsError), open(self._path(name, "task"), "x") as claim:
            claim.write(task)
        return self._path(name, "task").read_text() or task


def _stays_inside(name: str) -> bool:
    return "\0" not in name and not {"", ".", ".."}.intersection(name.split("/"))


async def _save(
    path: Path, size: int, rest: bytes, chunks: AsyncIterator[bytes]
) -> tuple[bytes, str]:
    """Takes `size` bytes from `rest` and then from `chunks`. Returns the new rest, and a digest."""
    digest = hashlib.sha256()
    with open(path, "xb") as file:
        while size > 0 and (rest := rest or await anext(chunks, b"")):
            piece, rest = rest[:size], rest[size:]
            digest.update(piece)
            size -= file.write(piece)
    return rest, digest.hexdigest()


def _sync(paths: Iterable[Path]) -> None:
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # a file system without links; if the name is taken, this fails as well
        with open(source, "rb") as old, open(target, "xb") as new:
            shutil.copyfileobj(old, new)
        _sync([target])
