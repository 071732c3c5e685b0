"""A bundle is the partition file that crosses the network: several pieces for one shard."""

from __future__ import annotations

import hashlib
import io
import os
import zlib
from contextlib import contextmanager
from io import BufferedIOBase
from itertools import groupby
from operator import itemgetter
from typing import Iterator, Sequence, Tuple, TypedDict

from sshmr.worker.errors import Damaged
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle import runs
from sshmr.worker.shuffle.outputs import Piece, read_index, seal, unseal
from sshmr.worker.shuffle.shards import Acknowledgement, ShardStore

Outputs = Sequence[Tuple[str, str, str]]  # each one's task, attempt and version

_CHUNK_BYTES = 1 << 20


class Packed(TypedDict):
    size: int
    plain: int  # its size before compression
    digest: str


@contextmanager
def _blaming(attempt: str) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        error.culprit["attempt"] = attempt
        raise


def stored_pieces(
    context: Context, outputs: Outputs, partitions: list[int], verify: bool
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
    context: Context, name: str, outputs: Outputs, partitions: list[int], compress: bool
) -> Packed:
    """Writes a bundle into the outbox."""
    context.report_progress()
    with _open(path := context.workspace.path("outbox", name), "wb", compress) as bundle:
        digest = _write_bundle(context, bundle, outputs, partitions)
        plain = bundle.tell()
    return {"size": os.path.getsize(path), "plain": plain, "digest": digest}


def pack_small(context: Context, outputs: Outputs, partitions: list[int]) -> bytes:
    """A bundle that is small enough to travel in a message."""
    _write_bundle(context, bundle := io.BytesIO(), outputs, partitions)
    return bundle.getvalue()


def _write_bundle(
    context: Context, bundle: BufferedIOBase, outputs: Outputs, partitions: list[int]
) -> str:
    """Returns the digest of the header, which holds those of all the runs."""
    pieces = list(stored_pieces(context, outputs, partitions, verify=False))
    header = seal({"pieces": [(*p[:3], [run[2:] for run in p.runs]) for _, p in pieces]})
    bundle.write(header)
    for attempt, group in groupby(pieces, itemgetter(0)):
        with _blaming(attempt):
            _copy_runs(context, [run for _, piece in group for run in piece.runs], bundle)
    return hashlib.sha256(header).hexdigest()


def _open(path: str, mode: str, compressed: bool) -> BufferedIOBase:
    if compressed:
        import gzip

        return gzip.GzipFile(path, mode, compresslevel=1)
    file = open(path, mode)  # noqa: SIM115
    assert isinstance(file, BufferedIOBase)
    return file


def _copy_runs(context: Context, stored: list[runs.Run], bundle: BufferedIOBase) -> None:
    """The runs are all in one file."""
    if not stored:
        return
    damaged = Damaged("a task's output is missing or damaged", file=stored[0].path)
    try:
        with open(stored[0].path, "rb") as source:
            for run in stored:
                source.seek(run.offset)
                left = run.size
                while left:
                    if not (chunk := source.read(min(left, _CHUNK_BYTES))):
                        raise damaged
                    left -= bundle.write(chunk)
                    context.steps += 1
    except FileNotFoundError:
        raise damaged from None


def verify_outputs(context: Context, outputs: Outputs, partitions: list[int]) -> None:
    """Tells damage at the source from damage on the way."""
    context.report_progress()
    for _ in stored_pieces(context, outputs, partitions, verify=True):
        pass


def adopt(context: Context, shard: str, outputs: Outputs, partitions: list[int]) -> Acknowledgement:
    """A host's own pieces are checked like any others, and stay where they are."""
    context.report_progress()
    pieces = [piece for _, piece in stored_pieces(context, outputs, partitions, verify=True)]
    return ShardStore(context.workspace, shard).register(pieces)


def accept(
    context: Context,
    shard: str,
    name: str,
    digest: str,
    outputs: Outputs,
    partitions: list[int],
    compressed: bool,
    guarded: bool,
) -> Acknowledgement:
    """Invariant 5: checks every block against the digest that came by way of the coordinator.

    `guarded` checks and keeps a copy: a holder of the job key may have the file itself open, and
    could change it after the check, even under a new name.
    """
    context.report_progress()
    store = ShardStore(context.workspace, shard)
    arrived, path = context.workspace.path("inbox", name), store.path(name)
    try:
        _take(context, arrived, path, compressed, guarded)
    except (FileNotFoundError, EOFError, zlib.error):
        raise Damaged("a copy did not arrive whole", file=arrived) from None
    return store.register(_checked_pieces(context, path, digest, outputs, partitions))


def accept_small(
    context: Context,
    shard: str,
    name: str,
    bundles: list[tuple[Outputs, bytes]],
    partitions: list[int],
) -> Acknowledgement:
    """Stores and checks bundles that came in the request itself."""
    store, pieces = ShardStore(context.workspace, shard), []
    for index, (outputs, content) in enumerate(bundles):
        with open(path := store.path(f"{name}-{index}"), "xb") as bundle:
            bundle.write(content)
        digest = hashlib.sha256(content[: content.find(b"\n") + 1]).hexdigest()
        pieces += _checked_pieces(context, path, digest, outputs, partitions)
    return store.register(pieces)


def _checked_pieces(
    context: Context, path: str, digest: str, outputs: Outputs, partitions: list[int]
) -> list[Piece]:
    with open(path, "rb") as bundle:
        header = bundle.readline(256 << 20)
    content = unseal(header)
    if content is None or hashlib.sha256(header).hexdigest() != digest:
        raise Damaged("a copy did not arrive whole", file=path)
    # The sender chose the digest too. It must not pass off pieces as another host's, and a
    # partition's number becomes a file name.
    ordered = [[task, version, p] for task, _, version in outputs for p in partitions]
    if [piece[:3] for piece in content["pieces"]] != ordered:
        raise Damaged("a copy holds other pieces than were asked for", file=path)
    pieces, offset = [], len(header)
    for task, version, partition, listed in content["pieces"]:
        piece = []
        for size, *rest in listed:
            piece.append(runs.Run(path, offset, size, *rest))
            offset += size
            runs.verify(piece[-1])
            context.steps += 1
        pieces.append(Piece(task, version, partition, piece))
    return pieces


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
