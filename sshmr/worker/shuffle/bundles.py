"""A bundle is the partition file that crosses the network: several pieces for one shard."""

from __future__ import annotations

import gzip
import hashlib
import io
import os
import zlib
from collections import deque
from contextlib import contextmanager
from typing import IO, Iterator, Sequence, Tuple, TypedDict, cast

from sshmr.worker.errors import Damaged
from sshmr.worker.host.storage import chunks_of
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.pieces import Acknowledgement, Piece, ShardStore, read_index, seal, unseal
from sshmr.worker.shuffle.runs import Block, Run, read_blocks

Outputs = Sequence[Tuple[str, str, str]]  # each one's task, attempt and version
Small = Tuple[Outputs, bytes]  # a bundle that travels in a message


class Packed(TypedDict):
    size: int
    plain: int  # its size before compression
    digest: str


@contextmanager
def _own_pieces(context: Context, outputs: Outputs, partitions: list[int]) -> Iterator[list[Piece]]:
    """Gives the pieces of this host's attempts. Damage found meanwhile names its attempt."""
    try:
        yield [
            Piece(task, version, *entry)
            for task, attempt, version in outputs
            for entry in read_index(context.workspace.path("out", attempt), partitions).items()
        ]
    except Damaged as error:
        error.culprit["attempt"] = os.path.basename(error.details["file"])
        raise


def _checked_blocks(context: Context, pieces: list[Piece]) -> Iterator[Block]:
    return context.stepping(read_blocks(run for piece in pieces for run in piece.runs))


def pack(
    context: Context, name: str, outputs: Outputs, partitions: list[int], compress: bool
) -> Packed:
    """Writes a bundle into the outbox."""
    with _open(path := context.workspace.path("outbox", name), "wb", compress) as bundle:
        digest = _write_bundle(context, bundle, outputs, partitions)
        plain = bundle.tell()
    return {"size": os.path.getsize(path), "plain": plain, "digest": digest}


def pack_small(context: Context, outputs: Outputs, partitions: list[int]) -> bytes:
    """Returns a bundle that is small enough to travel in a message."""
    _write_bundle(context, bundle := io.BytesIO(), outputs, partitions)
    return bundle.getvalue()


def _write_bundle(
    context: Context, bundle: IO[bytes], outputs: Outputs, partitions: list[int]
) -> str:
    """Writes a header and the runs, and returns the header's digest, which covers the runs'.

    The runs are checked as they are copied, so any damage that a receiver finds came on the way.
    """
    with _own_pieces(context, outputs, partitions) as pieces:
        header = seal({"pieces": [(*p[:3], [run[2:] for run in p.runs]) for p in pieces]})
        bundle.write(header)
        for block in _checked_blocks(context, pieces):
            bundle.writelines(block)
    return hashlib.sha256(header).hexdigest()


def _open(path: str, mode: str, compressed: bool) -> IO[bytes]:
    if compressed:
        return cast("IO[bytes]", gzip.open(path, mode, compresslevel=1))
    return open(path, mode)


def adopt(context: Context, shard: str, outputs: Outputs, partitions: list[int]) -> Acknowledgement:
    """Checks a host's own pieces like any others, and enters them where they are."""
    with _own_pieces(context, outputs, partitions) as pieces:
        deque(_checked_blocks(context, pieces), maxlen=0)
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
    store = ShardStore(context.workspace, shard)
    arrived, path = context.workspace.path("inbox", name), store.path(name)
    try:
        if compressed or guarded:
            with _open(arrived, "rb", compressed) as source, open(path, "xb") as target:
                target.writelines(context.stepping(chunks_of(source)))
            os.unlink(arrived)
        else:
            os.rename(arrived, path)
    except (FileNotFoundError, EOFError, zlib.error, gzip.BadGzipFile):
        raise Damaged("a copy did not arrive whole", file=arrived) from None
    return store.register(_checked_pieces(context, path, digest, outputs, partitions))


def accept_small(
    context: Context, shard: str, name: str, bundles: Sequence[Small], partitions: list[int]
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
    if (content := unseal(header)) is None or hashlib.sha256(header).hexdigest() != digest:
        raise Damaged("a copy did not arrive whole", file=path)
    # The sender chose the digest too. It must not pass off pieces as another host's, and a
    # partition's number becomes a file name.
    ordered = [[task, version, p] for task, _, version in outputs for p in partitions]
    if [piece[:3] for piece in content["pieces"]] != ordered:
        raise Damaged("a copy holds other pieces than were asked for", file=path)
    pieces, offset = [], len(header)
    for task, version, partition, listed in content["pieces"]:
        runs = []
        for size, *rest in listed:
            runs.append(Run(path, offset, size, *rest))
            offset += size
        pieces.append(Piece(task, version, partition, runs))
    deque(_checked_blocks(context, pieces), maxlen=0)
    return pieces
