"""The per-record work on lines: partition, sort, merge, expand and parse.

There is one order everywhere: bytewise on the whole line with its LF. It keeps a key's lines
together and makes the order of its values repeatable.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import chain, groupby
from operator import add, itemgetter
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence
from zlib import crc32

from sshmr.worker.shuffle.runs import Batch, split_lines

EXPANDED_BYTES = 1 << 18
PILED_LINES = 1 << 15
_NOT_SEPARATORS = bytes(set(range(256)) - set(b"\t\n"))


class Partitioner(NamedTuple):
    partitions: int
    # The part of a line that decides its partition. None is the first field, the hot case.
    key: Callable[[bytes], bytes] | None = None
    boundaries: Sequence[bytes] | None = None  # for key ranges instead of hashing

    def sorted_partitions(self, lines: list[bytes]) -> list[list[bytes]]:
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


def sort(lines: list[bytes]) -> None:
    """Many lines whose first bytes vary are dealt into piles, each small enough for the cache."""
    if len(lines) < PILED_LINES or not _first_bytes_vary(lines):
        return lines.sort()
    piles: list[list[bytes]] = [[] for _ in range(256)]
    for line in lines:
        piles[line[0]].append(line)
    lines.clear()
    for pile in piles:
        pile.sort()
        lines += pile
        pile.clear()


def _first_bytes_vary(lines: list[bytes]) -> bool:
    sample = [line[0] for line in lines[:: len(lines) // 128]]
    return max(Counter(sample).values()) < len(sample) / 4


def cut(lines: list[bytes], boundaries: Sequence[bytes]) -> Iterator[tuple[int, int]]:
    """The slice of sorted lines in each range. A boundary starts its range."""
    edges = [0, *(bisect_left(lines, boundary) for boundary in boundaries), len(lines)]
    return zip(edges, edges[1:])


def cut_batches(
    batches: Iterable[Batch], boundaries: Sequence[bytes]
) -> Iterator[tuple[int, Iterator[Batch]]]:
    """A sorted stream as one stream per range that it reaches."""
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


class _Cursor:
    """The unmerged head of one run. A repeated line carries its count after its LF."""

    def __init__(self, blocks: Iterable[tuple[bytes, bytes]]) -> None:
        self._blocks = iter(blocks)
        self._low_water = 0
        self.records: list[bytes] = []
        self.counted = False
        self.exhausted = False

    def top_up(self) -> None:
        # Topping up before the head is empty lets every run advance in each round.
        if self.exhausted or len(self.records) > self._low_water:
            return
        text, numbers = next(self._blocks, (b"", b""))
        lines = split_lines(text)
        self.exhausted = not lines
        self.counted |= bool(numbers)
        self._low_water = len(lines) // 2
        self.records += map(add, lines, numbers.split()) if numbers else lines


def merge(runs: Iterable[Iterable[tuple[bytes, bytes]]]) -> Iterator[Batch]:
    """Merges runs of blocks, holding about a block and a half of each."""
    cursors = [_Cursor(run) for run in runs]
    while cursors:
        for cursor in cursors:
            cursor.top_up()
        ends = [_line_of(c.records[-1]) for c in cursors if not c.exhausted]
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


def _line_of(record: bytes) -> bytes:
    return record.rstrip(b"0123456789")


def _separate_counts(records: list[bytes]) -> Batch:
    lines: list[bytes] = []
    counts: list[int] = []
    previous = None
    for record in records:
        line = record.rstrip(b"0123456789")
        count = int(record[len(line) :] or 1)
        if line == previous:
            counts[-1] += count
        else:
            lines.append(line)
            counts.append(count)
            previous = line
    return lines, counts


def expand(batches: Iterable[Batch]) -> Iterator[bytes]:
    """Writes the repeats out, in blocks of bounded size."""
    return chain.from_iterable(
        _repeat(lines, counts) if counts else _join(lines) for lines, counts in batches
    )


def _join(lines: list[bytes]) -> Iterator[bytes]:
    for start in range(0, len(lines), 2048):
        yield b"".join(lines[start : start + 2048])


def _repeat(lines: list[bytes], counts: list[int]) -> Iterator[bytes]:
    block = bytearray()
    for line, count in zip(lines, counts):
        if len(line) * count > EXPANDED_BYTES:
            if block:
                yield bytes(block)
                block.clear()
            per_block = max(1, EXPANDED_BYTES // len(line))
            whole_blocks, count = divmod(count, per_block)
            full = line * per_block
            yield from (full for _ in range(whole_blocks))
        block += line * count
        if len(block) >= EXPANDED_BYTES:
            yield bytes(block)
            block.clear()
    if block:
        yield bytes(block)


def keys_and_integers(block: bytes) -> tuple[list[bytes], list[int]] | None:
    """Parses `key TAB digits` lines with no Python code per line. None if any line is otherwise."""
    separators = block.translate(None, _NOT_SEPARATORS)
    if separators != b"\t\n" * (len(separators) // 2):
        return None
    fields = block.replace(b"\n", b"\t").split(b"\t")
    values = fields[1::2]
    # int() alone would also take 1_000, and take quadratic time over a very long number.
    plain = b"".join(values).isdigit() and all(values) and max(map(len, values)) < 4000
    return (fields[0:-1:2], list(map(int, values))) if plain else None
