"""Combines pairs before they are encoded, so that encoding costs once per key, not per record."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from contextlib import contextmanager
from itertools import chain, islice, repeat
from typing import Any, Callable, Iterable, Iterator, Sequence, Tuple

from sshmr.worker.codec.keys import encode_key
from sshmr.worker.operators.batches import BATCH_BYTES, BATCH_RECORDS, PairBatch, footprint

Columns = Tuple[Sequence[Any], Sequence[Any]]  # keys, and a value for each
Combine = Callable[[Iterable[Tuple[Any, Iterable[Any]]]], Columns]

ENTRY_BYTES = 100  # in a dict, with room to grow
LIST_BYTES = 90
# Values are combined while the processor's cache still holds them, once there are enough per key.
CHECKED_EVERY = 16 * BATCH_RECORDS
VALUES_PER_KEY = 32
COMBINED_AT_ONCE = 1 << 16


class MeasuredDict:
    """Tracks the memory of a growing dict: its keys, and a fixed amount for each entry."""

    def __init__(self, table: dict[Any, Any], per_entry: int = ENTRY_BYTES) -> None:
        self.entries, self._per_entry = table, per_entry
        self._known = self._size = 0

    def measure(self) -> int:
        if (new := len(self.entries) - self._known) > 0:
            keys = list(islice(reversed(self.entries), new))
            self._size += footprint(keys) + new * self._per_entry
            self._known += new
        return self._size

    def drain(self) -> Iterator[tuple[list[Any], list[Any]]]:
        """Empties the dict in batches. Each is freed as it is taken."""
        count = len(self.entries)
        step = max(1, min(BATCH_RECORDS, BATCH_BYTES * count // (self.measure() or 1)))
        keys, values = list(self.entries), list(self.entries.values())
        self.entries.clear()
        while keys:
            yield keys[-step:], values[-step:]
            del keys[-step:], values[-step:]
        self._known = self._size = 0


@contextmanager
def hashing(keys: Iterable[Any]) -> Iterator[None]:
    """Turns the TypeError for a key such as a list into the codec's advice."""
    try:
        yield
    except TypeError:
        deque(map(encode_key, keys), maxlen=0)
        raise


class CombiningBuffer:
    """Holds values by key, and combines them when they are many or memory runs short."""

    def __init__(self, combine: Combine) -> None:
        self._combine = combine
        self._groups: dict[Any, list[Any]] = defaultdict(list)
        self._ones: Counter[Any] = Counter()
        self._measured_groups = MeasuredDict(self._groups, ENTRY_BYTES + LIST_BYTES)
        self._measured_ones = MeasuredDict(self._ones)
        self._held = self._value_bytes = 0

    def combined(self, batches: Iterable[PairBatch], budget: float) -> Iterator[Columns]:
        """Yields what the pairs come down to, holding at most `budget` bytes of them."""
        added = 0
        for keys, values, ones, _ in batches:
            with hashing(chain(keys, ones)):
                self._ones.update(ones)
                self.add(keys, values)
            before, added = added, added + len(keys) + len(ones)
            is_due = before // CHECKED_EVERY < added // CHECKED_EVERY
            if is_due and self._held > VALUES_PER_KEY * len(self._groups):
                self._compact()
            if not self.fits(budget):
                yield from self.drain()
        yield from self.drain()

    def add(self, keys: Sequence[Any], values: Sequence[Any]) -> None:
        deque(map(list.append, map(self._groups.__getitem__, keys), values), maxlen=0)
        self._held += len(values)
        self._value_bytes += footprint(values)

    def fits(self, budget: float) -> bool:
        """Tells whether it is within the budget, after combining if that could make room."""
        key_bytes = self._measured_groups.measure() + self._measured_ones.measure()
        if key_bytes + self._value_bytes <= budget:
            return True
        if key_bytes < 0.75 * budget and self._held > len(self._groups):
            self._compact()
        return key_bytes + self._value_bytes < 0.75 * budget

    def _compact(self) -> None:
        groups = self._groups
        for key in [key for key, values in groups.items() if len(values) > 1]:
            groups[key] = list(self._combine([(key, groups[key])])[1])
        values = list(chain.from_iterable(groups.values()))
        self._held, self._value_bytes = len(values), footprint(values)

    def drain(self) -> Iterator[Columns]:
        ones = self._ones
        for keys, lists in self._measured_groups.drain():
            for key, values in zip(keys, lists) if ones else ():
                if key in ones and ones[key] <= COMBINED_AT_ONCE:
                    values += repeat(1, ones.pop(key))
            yield self._combine((key, values) for key, values in zip(keys, lists) if values)
        for keys, counts in self._measured_ones.drain():
            yield self._combine(_in_slices(keys, counts))
        self._held = self._value_bytes = 0


def _in_slices(keys: list[Any], counts: list[int]) -> Iterable[tuple[Any, Iterable[int]]]:
    """Returns each key with its ones, in several groups if a combiner could not hold them all."""
    if max(counts) <= COMBINED_AT_ONCE:
        return zip(keys, map(repeat, repeat(1), counts))
    return (
        (key, repeat(1, min(COMBINED_AT_ONCE, count - start)))
        for key, count in zip(keys, counts)
        for start in range(0, count, COMBINED_AT_ONCE)
    )
