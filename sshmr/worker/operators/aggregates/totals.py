"""`sum` and `mean`, which are exact until the result is rounded, once."""

from __future__ import annotations

from collections import Counter
from decimal import Decimal, localcontext
from itertools import islice, repeat
from typing import Any, Iterator, Sequence

from sshmr.worker.codec import exact
from sshmr.worker.operators.aggregates.running import RunningAggregate
from sshmr.worker.operators.combining import ENTRY_BYTES

_STATES_AT_ONCE = 8192


class Sum(RunningAggregate):
    def update(self, results: dict[Any, Any], keys: Sequence[Any], numbers: Sequence[Any]) -> None:
        with localcontext(exact.UNBOUNDED):
            for key, number in zip(keys, numbers):
                results[key] += number

    def combine(self, states: list[Any]) -> list[Any]:
        return exact.partial_sums(states)

    def finish(self, states: Iterator[Any]) -> Any:
        terms = self._combine_all(states)
        return terms[0] if len(terms) == 1 else exact.rounded_quotient(terms, 1)

    def _combine_all(self, states: Iterator[Any]) -> list[Any]:
        some = list(islice(states, _STATES_AT_ONCE))
        while len(some) >= _STATES_AT_ONCE:
            some = [*self.combine(some), *islice(states, _STATES_AT_ONCE)]
        return self.combine(some)


class Mean(Sum):
    """A state is one number, or a partial sum and how many numbers it adds to the count."""

    entry_bytes = Sum.entry_bytes + ENTRY_BYTES

    def __init__(self, option: str) -> None:
        super().__init__(option)
        self._counts: Counter[Any] = Counter()

    def update(self, results: dict[Any, Any], keys: Sequence[Any], numbers: Sequence[Any]) -> None:
        super().update(results, keys, numbers)
        self._counts.update(keys)

    def as_states(self, keys: Sequence[Any], results: list[Any]) -> list[Any]:
        return list(zip(results, map(self._counts.pop, keys, repeat(0))))

    def combine(self, states: list[Any]) -> list[Any]:
        kinds = set(map(type, states))
        numbers: Sequence[Any] = states
        count = len(states)
        if tuple in kinds:
            if len(kinds) > 1:
                states = [state if type(state) is tuple else (state, 1) for state in states]
            numbers, counts = zip(*states)
            count = sum(counts)
        first, *others = exact.partial_sums(numbers)
        return [(first, count), *zip(others, repeat(0))]

    def finish(self, states: Iterator[Any]) -> Any:
        terms, (count, *_) = zip(*self._combine_all(states))
        if len(terms) == 1 and type(total := terms[0]) is not float:
            numerator, denominator = total.as_integer_ratio()
            whole, rest = divmod(numerator, denominator * count)
            if not rest:  # which is exact at any size, unlike a float
                return whole if exact.is_integer(total) else Decimal(f"{Decimal(whole)}.0")
        return exact.rounded_quotient(terms, count)
