"""Aggregates that keep one running result for each key, which is quicker than a list of states."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Iterator, Sequence

from sshmr.worker.codec import exact
from sshmr.worker.operators.aggregates.base import Aggregate
from sshmr.worker.operators.combining import ENTRY_BYTES, Columns, MeasuredDict

_NUMBER_BYTES = 104  # a Decimal


class RunningAggregate(Aggregate):
    """Amounts such as 123.45 run as whole hundredths, in one table for each number of places.

    Floats cannot be added exactly one by one, so they are left to `combine`.
    """

    entry_bytes = ENTRY_BYTES + _NUMBER_BYTES

    def __init__(self, option: str) -> None:
        super().__init__(option)
        self._tables: dict[int, MeasuredDict] = {}

    def update(self, results: dict[Any, Any], keys: Sequence[Any], numbers: Sequence[Any]) -> None:
        """Takes ints or Decimals into `results`, where a missing key reads as 0."""
        raise NotImplementedError

    def add(self, keys: Sequence[Any], values: Sequence[Any]) -> None:
        numbers, places = exact.fixed_point(values) or (self.states(keys, values), 0)
        if not places and float in set(map(type, numbers)):
            self.buffer.add(keys, numbers)
            return
        if places not in self._tables:
            self._tables[places] = MeasuredDict(defaultdict(int), self.entry_bytes)
        self.update(self._tables[places].entries, keys, numbers)

    def fits(self, budget: float) -> bool:
        used = sum(table.measure() for table in self._tables.values())
        return used <= budget and super().fits(budget - used)

    def drain(self) -> Iterator[Columns]:
        for places, table in self._tables.items():
            for keys, results in table.drain():
                yield keys, self.as_states(keys, exact.from_fixed_point(results, places))
        yield from super().drain()

    def as_states(self, keys: Sequence[Any], results: list[Any]) -> list[Any]:
        return results
