"""Pieces on disk: as a task writes them, and as the shard that has received them holds them.

A task's output is one file of runs, with an index of each partition's piece. A shard has one table
for each of its partitions, which lists the pieces that have arrived.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections import defaultdict
from contextlib import suppress
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence, TypedDict

from sshmr.worker.errors import Damaged
from sshmr.worker.runtime.workspace import Workspace, make_folders
from sshmr.worker.shuffle.runs import LineBatch, Run, read_blocks, write_run
from sshmr.worker.shuffle.sorting import Partitioner, SortedPartitions, batch_of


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
    def __init__(self, path: str, partitioner: SortedPartitions | None = None) -> None:
        self._partitioner = partitioner or Partitioner(1).deal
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
        with open(self._file.name + ".index", "xb") as index:
            index.write(seal({p: [run[1:] for run in runs] for p, runs in self.runs.items()}))
        return tally(self.runs.items())


def read_bytes(run: Run) -> Iterator[bytes]:
    """Yields the chunks that `add_bytes` stored, checked as they are read."""
    return (chunk for _, chunk, _ in read_blocks([run]))


def read_index(path: str, partitions: Iterable[int] | None = None) -> dict[int, list[Run]]:
    with suppress(OSError), open(path + ".index", "rb") as file:
        if (index := unseal(file.read())) is not None:
            wanted = map(int, index) if partitions is None else partitions
            return {p: [Run(path, *run) for run in index.get(str(p), ())] for p in wanted}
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
        self, partitions: Iterable[int], wanted: Sequence[Sequence[str]]
    ) -> tuple[list[Run], tuple[int, int, str]]:
        """Returns the runs of exactly the wanted pieces (invariant 6), and their tally."""
        names = {(task, version) for task, version in wanted}
        consumed: list[tuple[int, list[Run]]] = []
        for partition in partitions:
            pieces = {}
            with suppress(FileNotFoundError), open(self.path(f"{partition}.table"), "rb") as table:
                for entry in filter(None, map(unseal, table)):
                    # Earlier releases also entered merged copies, which can be passed over.
                    for task, version, runs in entry.get("pieces", ()):
                        pieces[task, version] = [Run(*run) for run in runs]
            if missing := names - pieces.keys():
                raise Damaged("a partition lost pieces that had arrived", task=min(missing)[0])
            consumed += ((partition, pieces[name]) for name in sorted(names))
        return [run for _, runs in consumed for run in runs], tally(consumed)
