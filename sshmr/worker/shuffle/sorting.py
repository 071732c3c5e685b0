"""Sorting more than fits in memory: buffers that spill as runs, and a merge of bounded width."""

from __future__ import annotations

import os
import sys
import tempfile
from collections import Counter, deque
from itertools import islice
from typing import Callable, Iterator, Mapping, Optional, Sequence

from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle import kernel
from sshmr.worker.shuffle.runs import BLOCK_BYTES, Batch, Run, read_blocks, write_run

LINE_OVERHEAD = sys.getsizeof(b"") + 32  # the object, its padding, and two lists' pointers
COUNTED_LINE_OVERHEAD = LINE_OVERHEAD + 100  # and a dict entry, with room to grow
TRIAL_LINES = 50_000
MAX_FAN_IN = 200  # below every system's default limit on open files

Spill = Callable[["list[bytes]", Optional[Mapping[bytes, int]]], None]


def batch_of(lines: list[bytes], counts: Mapping[bytes, int] | None) -> Batch:
    return lines, list(map(counts.__getitem__, lines)) if counts else None


def bytes_added(table: dict[bytes, int], known: int) -> int:
    """The memory that a table's entries take, less its first `known`."""
    new = len(table) - known
    return sum(map(len, islice(reversed(table), new))) + new * COUNTED_LINE_OVERHEAD


class LineBuffer:
    """Holds lines up to a budget. Where they repeat, it holds each once, with a count."""

    def __init__(self, budget: float, spill: Spill) -> None:
        self._budget = budget
        self._spill = spill
        self._reset()

    def _reset(self) -> None:
        self._lines: list[bytes] = []
        self._counts: Counter[bytes] | None = Counter()
        self._seen = self._used = 0

    def add(self, lines: list[bytes], size: int) -> None:
        if (counts := self._counts) is None:
            self._lines += lines
            self._used += size + LINE_OVERHEAD * len(lines)
        else:
            before = len(counts)
            counts.update(lines)
            self._used += bytes_added(counts, before)
            self._seen += len(lines)
            if self._seen >= TRIAL_LINES and len(counts) > 0.8 * self._seen:
                self._lines, self._counts = list(counts.elements()), None
        if self._used > self._budget:
            self.flush()

    def flush(self) -> None:
        counts, repeats = self._counts, self._seen > len(self._counts or ())
        lines = list(counts) if counts else self._lines
        self._reset()
        if lines:
            self._spill(lines, counts if repeats else None)


def _memory_to_merge(run: Run) -> int:
    return 6 * min(run.size * 2, max(BLOCK_BYTES, run.widest))


def widest_merge(runs: Sequence[Run] | deque[Run], budget: float) -> int:
    """How many of the first runs can be merged at once."""
    width = 0
    for run in islice(runs, MAX_FAN_IN):
        budget -= _memory_to_merge(run)
        if budget < 0 and width >= 2:
            break
        width += 1
    return width


def merge_to_file(context: Context, runs: Sequence[Run], path: str) -> Run:
    def batches() -> Iterator[Batch]:
        for batch in kernel.merge(map(read_blocks, runs)):
            context.steps += 1
            yield batch

    with open(path, "wb") as file:
        return write_run(file, batches())


def merge_runs(context: Context, runs: Sequence[Run], budget: float) -> Iterator[Batch]:
    """The runs' lines in order. Where they are too many, the smallest are merged first."""
    queue = deque(sorted(runs, key=lambda run: run.size))
    scratch: set[str] = set()
    while (width := widest_merge(queue, budget)) < len(queue):
        # The last pass can be full, so no more is merged twice than has to be.
        group = [queue.popleft() for _ in range(min(width, len(queue) - width + 1))]
        descriptor, path = tempfile.mkstemp(".run", dir=context.scratch)
        os.close(descriptor)
        queue.append(merge_to_file(context, group, path))
        scratch.add(path)
        for run in group:
            if run.path in scratch:
                os.unlink(run.path)

    share = sum(run.size for run in runs) / max(1, sum(run.records for run in runs))
    for lines, counts in kernel.merge(map(read_blocks, queue)):
        context.merged += sum(counts) if counts else len(lines)
        context.done = int(share * context.merged)
        yield lines, counts
