"""Sorts lines in memory, and spills them when they outgrow their budget.

There is one order everywhere: bytewise on the whole line with its LF. It keeps a key's lines
together and makes the order of its values repeatable.
"""

from __future__ import annotations

import sys
from collections import Counter
from itertools import islice
from typing import Callable, Mapping, Optional

from sshmr.worker.shuffle.runs import LineBatch

LINE_OVERHEAD = sys.getsizeof(b"") + 32  # the object, its padding, and two lists' pointers
COUNTED_LINE_OVERHEAD = LINE_OVERHEAD + 100  # and a dict entry, with room to grow
TRIAL_LINES = 50_000
PILED_LINES = 1 << 15

Spill = Callable[["list[bytes]", Optional[Mapping[bytes, int]]], None]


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


def sort(lines: list[bytes]) -> None:
    """Sorts in place. Many lines are first dealt into piles that fit the processor's cache."""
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
