"""Sorts lines in memory, into partitions by the hash or the range of their keys.

There is one order everywhere: bytewise on the whole line with its LF. It keeps a key's lines
together and makes the order of its values repeatable.
"""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections import Counter
from itertools import groupby, islice
from operator import itemgetter
from typing import Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence
from zlib import crc32

from sshmr.worker.shuffle.runs import LineBatch, leading_fields

LINE_OVERHEAD = sys.getsizeof(b"") + 32  # the object, its padding, and two lists' pointers
COUNTED_LINE_OVERHEAD = LINE_OVERHEAD + 100  # and a dict entry, with room to grow
TRIAL_LINES = 50_000

Spill = Callable[["list[bytes]", "Counter[bytes] | None"], None]
SortedPartitions = Callable[["list[bytes]"], "list[list[bytes]]"]  # deals lines out, in order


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


class Partitioner(NamedTuple):
    partitions: int
    key: Callable[[bytes], bytes] = leading_fields(1)  # the part of a line that is hashed
    boundaries: Sequence[bytes] | None = None  # for key ranges instead of hashing

    def deal(self, lines: list[bytes]) -> list[list[bytes]]:
        count, key, boundaries = self
        if boundaries is not None or count == 1:
            lines.sort()
            return [lines[low:high] for low, high in cut(lines, boundaries or ())]
        buckets: list[list[bytes]] = [[] for _ in range(count)]
        for line in lines:
            buckets[crc32(key(line)) % count].append(line)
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
    for index, group in groupby(slices, itemgetter(0)):
        yield index, map(itemgetter(1), group)


def choose_boundaries(sample: Iterable[tuple[bytes, float]], ranges: int) -> list[bytes]:
    """Cuts weighted keys into ranges of about equal weight."""
    ordered = sorted(sample)
    total = sum(weight for _, weight in ordered)
    boundaries: list[bytes] = []
    passed = 0.0
    for key, weight in ordered:
        while len(boundaries) < ranges - 1 and passed >= total * (len(boundaries) + 1) / ranges:
            boundaries.append(key)
        passed += weight
    return boundaries
