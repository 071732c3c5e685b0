"""Merges sorted runs within a budget of memory, in several passes where they are too many."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections import deque
from operator import add
from typing import Iterable, Iterator, Sequence

from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle import runs as run_files
from sshmr.worker.shuffle.runs import Block, LineBatch, Run, read_blocks, split_lines, write_run
from sshmr.worker.shuffle.sorting import LINE_OVERHEAD

EXPANDED_BYTES = 1 << 18
MAX_FAN_IN = 200  # below every system's default limit on open files
SMALL_RUN_BYTES = 1 << 14  # such a run is read whole, and so keeps no file open
_DIGITS = b"0123456789"


class _Cursor:
    """The unmerged head of one run. A repeated line carries its count after its LF."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self._blocks = iter(blocks)
        self._low_water = 0
        self.records: list[bytes] = []
        self.counted = self.exhausted = False

    def top_up(self) -> None:
        # Topping up before the head is empty lets every run advance in each round.
        if not self.exhausted and len(self.records) <= self._low_water:
            self.take(next(self._blocks, (b"", b"", b"")))

    def take(self, block: Block) -> None:
        _, text, numbers = block
        lines = split_lines(text)
        self.exhausted = not lines
        self.counted |= bool(numbers)
        self._low_water = len(lines) // 2
        self.records += map(add, lines, numbers.split()) if numbers else lines


def merge(runs: Iterable[Iterable[Block]]) -> Iterator[LineBatch]:
    """Merges runs of blocks, holding about a block and a half of each."""
    return _merge([_Cursor(run) for run in runs])


def _open_and_merge(runs: Sequence[Run]) -> Iterator[LineBatch]:
    """Merges stored runs. The small ones become one, since each cursor slows every round."""
    small = _Cursor(())
    for block in read_blocks(sorted(run for run in runs if run.size <= SMALL_RUN_BYTES)):
        small.take(block)
    small.records.sort()
    small.exhausted = True
    large = [_Cursor(read_blocks([run])) for run in runs if run.size > SMALL_RUN_BYTES]
    return _merge([*large, small])


def _merge(cursors: list[_Cursor]) -> Iterator[LineBatch]:
    while cursors:
        for cursor in cursors:
            cursor.top_up()
        ends = [c.records[-1].rstrip(_DIGITS) for c in cursors if not c.exhausted]
        # Counts are digits, so this is above every copy of the lowest last line.
        limit = min(ends) + b":" if ends else None
        records: list[bytes] = []
        for cursor in cursors:
            taken = len(cursor.records) if limit is None else bisect_right(cursor.records, limit)
            records += cursor.records[:taken]
            del cursor.records[:taken]
        records.sort()  # finds the sorted stretches and merges them in C
        if records:
            yield _separate_counts(records) if any(c.counted for c in cursors) else (records, None)
        cursors = [cursor for cursor in cursors if cursor.records or not cursor.exhausted]


def _separate_counts(records: list[bytes]) -> LineBatch:
    lines: list[bytes] = []
    counts: list[int] = []
    for record in records:
        line = record.rstrip(_DIGITS)
        count = int(record[len(line) :] or 1)
        if lines and line == lines[-1]:
            counts[-1] += count
        else:
            lines.append(line)
            counts.append(count)
    return lines, counts


def expand(batches: Iterable[LineBatch]) -> Iterator[bytes]:
    """Writes the repeats out, in blocks of bounded size."""
    for lines, counts in batches:
        if not counts:
            yield from (b"".join(lines[at : at + 2048]) for at in range(0, len(lines), 2048))
            continue
        block = bytearray()
        for line, count in zip(lines, counts):
            while count:
                times = min(count, 1 + EXPANDED_BYTES // len(line))
                block += line * times
                count -= times
                if len(block) >= EXPANDED_BYTES:
                    yield bytes(block)
                    block.clear()
        if block:
            yield bytes(block)


def widest_merge(runs: Sequence[Run], budget: float) -> int:
    """Says how many of the first runs can be merged at once."""
    files = 0
    for width, run in enumerate(runs):
        if run.size <= SMALL_RUN_BYTES:  # a count of repeats takes at least two bytes
            budget -= 2 * run.size + 2 * LINE_OVERHEAD * min(run.records, run.size // 2)
        else:
            budget -= 6 * min(run.size * 2, max(run_files.BLOCK_BYTES, run.widest))
            files += 1
        if (budget < 0 or files > MAX_FAN_IN) and width >= 2:
            return width
    return len(runs)


def merge_runs(context: Context, runs: Sequence[Run], budget: float) -> Iterator[LineBatch]:
    """Yields the runs' lines in order. Where they are too many, the smallest are merged first."""
    queue = deque(sorted(runs, key=lambda run: run.size))
    scratch: set[str] = set()
    while (width := widest_merge(queue, budget)) < len(queue):
        # The last pass can be full, so no more is merged twice than has to be.
        group = [queue.popleft() for _ in range(min(width, len(queue) - width + 1))]
        with open(os.path.join(context.scratch, f"{os.urandom(8).hex()}.run"), "xb") as file:
            queue.append(write_run(file, context.stepping(_open_and_merge(group))))
        scratch.add(file.name)
        for run in group:
            if run.path in scratch:
                os.unlink(run.path)

    share = sum(run.size for run in runs) / max(1, sum(run.records for run in runs))
    for lines, counts in _open_and_merge(queue):
        context.merged += sum(counts) if counts else len(lines)
        context.done = int(share * context.merged)
        yield lines, counts
