"""Gathers Python pairs by key, so that hashing and encoding cost once per key, not per record."""

from __future__ import annotations

import heapq
import time
from collections import Counter, defaultdict
from itertools import chain, islice, repeat
from operator import itemgetter
from sys import getsizeof
from typing import Any, Callable, Iterable, Iterator, Tuple

from sshmr.worker.codec.keys import encode_key, exact_key
from sshmr.worker.codec.values import decode_value, encode_value
from sshmr.worker.errors import Refusal
from sshmr.worker.operators.streams import Pair
from sshmr.worker.shuffle.sorting import LineBuffer

Groups = Iterator[Tuple[Any, Iterable[Any]]]
Combine = Callable[[Any, Iterator[Any]], Iterable[Any]]  # a key's values to fewer values

_IMMUTABLE = frozenset((int, float, str, bytes, bool, type(None)))
_RECORD_BYTES = 44  # a place in a list, and an int
_ENTRY_BYTES = 100  # in a dict, with room to grow
_LIST_BYTES = 90
_BATCH_RECORDS = 8192
_BATCH_BYTES = 1 << 20
_COMBINED_AT_ONCE = 1 << 16
_LINES_AT_ONCE = 1 << 18  # bytes


class _Snapshot(bytes):
    """A mutable value as it was when yielded, since the mapper may go on to change it."""


def _thaw(value: Any) -> Any:
    return decode_value(bytes(value)) if type(value) is _Snapshot else value


def _encoded(value: Any) -> bytes:
    return value if type(value) is _Snapshot else encode_value(value)


def _key_size(key: Any) -> int:
    return getsizeof(key) + (sum(map(_key_size, key)) if type(key) is tuple else 0)


def _newest_bytes(table: dict[Any, Any], known: int, overhead: int) -> int:
    new = len(table) - known
    return sum(map(_key_size, islice(reversed(table), new))) + new * overhead


class PairBuffer:
    def __init__(
        self,
        budget: float,
        combine: Combine | None,
        spill: Callable[[Groups], None],
        note_heavy: Callable[[Any, int], None] | None = None,
    ) -> None:
        self._budget = budget
        self._combine = combine
        self._spill = spill
        self._note_heavy = note_heavy
        self._groups: dict[Any, list[Any]] = defaultdict(list)
        # The commonest value by far is 1. Counting it takes no room, and half the cache misses.
        self._ones: Counter[Any] = Counter()
        self._key_bytes = self._value_bytes = 0
        self._has_snapshots = False

    def consume(self, pairs: Iterator[Pair]) -> Iterator[int]:
        """Yields the number of records in each batch as it is taken."""
        limit = 4
        while True:
            began, before = time.monotonic(), self._key_bytes + self._value_bytes
            taken = self._take(pairs, limit)
            yield taken
            if taken < limit:
                break
            # Batches follow the records' size and pace, so that memory and progress stay current.
            grown = self._key_bytes + self._value_bytes - before
            quick = time.monotonic() - began < 0.05
            limit = min(2 * limit, _BATCH_RECORDS) if quick else max(1, limit // 2)
            limit = max(1, min(limit, taken * _BATCH_BYTES // (grown or 1)))
            if self._key_bytes + self._value_bytes > self._budget:
                self._make_room()
        self._note_longest_lists()
        self._flush()

    def _take(self, pairs: Iterator[Pair], limit: int) -> int:
        groups, ones, keep = self._groups, self._ones, self._keep
        known_groups, known_ones = len(groups), len(ones)
        one, listed, key = 1, 0, None
        counted: list[Any] = []
        try:
            for key, value in islice(pairs, limit):
                if value is one:
                    counted.append(key)
                else:
                    groups[key].append(value if type(value) is int else keep(value))
                    listed += 1
            ones.update(counted)
        except TypeError:
            for suspect in (key, *counted):
                encode_key(suspect)  # explains an unhashable key
            raise
        self._key_bytes += _newest_bytes(groups, known_groups, _ENTRY_BYTES + _LIST_BYTES)
        self._key_bytes += _newest_bytes(ones, known_ones, _ENTRY_BYTES)
        self._value_bytes += listed * _RECORD_BYTES
        return listed + len(counted)

    def _keep(self, value: Any) -> Any:
        kind = type(value)
        if kind is tuple and _IMMUTABLE.issuperset(map(type, value)):
            self._value_bytes += sum(map(getsizeof, value))
        elif kind not in _IMMUTABLE:
            value, self._has_snapshots = _Snapshot(encode_value(value)), True
        self._value_bytes += getsizeof(value)
        return value

    def _combined(self, combine: Combine, key: Any, values: Iterable[Any]) -> list[Any]:
        thawed = map(_thaw, values) if self._has_snapshots else iter(values)
        return [v if type(v) is int else self._keep(v) for v in combine(key, thawed)]

    def _combining(self, combine: Combine, groups: Groups) -> Groups:
        """A counted key may stand for more values than a combiner could hold, so it gets slices."""
        for key, values in groups:
            rest = iter(values)
            while some := list(islice(rest, _COMBINED_AT_ONCE)):
                yield key, self._combined(combine, key, some)

    def _make_room(self) -> None:
        self._note_longest_lists()
        if self._combine and self._key_bytes < 0.75 * self._budget:
            self._value_bytes = 0
            for key, values in self._groups.items():
                if len(values) > 1:
                    values[:] = self._combined(self._combine, key, values)
                elif values and type(values[0]) is not int:
                    self._value_bytes += _key_size(values[0])
                self._value_bytes += len(values) * _RECORD_BYTES
            if self._key_bytes + self._value_bytes < 0.75 * self._budget:
                return
        self._flush()

    def _note_longest_lists(self) -> None:
        self._note_heaviest(zip(self._groups, map(len, self._groups.values())))

    def _note_heaviest(self, sizes: Iterable[tuple[Any, int]]) -> None:
        if self._note_heavy:
            for key, size in heapq.nlargest(5, sizes, key=itemgetter(1)):
                self._note_heavy(key, size)

    def _flush(self) -> None:
        groups, ones = self._groups, self._ones
        self._note_heaviest(ones.items())

        def drain() -> Groups:
            while groups:
                key, values = groups.popitem()
                count = ones.pop(key, 0)
                yield key, chain(values, repeat(1, count)) if count else values
            while ones:
                key, count = ones.popitem()
                yield key, repeat(1, count)

        self._spill(self._combining(self._combine, drain()) if self._combine else drain())
        ones.clear()
        self._groups.clear()
        self._key_bytes = self._value_bytes = 0


def thawed_pairs(groups: Groups) -> Iterator[Pair]:
    return ((key, _thaw(value)) for key, values in groups for value in values)


def encode_groups(groups: Groups, buffer: LineBuffer) -> None:
    """Each pair becomes `key TAB value`. Where the key's bytes lose its types, as they must for
    True to meet 1, a third field holds the key exactly."""
    lines: list[bytes] = []
    size = 0
    for key, values in groups:
        head = encode_key(key) + b"\t"
        tail = b"\t%b\n" % exact if (exact := exact_key(key)) else b"\n"
        previous: Any = lines  # which no value is
        for value in values:
            if value is not previous:
                line, previous = head + _encoded(value) + tail, value
            lines.append(line)
            size += len(line)
            if size > _LINES_AT_ONCE:
                buffer.add(lines, size)
                lines, size = [], 0
    buffer.add(lines, size)


def changed_key(before: str, after: str) -> Refusal:
    return Refusal(
        "the combiner changed a key",
        key=f"{before} became {after}" if before else f"{after} was not in its input",
        next="a combiner may run any number of times, so it must keep keys as they are",
    )
