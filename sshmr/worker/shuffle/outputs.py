"""A task's partitioned output: one file of runs, and an index of each partition's piece."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict, deque
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

from sshmr.worker.errors import Damaged
from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle.partitioning import SortedPartitions
from sshmr.worker.shuffle.runs import LineBatch, Run, read_blocks, write_run
from sshmr.worker.shuffle.sorting import batch_of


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
    def __init__(self, path: str) -> None:
        self._file = open(path, "xb", buffering=1 << 18)  # noqa: SIM115 (closed by finish)
        self.runs: dict[int, list[Run]] = defaultdict(list)

    def add_run(self, partition: int, batches: Iterable[LineBatch]) -> None:
        if (run := write_run(self._file, batches)).records:
            self.runs[partition].append(run)

    def add_bytes(self, partition: int, chunks: Iterable[bytes], records: int) -> None:
        """Stores a piece that is not sorted lines, such as another program's file."""
        run = write_run(self._file, (([chunk], None) for chunk in chunks if chunk))
        self.runs[partition].append(run._replace(records=records))

    def spill(
        self, partitioner: SortedPartitions, lines: list[bytes], counts: Mapping[bytes, int] | None
    ) -> None:
        for partition, ordered in enumerate(partitioner(lines)):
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


def verify(context: Context, runs: Iterable[Run]) -> None:
    deque(context.stepping(read_blocks(runs)), maxlen=0)


def read_index(path: str, partitions: Iterable[int] | None = None) -> dict[int, list[Run]]:
    try:
        with open(path + ".index", "rb") as file:
            index = unseal(file.read())
    except OSError:
        index = None
    if index is None:
        raise Damaged("a task's output is missing or damaged", file=path)
    wanted = map(int, index) if partitions is None else partitions
    return {p: [Run(path, *run) for run in index.get(str(p), ())] for p in wanted}
