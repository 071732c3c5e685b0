"""Takes pairs from a function in batches, as a list of keys and one of values, and combines them.

All that follows can then work on whole lists, and encoding costs once per key, not per record. The
loops that fill a batch are the only Python code of sshmr's that runs for every pair.
"""

from __future__ import annotations

import re
import reprlib
import time
from collections import Counter, defaultdict, deque
from contextlib import suppress
from copy import deepcopy
from datetime import timezone, tzinfo
from itertools import chain, islice, repeat
from sys import getsizeof
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence, Tuple

from sshmr.worker.codec.keys import encode_key
from sshmr.worker.codec.tokens import type_name
from sshmr.worker.codec.values import encode_value
from sshmr.worker.errors import Refusal
from sshmr.worker.operators.records import CurrentKey, Pair, Pairs

BATCH_RECORDS = 4096
BATCH_BYTES = 1 << 20
SLOW_BATCH_SECONDS = 0.05
_SAMPLE_STEP = 13  # a prime, so that it follows no pattern in the data
_SAMPLED_FROM = 256

IMMUTABLE = {int, float, str, bytes, bool, type(None), complex}  # grows as others are met
_ALSO_IMMUTABLE = re.compile(
    r"(decimal|fractions|datetime)\.\w+|pandas\..*Timestamp|numpy\.(u?int|float|complex|bool)\w*"
)
_SEQUENCES = {tuple, list, set, frozenset}

Columns = Tuple[Sequence[Any], Sequence[Any]]  # keys, and a value for each
Combine = Callable[[Iterable[Tuple[Any, Iterable[Any]]]], Columns]

ENTRY_BYTES = 100  # in a dict, with room to grow
LIST_BYTES = 90
# Values are combined while the processor's cache still holds them, once there are enough per key.
CHECKED_EVERY = 16 * BATCH_RECORDS
VALUES_PER_KEY = 32
COMBINED_AT_ONCE = 1 << 16


class PairBatch(NamedTuple):
    keys: list[Any]
    values: list[Any]
    ones: list[Any]  # from `unordered_batches`: the keys of more pairs, whose value is 1
    reduced_keys: list[bytes]  # from `ordered_batches`: what CurrentKey held for each pair

    def columns(self) -> tuple[list[Any], list[Any]]:
        """Returns the keys and values of all its pairs."""
        return self.keys + self.ones, self.values + [1] * len(self.ones)


def is_pair(item: object) -> bool:
    # A string of two characters, or a dict of two keys, would unpack without complaint.
    return isinstance(item, (tuple, list)) and len(item) == 2


def check_pair(role: str, item: Any) -> Pair:
    if is_pair(item):
        return item[0], item[1]
    message = f"the {role} gave {reprlib.repr(item)}, which is not a pair"
    raise Refusal(message, next="write `yield key, value`")


def snapshot(value: Any) -> Any:
    """Returns a copy of the value as it is now, since a function may change what it has yielded."""
    try:
        return _copy(value)
    except RecursionError:
        encode_value(value)  # says what is wrong
        raise


def _copy(value: Any) -> Any:
    kind = type(value)
    is_plain_tuple = isinstance(value, tuple) and not kind.__dictoffset__
    if is_plain_tuple and IMMUTABLE.issuperset(map(type, value)):
        return value
    if kind is tuple or kind is list:
        return kind([item if type(item) in IMMUTABLE else _copy(item) for item in value])
    if kind is dict:
        return {k: item if type(item) in IMMUTABLE else _copy(item) for k, item in value.items()}
    if kind is set:
        return value.copy()
    if kind in IMMUTABLE or _ALSO_IMMUTABLE.fullmatch(type_name(value)):
        IMMUTABLE.add(kind)
    elif not hasattr(kind, "__next__"):
        with suppress(TypeError):  # its type is refused when it is encoded or written
            return deepcopy(value)
    return value


def footprint(items: Sequence[Any]) -> int:
    """Returns the memory that the items take, estimated from a sample where they are many."""
    sample = items if len(items) < _SAMPLED_FROM else items[::_SAMPLE_STEP]
    return _exact_footprint(sample, 0) * len(items) // (len(sample) or 1)


def _exact_footprint(items: Sequence[Any], depth: int) -> int:
    size = sum(map(getsizeof, items)) + 16 * len(items)  # a pointer, and the allocator's padding
    kinds = set(map(type, items))
    if kinds <= IMMUTABLE or depth == 20:
        return size
    contents = items if kinds <= _SEQUENCES else map(_contents, items)
    return size + _exact_footprint(list(chain.from_iterable(contents)), depth + 1)


def _contents(item: Any) -> Iterable[Any]:
    if isinstance(item, dict):
        return chain(item, item.values())
    if isinstance(item, (tuple, list, set, frozenset)) or type(item).__name__ == "deque":
        return item  # type: ignore[no-any-return]
    return [getattr(item, name, None) for name in getattr(item, "__dataclass_fields__", ())]


class _BatchSizer:
    """Sizes batches by their records' size and speed, so that memory and progress stay current."""

    def __init__(self) -> None:
        self.limit = 4
        self._taken = 0
        self._began = time.monotonic()

    def has_more(self, batch: PairBatch) -> bool:
        count = len(batch.keys) + len(batch.ones)
        if count < self.limit:
            return False
        now = time.monotonic()
        limit = 2 * count if now - self._began < SLOW_BATCH_SECONDS else count // 2
        size = sum(footprint(column[-_SAMPLED_FROM // 8 :]) for column in batch[:3])
        limit = min(limit, BATCH_BYTES * min(count, _SAMPLED_FROM // 8) // size)
        # A batch ends at every BATCH_RECORDS, so what happens there does not depend on the clock.
        self._taken += count
        self.limit = max(1, min(limit, BATCH_RECORDS - self._taken % BATCH_RECORDS))
        self._began = now
        return True


def unordered_batches(pairs: Pairs) -> Iterator[PairBatch]:
    """Yields batches for a shuffle. Pairs whose value is 1 are set apart, to be counted."""
    pace, more, role = _BatchSizer(), True, pairs.unchecked
    one, immutable, kind_of, tuple_type = 1, IMMUTABLE, type, tuple  # locals are quicker to read
    while more:
        keys, values, ones, _ = batch = PairBatch([], [], [], [])
        for pair in islice(pairs.pairs, pace.limit):
            if kind_of(pair) is not tuple_type:
                check_pair(role, pair)
            try:
                key, value = pair
            except ValueError:
                check_pair(role, pair)
            if value is one:
                ones.append(key)
                continue
            kind = kind_of(value)
            if kind is tuple_type:
                for item in value:
                    if kind_of(item) not in immutable:
                        value = snapshot(value)
                        break
            elif kind not in immutable:
                value = snapshot(value)
            keys.append(key)
            values.append(value)
        more = pace.has_more(batch)
        yield batch


def ordered_batches(pairs: Pairs) -> Iterator[PairBatch]:
    """Yields batches for output. Keys are copied too, since here they may be lists."""
    pace, more, current_key = _BatchSizer(), True, pairs.current_key or CurrentKey()
    while more:
        keys, values, _, reduced_keys = batch = PairBatch([], [], [], [])
        for pair in islice(pairs.pairs, pace.limit):
            if type(pair) is not tuple or len(pair) != 2:
                check_pair(pairs.unchecked, pair)
            key, value = pair
            keys.append(key if type(key) in IMMUTABLE else snapshot(key))
            values.append(value if type(value) in IMMUTABLE else snapshot(value))
            reduced_keys.append(current_key.encoded)
        more = pace.has_more(batch)
        if keys:
            yield batch


class MeasuredDict:
    """Tracks the memory of a growing dict: its keys, and a fixed amount for each value."""

    def __init__(self, table: dict[Any, Any], value_bytes: int = 0) -> None:
        self.entries, self._per_entry = table, ENTRY_BYTES + value_bytes
        self._known = self._size = 0

    def measure(self) -> int:
        if (new := len(self.entries) - self._known) > 0:
            keys = list(islice(reversed(self.entries), new))
            self._size += footprint(keys) + new * self._per_entry
            self._known += new
        return self._size

    def drain(self) -> Iterator[tuple[list[Any], list[Any]]]:
        """Empties the dict in batches. Each is freed as it is taken."""
        step = max(1, min(BATCH_RECORDS, BATCH_BYTES * len(self.entries) // (self.measure() or 1)))
        keys, values = list(self.entries), list(self.entries.values())
        self.entries.clear()
        while keys:
            yield keys[-step:], values[-step:]
            del keys[-step:], values[-step:]
        self._known = self._size = 0


def are_plain(keys: Sequence[Any]) -> bool:
    """Tells whether the keys are equal only where they are spelled alike, unlike 1 and True."""
    kinds = set(map(type, keys))
    if kinds == {tuple}:
        kinds = set(map(type, chain.from_iterable(keys)))
    return kinds <= {str, int, bytes}


def _have_no_fold(keys: Sequence[Any]) -> bool:
    """In the hour that clocks repeat, Python takes two instants of one zone to be equal."""
    while keys and tzinfo.__subclasses__() != [timezone] and not are_plain(keys):
        if any(getattr(key, "fold", 0) for key in keys):
            return False
        keys = [item for key in keys if isinstance(key, (tuple, frozenset)) for item in key]
    return True


class CombiningBuffer:
    """Holds values by key, and combines them when they are many or memory runs short."""

    def __init__(self, combine: Combine, as_text: bool = False) -> None:
        self._combine = combine
        self._are_safe = are_plain if as_text else _have_no_fold  # as keys of one dict
        self._groups = MeasuredDict(defaultdict(list), LIST_BYTES)
        self._ones = MeasuredDict(Counter())
        self._held = self._value_bytes = 0

    def _parts(self, batch: PairBatch) -> Iterable[tuple[str, PairBatch]]:
        """Sets apart, by its spelling, each key that may equal one that the shuffle keeps apart."""
        if self._are_safe(batch.keys) and self._are_safe(batch.ones):
            return [("", batch)]
        parts: dict[str, PairBatch] = defaultdict(lambda: PairBatch([], [], [], []))
        for key, value in zip(*batch.columns()):
            part = parts["" if self._are_safe([key]) else repr(key)]
            part.keys.append(key)
            part.values.append(value)
        return parts.items()

    def combined(self, batches: Iterable[PairBatch], budget: float) -> Iterator[Columns]:
        """Yields what the pairs come down to, holding at most `budget` bytes of them."""
        added, held = 0, ""
        for spelling, (keys, values, ones, _) in chain.from_iterable(map(self._parts, batches)):
            if held != (held := spelling):
                yield from self.drain()
            try:
                self._ones.entries.update(ones)
                self.add(keys, values)
            except TypeError:  # for a key such as a list, on which the codec has advice
                deque(map(encode_key, keys + ones), maxlen=0)
                raise
            before, added = added, added + len(keys) + len(ones)
            is_due = before // CHECKED_EVERY < added // CHECKED_EVERY
            if is_due and self._held > VALUES_PER_KEY * len(self._groups.entries):
                self._compact()
            if not self.fits(budget):
                yield from self.drain()
        yield from self.drain()

    def add(self, keys: Sequence[Any], values: Sequence[Any]) -> None:
        deque(map(list.append, map(self._groups.entries.__getitem__, keys), values), maxlen=0)
        self._held += len(values)
        self._value_bytes += footprint(values)

    def fits(self, budget: float) -> bool:
        """Tells whether it is within the budget, after combining if that could make room."""
        key_bytes = self._groups.measure() + self._ones.measure()
        if key_bytes + self._value_bytes <= budget:
            return True
        if key_bytes < 0.75 * budget and self._held > len(self._groups.entries):
            self._compact()
        return key_bytes + self._value_bytes < 0.75 * budget

    def _compact(self) -> None:
        groups = self._groups.entries
        for key in [key for key, values in groups.items() if len(values) > 1]:
            groups[key] = list(self._combine([(key, groups[key])])[1])
        values = list(chain.from_iterable(groups.values()))
        self._held, self._value_bytes = len(values), footprint(values)

    def drain(self) -> Iterator[Columns]:
        for keys, lists in self._groups.drain():
            yield self._combine((key, values) for key, values in zip(keys, lists) if values)
        for keys, counts in self._ones.drain():
            yield self._combine(  # in slices, since a combiner may hold all that it is given
                (key, repeat(1, min(COMBINED_AT_ONCE, count - start)))
                for key, count in zip(keys, counts)
                for start in range(0, count, COMBINED_AT_ONCE)
            )
        self._held = self._value_bytes = 0
