"""A bundle is the partition file that crosses the network: several pieces for one shard."""

from __future__ import annotations

import hashlib
import os
import zlib
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from typing import Iterator

from sshmr.worker.errors import Damaged
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.protocol import Json
from sshmr.worker.shuffle import runs
from sshmr.worker.shuffle.outputs import Piece, read_index, seal, unseal
from sshmr.worker.shuffle.shards import ShardStore

_CHUNK_BYTES = 1 << 20


@contextmanager
def _blaming(attempt: str) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        error.culprit["attempt"] = attempt
        raise


def stored_pieces(
    context: Context, outputs: list[list[str]], partitions: list[int], verify: bool
) -> Iterator[tuple[str, Piece]]:
    """The pieces of this host's own attempts."""
    for task, attempt, version in outputs:
        with _blaming(attempt):
            index = read_index(context.workspace.path("out", attempt), partitions)
            for partition, piece in index.items():
                for run in piece if verify else ():
                    runs.verify(run)
                    context.steps += 1
                yield attempt, Piece(task, version, partition, piece)


def pack(
    context: Context, name: str, outputs: list[list[str]], partitions: list[int], compress: bool
) -> Json:
    context.report_progress()
    pieces = list(stored_pieces(context, outputs, partitions, verify=False))
    header = seal({"pieces": [(*p[:3], [run[2:] for run in p.runs]) for _, p in pieces]})
    path = context.workspace.path("outbox", name)
    with _open(path, "wb", compress) as bundle:
        bundle.write(header)
        for attempt, piece in pieces:
            with _blaming(attempt):
                for run in piece.runs:
                    _copy_run(context, run, bundle)
        plain = bundle.tell()
    digest = hashlib.sha256(header).hexdigest()
    return {"size": os.path.getsize(path), "plain": plain, "digest": digest}


def _open(path: str, mode: str, compressed: bool) -> BufferedIOBase:
    if compressed:
        import gzip

        return gzip.GzipFile(path, mode, compresslevel=1)
    file = open(path, mode)  # noqa: SIM115
    assert isinstance(file, BufferedIOBase)
    return file


def _copy_run(context: Context, run: runs.Run, bundle: BufferedIOBase) -> None:
    left = run.size
    with suppress(FileNotFoundError), open(run.path, "rb", buffering=0) as source:
        source.seek(run.offset)
        while left and (chunk := source.read(min(left, _CHUNK_BYTES))):
            left -= bundle.write(chunk)
            context.steps += 1
    if left:
        raise Damaged("a task's output is missing or damaged", file=run.path)


def verify_outputs(context: Context, outputs: list[list[str]], partitions: list[int]) -> Json:
    """Tells damage at the source from damage on the way."""
    context.report_progress()
    return {"pieces": sum(1 for _ in stored_pieces(context, outputs, partitions, verify=True))}


def adopt(context: Context, shard: str, outputs: list[list[str]], partitions: list[int]) -> Json:
    """A host's own pieces are checked like any others, and stay where they are."""
    context.report_progress()
    pieces = [piece for _, piece in stored_pieces(context, outputs, partitions, verify=True)]
    return ShardStore(context.workspace, shard).register(pieces)


def accept(
    context: Context,
    shard: str,
    name: str,
    digest: str,
    outputs: list[list[str]],
    partitions: list[int],
    compressed: bool,
    guarded: bool,
) -> Json:
    """Invariant 5: checks every block against the digest that came by way of the coordinator.

    `guarded` checks and keeps a copy: a holder of the job key may have the file itself open, and
    could change it after the check, even under a new name.
    """
    context.report_progress()
    store = ShardStore(context.workspace, shard)
    arrived, path = context.workspace.path("inbox", name), store.path(name)
    damaged = Damaged("a copy did not arrive whole", file=arrived)
    try:
        _take(context, arrived, path, compressed, guarded)
    except (FileNotFoundError, EOFError, zlib.error):
        raise damaged from None
    with open(path, "rb") as bundle:
        header = bundle.readline(256 << 20)
    content = unseal(header)
    if content is None or hashlib.sha256(header).hexdigest() != digest:
        raise damaged
    # The sender chose the digest too. It must not pass off pieces as another host's, and a
    # partition's number becomes a file name.
    ordered = [[task, version, p] for task, _, version in outputs for p in partitions]
    if [piece[:3] for piece in content["pieces"]] != ordered:
        raise Damaged("a copy holds other pieces than were asked for", file=arrived)
    pieces, offset = [], len(header)
    for task, version, partition, listed in content["pieces"]:
        piece = []
        for size, *rest in listed:
            piece.append(runs.Run(path, offset, size, *rest))
            offset += size
            runs.verify(piece[-1])
            context.steps += 1
        pieces.append(Piece(task, version, partition, piece))
    return store.register(pieces)


def _take(context: Context, arrived: str, path: str, compressed: bool, guarded: bool) -> None:
    if not compressed and not guarded:
        os.rename(arrived, path)
        return
    import gzip

    with _open(arrived, "rb", compressed) as source, open(path, "xb") as target:
        try:
            while chunk := source.read(_CHUNK_BYTES):
                target.write(chunk)
                context.steps += 1
        except gzip.BadGzipFile:
            raise EOFError from None
    os.unlink(arrived)
