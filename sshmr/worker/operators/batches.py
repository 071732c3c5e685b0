"""Takes pairs from a function in batches, as one list of keys and one of values.

All that follows can then work on whole lists. The loops here are the only Python code of sshmr's
that runs for every pair.
"""

from __future__ import annotations

import time
from contextlib import suppress
from itertools import chain, islice
from sys import getsizeof
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

from sshmr.worker.codec.values import encode_value
from sshmr.worker.operators.records import CurrentKey, Pair, Pairs, check_pair

BATCH_RECORDS = 4096
BATCH_BYTES = 1 << 20
SLOW_BATCH_SECONDS = 0.05
_SAMPLE_STEP = 13  # a prime, so that it follows no pattern in the data
_SAMPLED_FROM = 256

IMMUTABLE = {int, float, str, bytes, bool, type(None), complex}  # grows as others are met
_IMMUTABLE_NAMES = {"Decimal", "Fraction", "date", "datetime", "time", "timedelta", "Timestamp"}
_IMMUTABLE_MODULES = {
    "decimal",
    "fractions",
    "datetime",
    "pandas",
    "pandas._libs.tslibs.timestamps",
}
_SEQUENCES = {tuple, list, set, frozenset}
_all_immutable = IMMUTABLE.issuperset


class PairBatch(NamedTuple):
    keys: list[Any]
    values: list[Any]
    ones: list[Any]  # from `unordered_batches`: the keys of more pairs, whose value is 1
    reduced_keys: list[bytes]  # from `ordered_batches`: what CurrentKey held for each pair


def snapshot(value: Any) -> Any:
    """Returns a copy of the value as it is now, since a function may change what it has yielded."""
    if type(value) is tuple and _all_immutable(map(type, value)):
        return value
    try:
        return _copy(value)
    except RecursionError:
        encode_value(value)  # says what is wrong
        raise


def _copy(value: Any) -> Any:
    kind = type(value)
    if kind is tuple or kind is list:
        if _all_immutable(map(type, value)):
            return value[:]
        return kind([item if type(item) in IMMUTABLE else _copy(item) for item in value])
    if kind is dict:
        return {k: item if type(item) in IMMUTABLE else _copy(item) for k, item in value.items()}
    if kind is set or kind is bytearray:
        return value.copy()
    if kind.__module__ == "numpy" and kind.__name__ == "ndarray" and not value.dtype.hasobject:
        return value.copy()
    if kind in IMMUTABLE or _is_immutable(kind):
        IMMUTABLE.add(kind)
        return value
    if isinstance(value, tuple) and _all_immutable(map(type, value)) and not kind.__dictoffset__:
        return value
    if not hasattr(kind, "__next__"):
        from copy import deepcopy

        with suppress(TypeError):
            return deepcopy(value)
    return value  # of a type that is refused when it is encoded or written


def _is_immutable(kind: type) -> bool:
    if kind.__module__ == "numpy":
        return any(base.__name__ in ("number", "bool", "bool_") for base in kind.__mro__)
    return kind.__name__ in _IMMUTABLE_NAMES and kind.__module__ in _IMMUTABLE_MODULES


def footprint(items: Sequence[Any]) -> int:
    """Returns the memory that the items take, estimated from a sample where they are many."""
    if len(items) < _SAMPLED_FROM:
        return _exact_footprint(items, 0)
    sample = items[::_SAMPLE_STEP]
    return _exact_footprint(sample, 0) * len(items) // len(sample)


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
    pace, more = _BatchSizer(), True
    while more:
        batch = _take_unordered(islice(pairs.pairs, pace.limit), pairs.unchecked)
        more = pace.has_more(batch)
        yield batch


def _take_unordered(pairs: Iterator[Pair], role: str) -> PairBatch:
    keys, values, ones, _ = batch = PairBatch([], [], [], [])
    one, immutable, kind_of, tuple_type = 1, IMMUTABLE, type, tuple  # locals are quicker to read
    for pair in pairs:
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
    return batch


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
