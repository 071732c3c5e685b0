"""The external sort: lines are sorted in memory, into partitions by the hash or the range of their
keys, and the runs are merged within a budget, in several passes where they are too many.

There is one order everywhere: bytewise on the whole line with its LF. It keeps a key's lines
together and makes the order of its values repeatable.
"""

from __future__ import annotations

import os
import sys
from bisect import bisect_left, bisect_right
from collections import Counter, deque
from itertools import accumulate, chain, groupby, islice
from operator import add, itemgetter
from typing import Callable, Iterable, Iterator, Mapping, Sequence
from zlib import crc32

from sshmr.worker.runtime.context import Context
from sshmr.worker.shuffle import runs as run_files
from sshmr.worker.shuffle.runs import Block, LineBatch, Run, read_blocks, split_lines, write_run

LINE_OVERHEAD = sys.getsizeof(b"") + 32  # the object, its padding, and two lists' pointers
COUNTED_LINE_OVERHEAD = LINE_OVERHEAD + 100  # and a dict entry, with room to grow
TRIAL_LINES = 50_000
PILE_STRIDE = 2000  # between the lines whose first bytes tell whether piles would help

Spill = Callable[["list[bytes]", "Mapping[bytes, int] | None"], None]
SortedPartitions = Callable[["list[bytes]"], "list[list[bytes]]"]  # deals lines out, in order
EXPANDED_BYTES = 1 << 18
MAX_FAN_IN = 200  # below every system's default limit on open files
SMALL_RUN_BYTES = 1 << 14  # such a run is read whole, and so keeps no file open
_DIGITS = b"0123456789"


def batch_of(lines: list[bytes], counts: Mapping[bytes, int] | None) -> LineBatch:
    return lines, list(map(counts.__getitem__, lines)) if counts else None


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

    def add(self, lines: list[bytes], size: int | None = None) -> None:
        """Takes lines, and spills if it is full. `size` is about their bytes, where known."""
        if (counts := self._counts) is None:
            self._lines += lines
            self._used += (size or sum(map(len, lines))) + LINE_OVERHEAD * len(lines)
        else:
            before = len(counts)
            counts.update(lines)
            new = list(islice(reversed(counts), len(counts) - before))
            self._used += sum(map(len, new)) + COUNTED_LINE_OVERHEAD * len(new)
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


def deal(
    lines: list[bytes],
    partitions: int = 1,
    key: Callable[[bytes], bytes] = bytes,
    boundaries: Sequence[bytes] | None = None,
) -> list[list[bytes]]:
    """Sorts lines into partitions: by the ranges, if there are any, or else by their key's hash."""
    if boundaries is not None or partitions == 1:
        if len({line[0] for line in lines[::PILE_STRIDE]}) > 16:
            piles: list[list[bytes]] = [[] for _ in range(256)]  # each fits the processor's cache
            for line in lines:
                piles[line[0]].append(line)
            lines.clear()
            lines += chain.from_iterable(map(sorted, piles))
        else:
            lines.sort()
        return [lines[low:high] for low, high in cut(lines, boundaries or ())]
    buckets: list[list[bytes]] = [[] for _ in range(partitions)]
    for line in lines:
        buckets[crc32(key(line)) % partitions].append(line)
    for bucket in buckets:
        bucket.sort()
    return buckets


def cut(lines: list[bytes], boundaries: Sequence[bytes]) -> Iterator[tuple[int, int]]:
    """Returns the slice of sorted lines in each range. A boundary starts its range."""
    edges = [0, *(bisect_left(lines, boundary) for boundary in boundaries), len(lines)]
    return zip(edges, edges[1:])


def cut_batches(
    batches: Iterable[LineBatch], boundaries: Sequence[bytes]
) -> Iterator[tuple[int, Iterator[LineBatch]]]:
    """Cuts a sorted stream into one stream for each range that it reaches."""
    slices = (
        (index, (lines[low:high], counts and counts[low:high]))
        for lines, counts in batches
        for index, (low, high) in enumerate(cut(lines, boundaries))
        if low < high
    )
    return ((index, map(itemgetter(1), group)) for index, group in groupby(slices, itemgetter(0)))


def choose_boundaries(sample: Iterable[tuple[bytes, float]], ranges: int) -> list[bytes]:
    """Cuts weighted keys into ranges of about equal weight."""
    ordered = sorted(sample)
    *before, total = accumulate((weight for _, weight in ordered), initial=0.0)
    starts = (bisect_left(before, total * number / ranges) for number in range(1, ranges))
    return [ordered[start][0] for start in starts if start < len(ordered)]


class _Cursor:
    """The unmerged head of one run. A repeated line carries its count after its LF."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self.blocks = iter(blocks)
        self.low_water = 0
        self.records: list[bytes] = []
        self.counted = self.exhausted = False

    def take(self, block: Block) -> None:
        _, text, numbers = block
        lines = split_lines(text)
        self.exhausted = not lines
        self.counted |= bool(numbers)
        self.low_water = len(lines) // 2
        self.records += map(add, lines, numbers.split()) if numbers else lines


def _open_and_merge(runs: Sequence[Run]) -> Iterator[LineBatch]:
    small = read_blocks(sorted(run for run in runs if run.size <= SMALL_RUN_BYTES))
    return merge((read_blocks([run]) for run in runs if run.size > SMALL_RUN_BYTES), small)


def merge(runs: Iterable[Iterable[Block]], small: Iterable[Block] = ()) -> Iterator[LineBatch]:
    """Merges runs of blocks, holding about a block and a half of each, and all the `small` ones."""
    cursors = [joined := _Cursor(()), *map(_Cursor, runs)]
    for block in small:  # which become one run, since each cursor slows every round
        joined.take(block)
    joined.records.sort()
    joined.exhausted = True
    while cursors:
        for cursor in cursors:
            # Topping up before the head is empty lets every run advance in each round.
            if not cursor.exhausted and len(cursor.records) <= cursor.low_water:
                cursor.take(next(cursor.blocks, (b"", b"", b"")))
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
        for path in scratch.intersection(run.path for run in group):
            os.unlink(path)

    share = sum(run.size for run in runs) / max(1, sum(run.records for run in runs))
    for lines, counts in _open_and_merge(queue):
        context.merged += sum(counts) if counts else len(lines)
        context.done = int(share * context.merged)
        yield lines, counts
