"""Pieces on disk: as a task writes them, as they cross the network, and as a shard holds them.

A task's output is one file of runs, with an index of each partition's piece. A bundle is the
partition file that crosses the network: several pieces for one shard. A shard has one table for
each of its partitions, which lists the pieces that have arrived.
"""

from __future__ import annotations

import gzip
import hashlib
import io
import json
import os
import zlib
from collections import defaultdict, deque
from contextlib import contextmanager, suppress
from typing import IO, Any, Iterable, Iterator, Mapping, NamedTuple, Sequence, TypedDict, cast

from sshmr.worker.errors import Damaged
from sshmr.worker.host.storage import chunks_of, digest_of
from sshmr.worker.runtime.context import Context
from sshmr.worker.runtime.workspace import Workspace, make_folders
from sshmr.worker.shuffle.runs import Block, LineBatch, Run, read_blocks, write_run
from sshmr.worker.shuffle.sorting import SortedPartitions, batch_of, deal


class Piece(NamedTuple):
    """One task's output for one partition."""

    task: str
    version: str
    partition: int
    runs: Sequence[Run]


def tally(pieces: Iterable[tuple[int, Sequence[Run]]]) -> tuple[int, int, str]:
    """Sums records, bytes and digests, so that all that was sent can be compared with all read."""
    records = size = total = 0
    for partition, runs in pieces:
        for run in runs:
            records += run.records
            size += run.size
            label = f"{partition} {run.records} {run.digest}".encode()
            total += int.from_bytes(hashlib.sha256(label).digest(), "big")
    return records, size, f"{total % 2**256:064x}"


def seal(content: object) -> bytes:
    """Returns one line of JSON behind its own digest."""
    text = json.dumps(content, separators=(",", ":")).encode()
    return hashlib.sha256(text).hexdigest().encode() + text + b"\n"


def unseal(line: bytes) -> Any:
    """Returns what was sealed, or None if the line is damaged."""
    text = line[64:].rstrip(b"\n")
    intact = hashlib.sha256(text).hexdigest().encode() == line[:64]
    return json.loads(text) if intact else None


class OutputWriter:
    def __init__(self, path: str, partitioner: SortedPartitions = deal) -> None:
        self._partitioner = partitioner
        self._file = open(path, "xb", buffering=1 << 18)  # noqa: SIM115 (closed by finish)
        self.runs: dict[int, list[Run]] = defaultdict(list)

    def add_run(self, partition: int, batches: Iterable[LineBatch]) -> None:
        if (run := write_run(self._file, batches)).records:
            self.runs[partition].append(run)

    def add_bytes(self, partition: int, chunks: Iterable[bytes], records: int) -> None:
        """Stores a piece that is not sorted lines, such as another program's file."""
        run = write_run(self._file, (([chunk], None) for chunk in chunks if chunk))
        self.runs[partition].append(run._replace(records=records))

    def spill(self, lines: list[bytes], counts: Mapping[bytes, int] | None) -> None:
        for partition, ordered in enumerate(self._partitioner(lines)):
            if ordered:
                self.add_run(partition, [batch_of(ordered, counts)])

    def finish(self) -> tuple[int, int, str]:
        self._file.close()
        produced = tally(self.runs.items())
        listed = {str(p): [run[1:] for run in runs] for p, runs in self.runs.items()}
        with open(self._file.name + ".index", "xb") as index:
            index.write(seal({**listed, "version": produced[2]}))
        return produced


def read_bytes(run: Run) -> Iterator[bytes]:
    """Yields the chunks that `add_bytes` stored, checked as they are read."""
    return (chunk for _, chunk, _ in read_blocks([run]))


def read_index(
    path: str, partitions: Iterable[int] | None = None
) -> tuple[dict[int, list[Run]], str]:
    """Returns the runs of an output's partitions, and its version."""
    with suppress(OSError), open(path + ".index", "rb") as file:
        if (index := unseal(file.read())) is not None:
            version = index.pop("version", None)  # which earlier releases left out
            wanted = map(int, index) if partitions is None else partitions
            runs = {p: [Run(path, *run) for run in index.get(str(p), ())] for p in wanted}
            whole = ((int(p), [Run(path, *run) for run in listed]) for p, listed in index.items())
            return runs, version or tally(whole)[2]
    raise Damaged("a task's output is missing or damaged", file=path)


class Acknowledgement(TypedDict):
    """A receiver's word that it has checked and stored some pieces."""

    records: dict[int, int]  # by partition
    size: int


class ShardStore:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self._folder = make_folders(workspace.path("shards"), name)

    def path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def register(self, pieces: Iterable[Piece]) -> Acknowledgement:
        """Enters checked pieces in their partitions' tables."""
        by_partition: dict[int, list[Piece]] = defaultdict(list)
        for piece in pieces:
            by_partition[piece.partition].append(piece)
        receipt: Acknowledgement = {"records": {}, "size": 0}
        for partition, group in by_partition.items():
            # One write, behind a line end, so that a torn entry cannot spoil the next one.
            with open(self.path(f"{partition}.table"), "ab") as table:
                table.write(b"\n" + seal({"pieces": [(p.task, p.version, p.runs) for p in group]}))
            runs = [run for piece in group for run in piece.runs]
            receipt["records"][partition] = sum(run.records for run in runs)
            receipt["size"] += sum(run.size for run in runs)
        return receipt

    def runs_to_reduce(
        self, partitions: Iterable[int], producers: tuple[int, str, dict[str, str]] | None
    ) -> tuple[list[Run], tuple[int, int, str]]:
        """Returns the runs of each task's latest piece, and their tally.

        Invariant 6: they must be those of the scheduler's Producers.
        """
        consumed: list[tuple[int, list[Run]]] = []
        for partition in partitions:
            pieces = {}
            with suppress(FileNotFoundError), open(self.path(f"{partition}.table"), "rb") as table:
                for entry in filter(None, map(unseal, table)):
                    # Earlier releases also entered merged copies, which can be passed over.
                    for task, version, runs in entry.get("pieces", ()):
                        if not producers or producers[2].get(task, version) == version:
                            pieces[task] = version, [Run(*run) for run in runs]
            total = sum(int(version, 16) for version, _ in pieces.values()) % 2**256
            if producers and (len(pieces), total) != (producers[0], int(producers[1], 16)):
                raise Damaged("a partition lost pieces that had arrived")
            consumed += ((partition, pieces[task][1]) for task in sorted(pieces))
        return [run for _, runs in consumed for run in runs], tally(consumed)


class Packed(TypedDict):
    size: int
    plain: int  # its size before compression
    digest: str


@contextmanager
def _own_pieces(
    context: Context, attempts: list[str], partitions: list[int]
) -> Iterator[list[Piece]]:
    """Gives the pieces of this host's attempts. Damage found meanwhile names its attempt."""
    try:
        pieces: list[Piece] = []
        for attempt in attempts:
            runs, version = read_index(context.workspace.path("out", attempt), partitions)
            pieces += (Piece(attempt.rpartition("-")[0], version, *entry) for entry in runs.items())
        yield pieces
    except Damaged as error:
        error.culprit["attempt"] = os.path.basename(error.details["file"])
        raise


def _checked_blocks(context: Context, pieces: list[Piece]) -> Iterator[Block]:
    return context.stepping(read_blocks(run for piece in pieces for run in piece.runs))


def pack(
    context: Context, name: str, attempts: list[str], partitions: list[int], compress: bool
) -> Packed:
    """Writes a bundle into the outbox."""
    with _open(path := context.workspace.path("outbox", name), "wb", compress) as bundle:
        digest = _write_bundle(context, bundle, attempts, partitions)
        plain = bundle.tell()
    return {"size": os.path.getsize(path), "plain": plain, "digest": digest}


def pack_small(context: Context, attempts: list[str], partitions: list[int]) -> bytes:
    """Returns a bundle that is small enough to travel in a message."""
    _write_bundle(context, bundle := io.BytesIO(), attempts, partitions)
    return bundle.getvalue()


def _write_bundle(
    context: Context, bundle: IO[bytes], attempts: list[str], partitions: list[int]
) -> str:
    """Writes a header and the runs, and returns the header's digest, which covers the runs'.

    The runs are checked as they are copied, so any damage that a receiver finds came on the way.
    """
    with _own_pieces(context, attempts, partitions) as pieces:
        header = seal({"pieces": [(*p[:3], [run[2:] for run in p.runs]) for p in pieces]})
        bundle.write(header)
        for block in _checked_blocks(context, pieces):
            bundle.writelines(block)
    return digest_of([header])


def _open(path: str, mode: str, compressed: bool) -> IO[bytes]:
    if compressed:
        return cast("IO[bytes]", gzip.open(path, mode, compresslevel=1))
    return open(path, mode)


def adopt(
    context: Context, shard: str, attempts: list[str], partitions: list[int]
) -> Acknowledgement:
    """Checks a host's own pieces like any others, and enters them where they are."""
    with _own_pieces(context, attempts, partitions) as pieces:
        deque(_checked_blocks(context, pieces), maxlen=0)
    return ShardStore(context.workspace, shard).register(pieces)


def accept(
    context: Context,
    shard: str,
    name: str,
    digest: str,
    order: str,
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
    return store.register(_checked_pieces(context, path, digest, order, partitions))


def accept_small(
    context: Context, shard: str, name: str, bundles: list[tuple[str, bytes]], partitions: list[int]
) -> Acknowledgement:
    """Stores and checks bundles that came in the request itself."""
    store, pieces = ShardStore(context.workspace, shard), []
    for index, (order, content) in enumerate(bundles):
        with open(path := store.path(f"{name}-{index}"), "xb") as bundle:
            bundle.write(content)
        digest = digest_of([content[: content.find(b"\n") + 1]])
        pieces += _checked_pieces(context, path, digest, order, partitions)
    return store.register(pieces)


def digest_of_names(names: Sequence[Sequence[str]]) -> str:
    """Stands for a bundle's tasks and versions in the `order` that its receiver gets."""
    return seal(names)[:64].decode()


def _checked_pieces(
    context: Context, path: str, digest: str, order: str, partitions: list[int]
) -> list[Piece]:
    with open(path, "rb") as bundle:
        header = bundle.readline(256 << 20)
    if (content := unseal(header)) is None or digest_of([header]) != digest:
        raise Damaged("a copy did not arrive whole", file=path)
    # The sender chose the digest too. It must not pass off pieces as another host's, and a
    # partition's number becomes a file name.
    names = [piece[:2] for piece in content["pieces"][:: len(partitions)]]
    ordered = [[*name, partition] for name in names for partition in partitions]
    if digest_of_names(names) != order or [piece[:3] for piece in content["pieces"]] != ordered:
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
