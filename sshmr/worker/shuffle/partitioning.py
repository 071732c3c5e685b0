"""Which partition a line belongs to: by the hash of its key, or by key ranges."""

from __future__ import annotations

from bisect import bisect_left
from itertools import groupby
from operator import itemgetter
from typing import Callable, Iterable, Iterator, Sequence
from zlib import crc32

from sshmr.worker.shuffle.runs import LineBatch
from sshmr.worker.shuffle.sorting import sort

SortedPartitions = Callable[["list[bytes]"], "list[list[bytes]]"]  # deals lines out, in order


class Partitioner:
    """`key` gives what decides a line's partition: by default, and quickest, its first field."""

    def __init__(
        self,
        partitions: int,
        key: Callable[[bytes], bytes] | None = None,
        boundaries: Sequence[bytes] | None = None,  # for key ranges instead of hashing
    ) -> None:
        self.partitions, self.key, self.boundaries = partitions, key, boundaries

    def __call__(self, lines: list[bytes]) -> list[list[bytes]]:
        if self.boundaries is not None or self.partitions == 1:
            sort(lines)
            return [lines[low:high] for low, high in cut(lines, self.boundaries or ())]
        count = self.partitions
        buckets: list[list[bytes]] = [[] for _ in range(count)]
        if (key := self.key) is None:
            for line in lines:  # with no tab, find gives -1 and so drops just the LF
                buckets[crc32(line[: line.find(9)]) % count].append(line)
        else:
            for line in lines:
                buckets[crc32(key(line)) % count].append(line)
        for bucket in buckets:
            sort(bucket)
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
