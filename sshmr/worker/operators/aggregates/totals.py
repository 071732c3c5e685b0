"""`sum` and `mean`, which are exact until the result is rounded, once."""

from __future__ import annotations

from collections import Counter, defaultdict
from decimal import Decimal, localcontext
from itertools import chain, islice
from typing import Any, Iterator, Sequence

from sshmr.worker.codec import exact
from sshmr.worker.operators.aggregates.base import Aggregate
from sshmr.worker.operators.combining import ENTRY_BYTES, Columns, KeyBytes

_TOTAL_BYTES = 104  # a Decimal
_STATES_AT_ONCE = 8192


class Sum(Aggregate):
    """Ints and decimals have a running total. Floats wait in lists, for `math.fsum`."""

    _entry_bytes = ENTRY_BYTES + _TOTAL_BYTES

    def __init__(self, option: str) -> None:
        super().__init__(option)
        self._totals: dict[Any, Any] = defaultdict(int)
        self._keys = KeyBytes(self._totals, self._entry_bytes)

    def combine(self, states: list[Any]) -> list[Any]:
        return exact.partial_sums(states)

    def finish(self, states: Iterator[Any]) -> Any:
        terms = self._fewest(states)
        return terms[0] if len(terms) == 1 else exact.rounded_quotient(terms, 1)

    def _fewest(self, states: Iterator[Any]) -> list[Any]:
        fewest: list[Any] = []
        while more := list(islice(states, _STATES_AT_ONCE)):
            fewest = self.combine(fewest + more)
        return fewest

    def add(self, keys: Sequence[Any], states: Sequence[Any]) -> None:
        if float in set(map(type, states)):
            super().add(keys, states)
        else:
            self._add_exact(keys, states)

    def _add_exact(self, keys: Sequence[Any], numbers: Sequence[Any]) -> None:
        totals = self._totals
        with localcontext(exact.UNBOUNDED):
            for key, number in zip(keys, numbers):
                totals[key] += number

    def fits(self, budget: float) -> bool:
        return (used := self._keys.measure()) <= budget and super().fits(budget - used)

    def drain(self) -> Iterator[Columns]:
        return chain(self._drain_exact(), super().drain())

    def _drain_exact(self) -> Iterator[Columns]:
        return self._keys.drain()


class Mean(Sum):
    """A state is one number, or a partial sum and how many numbers it adds to the count."""

    _entry_bytes = 2 * ENTRY_BYTES + _TOTAL_BYTES

    def __init__(self, option: str) -> None:
        super().__init__(option)
        self._counts: Counter[Any] = Counter()

    def combine(self, states: list[Any]) -> list[Any]:
        count, numbers = len(states), states
        if tuple in set(map(type, states)):
            numbers, counts = zip(*(s if type(s) is tuple else (s, 1) for s in states))  # type: ignore[assignment]
            count = sum(counts)
        first, *others = exact.partial_sums(numbers)
        return [(first, count), *((term, 0) for term in others)]

    def finish(self, states: Iterator[Any]) -> Any:
        terms, counts = zip(*self._fewest(states))
        total, count = terms[0], counts[0]
        if len(terms) == 1 and type(total) is not float:
            numerator, denominator = total.as_integer_ratio()
            whole, rest = divmod(numerator, denominator * count)
            if not rest:
                return whole if exact.is_integer(total) else Decimal(f"{Decimal(whole)}.0")
        return exact.rounded_quotient(terms, count)

    def _add_exact(self, keys: Sequence[Any], numbers: Sequence[Any]) -> None:
        super()._add_exact(keys, numbers)
        self._counts.update(keys)

    def _drain_exact(self) -> Iterator[Columns]:
        for keys, totals in super()._drain_exact():
            yield keys, list(zip(totals, map(self._counts.pop, keys)))
        self._counts.clear()
