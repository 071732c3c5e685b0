"""The result's parts and files: collected and checked one by one, then published at once."""

import asyncio
import hashlib
import os
import shutil
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import aclosing, suppress
from itertools import chain
from pathlib import Path

from sshmr.coordinator.fleet import Fleet
from sshmr.errors import JobFailed, UsageError, os_errors_as
from sshmr.job.options import Job
from sshmr.scheduler.ledger import Ledger
from sshmr.scheduler.messages import Collect, Order, Problem, Tally, Won
from sshmr.store.manifest import Amount, Manifest
from sshmr.store.record import JobRecord, in_pieces, sync_folder, write_whole
from sshmr.transport.session import CallFailed, Request, Session
from sshmr.worker.host.storage import discard, has_digest, keep_part, link_or_copy
from sshmr.worker.shuffle.runs import Block, split_lines
from sshmr.worker.shuffle.sorting import expand, merge
from sshmr.worker.task.output_files import PACK_SUFFIX, same_name
from sshmr.worker.task.report import OutputFile

MANIFEST = "_MANIFEST.json"
MERGE_BYTES = 4 << 20
_JOINED = "joined"
FILES = "files"


def named_parts(job: Job, winners: list[Won]) -> dict[str, Won]:
    """The parts that are published. One that -lazyOutput leaves out still takes its number."""
    suffix = ".gz" if job.hadoop and job.hadoop["gzip"] else ""
    lazy = job.hadoop and job.hadoop["lazy_output"]
    return {
        f"part-{index:05}{suffix}": won
        for index, won in enumerate(winners)
        if won.produced.records or not lazy
    }


class PartStore:
    """The staging folder, where the parts wait under their attempts' names."""

    def __init__(self, record: JobRecord) -> None:
        self.folder = record.staging_folder
        self.files = FileStore(record)
        self._record, self._job = record, record.request.job

    def open(self) -> None:
        if new := [str(parent) for parent in self.folder.parents if not os.path.lexists(parent)]:
            self._record.save("parents", {"made": new})
        advice = "name another folder with -o"
        with os_errors_as(UsageError, f"cannot write to {self.folder.parent}", next=advice):
            self.folder.mkdir(parents=True, exist_ok=True)

    def path(self, won: Won) -> Path:
        return self.folder / won.attempt

    def missing(self, ledger: Ledger) -> list[str]:
        """The tasks whose parts an earlier run collected, but which are no longer here."""
        if self._job.keep_remote:
            return []  # the scheduler has them checked at the end
        collected = [task.winner for task in ledger.parts() if task.collected and task.winner]
        return [won.task for won in collected if not self.is_intact(self.path(won), won.produced)]

    def is_intact(self, path: Path, produced: Tally) -> bool:
        """Checks a part. One for -o is then on disk, before the hosts' copies go."""
        if (is_whole := has_digest(str(path), produced.digest)) and self._job.output:
            _sync([path])
        return is_whole

    def joined(self, winners: list[Won]) -> Iterator[bytes]:
        """Joins the parts: in key order if their tasks all reported one, or else in turn."""
        paths, orders = list(map(self.path, winners)), {won.report.get("order") for won in winners}
        if len(paths) > 1 and orders in ({"ranked"}, {"sorted"}):
            size = max(4096, min(1 << 18, MERGE_BYTES // len(paths)))
            blocks = expand(merge(_blocks(path, size) for path in paths))
        else:
            blocks = _in_turn(paths)
        return map(_without_ranks, blocks) if "ranked" in orders else blocks

    def publish(self, winners: list[Won], manifest: Manifest, heading: str | None = None) -> None:
        """Invariant 10: one rename. With a `heading`, the parts become one that starts with it."""
        assert self._job.output
        output = Path(self._job.output)
        names = {won.attempt: name for name, won in named_parts(self._job, winners).items()}
        if os.path.lexists(output):
            raise JobFailed(f"{output} appeared while the job ran", next="move it away")
        try:
            if heading is not None:
                manifest["parts"] = [self._join(winners, heading, manifest["parts"][0])]
                names = {_JOINED: manifest["parts"][0]["name"]}
            shutil.rmtree(self.folder / FILES, ignore_errors=True)
            for path in list(self.folder.iterdir()):
                if path.name not in names:
                    path.unlink()  # from an attempt that was revoked, or an empty part left out
            self.files.place(manifest.get("output_files", ()), self.folder)
            for attempt, name in names.items() if not self._job.keep_remote else ():
                (self.folder / attempt).rename(self.folder / name)
            write_whole(self.folder / MANIFEST, in_pieces(manifest, indent=1))
            if manifest["complete"]:
                (self.folder / "_SUCCESS").touch()
            sync_folder(self.folder)
            self._record.save("manifest", manifest)  # invariant 9; see recover
            self.folder.rename(output)
            sync_folder(output.parent)
        except OSError as error:
            self.recover()
            raise self.cannot_write(error) from None

    def _join(self, winners: list[Won], heading: str, first: Amount) -> Amount:
        digest = hashlib.sha256()
        with open(self.folder / _JOINED, "wb") as whole:
            for block in chain([heading.encode()], _in_turn(map(self.path, winners))):
                digest.update(block)
                whole.write(block)
            size = whole.tell()
        _sync([self.folder / _JOINED])
        records = sum(won.produced.records for won in winners)
        return {**first, "records": records, "bytes": size, "sha256": digest.hexdigest()}

    def recover(self) -> Manifest | None:
        """Settles a publishing that was cut short. Returns the manifest if the rename took place.

        The record gets the manifest just before the rename, which takes the staging folder away.
        The output itself tells nothing, since the user may have moved it.
        """
        if not self._job.output:
            return None
        if os.path.lexists(self.folder):
            self._record.withdraw_manifest()  # or the folder's removal would look like the rename
        return self._record.manifest()

    def cannot_write(self, error: OSError) -> JobFailed:
        return JobFailed(f"cannot write the result to {self.folder.parent}: {error.strerror}")


async def collect(fleet: Fleet, parts: PartStore, order: Collect, content: bytes | None) -> None:
    """Fetches a part, or has its host keep it. `content` is one that came with a task's reply."""
    node = fleet.nodes[order.host]
    if fleet.job.keep_remote:
        folder = fleet.kept_folder(node)
        keep = Request(keep_part, order.attempt, order.produced.digest, folder, order.task)
        return await node.session.call(keep)
    path = parts.folder / order.transfer
    try:
        remote, size = f"out/{order.attempt}", order.produced.size
        if content is None and node.host.is_local and _link(Path(node.root, remote), path):
            intact = await asyncio.to_thread(parts.is_intact, path, order.produced)
        else:
            async with aclosing(node.session.download(remote, size)) as chunks:
                _, digest = await _save(path, size, content or b"", chunks)
            intact = digest == order.produced.digest
            if fleet.job.output:
                await asyncio.to_thread(_sync, [path])
        if not intact:
            raise CallFailed(Problem(node.name, "damaged", "a part is missing or damaged"))
        path.rename(parts.folder / order.attempt)
    except OSError as error:
        raise parts.cannot_write(error) from None
    finally:
        path.unlink(missing_ok=True)


def remote_path(fleet: Fleet, won: Won) -> str:
    """Where a part that stays on its host is."""
    node = fleet.nodes[won.host]
    work_dir = os.path.dirname(node.root) or node.host.work_dir
    return os.path.join(work_dir, fleet.kept_folder(node), won.task)


def _link(source: Path, target: Path) -> bool:
    with suppress(OSError):  # another file system
        if source.stat().st_nlink == 1:  # or an edit to the result would reach the cache
            os.link(source, target)
            return True
    return False


def _blocks(path: Path, size: int) -> Iterator[Block]:
    offset = 0
    while True:
        # Opened for each block, since there may be more parts than descriptors.
        with open(path, "rb") as part:
            part.seek(offset)
            block = part.read(size) + part.readline()
        if not block:
            return
        offset += len(block)
        yield b"", block, b""


def _in_turn(paths: Iterable[Path]) -> Iterator[bytes]:
    return (block for path in paths for _, block, _ in _blocks(path, 1 << 20))


def _without_ranks(block: bytes) -> bytes:
    """A rank is the first two fields of a line."""
    return b"".join([line.split(b"\t", 2)[2] for line in split_lines(block)])


class FileStore:
    """The files that tasks leave in SSHMR_OUTPUT_DIR, on their way to OUTPUT/files.

    An attempt's files are fetched and checked before it may win. So the files of every winner are
    on this machine, whatever becomes of its host, and the scheduler need not know of them. They
    are held by their digests and names, so that attempts that differ do not collide.
    """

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
        with os_errors_as(JobFailed, f"cannot write the output files to {self.folder.parent}"):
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
        await session.call(Request(discard, [pack]), inline=True)

    def place(self, files: Iterable[Amount], staging: Path) -> None:
        """Gives the manifest's files their names in the staging folder."""
        for file in files:
            name = file["name"].removeprefix(f"{FILES}/")
            source, target = self._path(name, file["sha256"]), staging / FILES / name
            if self._from_earlier_run and not has_digest(str(source), file["sha256"]):
                raise JobFailed(
                    "an output file that was fetched before the resume is missing or damaged",
                    file=name,
                    next="run the job anew",
                )
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                if target.exists():
                    raise FileExistsError
                link_or_copy(str(source), str(target))
                _sync([target])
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
